//! Avro's binary form, as far as manifests need it.
//!
//! Iceberg's schemas carry attributes that Avro libraries drop when they parse and print one, and
//! readers need them, so the schema goes into the file as written.

use bytes::Bytes;
use serde_json::Value;
use uuid::Uuid;

#[derive(Default)]
pub(super) struct Avro(Vec<u8>);

impl Avro {
    /// Also an `int`, a union's branch and a block's length.
    pub fn long(&mut self, number: i64) -> &mut Self {
        let mut zigzag = ((number << 1) ^ (number >> 63)) as u64;
        while zigzag >= 0x80 {
            self.0.push(zigzag as u8 | 0x80);
            zigzag >>= 7;
        }
        self.fixed(&[zigzag as u8])
    }

    pub fn count(&mut self, number: u64) -> &mut Self {
        self.long(number as i64)
    }

    pub fn fixed(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Also a `string`.
    pub fn bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.count(bytes.as_ref().len() as u64).fixed(bytes.as_ref())
    }

    pub fn null(&mut self) -> &mut Self {
        self.long(0)
    }

    /// The second branch of a union with null, whose value follows.
    pub fn some(&mut self) -> &mut Self {
        self.long(1)
    }

    /// Also a `map`.
    pub fn array<T>(&mut self, items: &[T], item: impl Fn(&mut Self, &T)) -> &mut Self {
        if !items.is_empty() {
            self.count(items.len() as u64);
            items.iter().for_each(|each| item(self, each));
        }
        self.long(0)
    }

    /// An uncompressed file of the `records` that were written so far.
    pub fn into_file(self, records: usize, schema: &Value, metadata: &[(&str, String)]) -> Bytes {
        let marker = Uuid::new_v4().into_bytes();
        let header = [("avro.schema", schema.to_string()), ("avro.codec", "null".into())];
        let mut file = Self::default();
        file.fixed(b"Obj\x01")
            .array(&[&header, metadata].concat(), |file, (key, value)| {
                file.bytes(key).bytes(value);
            })
            .fixed(&marker);
        if records > 0 {
            file.count(records as u64).bytes(&self.0).fixed(&marker);
        }
        file.0.into()
    }
}
