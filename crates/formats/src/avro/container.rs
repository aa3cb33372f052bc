//! Avro's object container file: a schema, then compressed blocks of records.

use std::io::BufRead;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use apache_avro::Codec;

use super::AvroLayout;
use crate::RECORD_LIMIT_BYTES;
use crate::binary::file::{Block, read_bytes, read_varint};

pub(crate) const MAGIC: &[u8] = b"Obj\x01";
const BLOCK_LIMIT_BYTES: usize = 256 << 20;
const SYNC_BYTES: usize = 16;

pub(crate) struct Container {
    pub schema: String,
    layout: AvroLayout,
    codec: Codec,
    sync: Vec<u8>,
}

fn read_long(input: &mut impl BufRead) -> Result<i64> {
    read_varint(input).map(|value| (value >> 1) as i64 ^ -((value & 1) as i64))
}

fn read_sized(input: &mut impl BufRead, limit: usize) -> Result<Vec<u8>> {
    let (length, mut bytes) = (read_long(input)?, Vec::new());
    read_bytes(input, length as u64, limit, &mut bytes).map(|()| bytes)
}

impl Container {
    pub fn open(input: &mut impl BufRead) -> Result<Self> {
        let mut magic = [0; MAGIC.len()];
        let is_avro = input.read_exact(&mut magic).is_ok() && magic == MAGIC;
        ensure!(is_avro, "it is not an Avro container file");
        let (mut schema, mut codec) = (None, Codec::Null);
        while let count @ (..=-1 | 1..) = read_long(input)? {
            if count < 0 {
                let _block_bytes = read_long(input)?;
            }
            for _ in 0..count.unsigned_abs() {
                let name = read_sized(input, RECORD_LIMIT_BYTES)?;
                let value = String::from_utf8(read_sized(input, RECORD_LIMIT_BYTES)?);
                match &name[..] {
                    b"avro.schema" => schema = Some(value?),
                    b"avro.codec" => codec = codec_named(&value?)?,
                    _ => {}
                }
            }
        }
        let schema = schema.context("the Avro file has no schema")?;
        let mut sync = Vec::new();
        read_bytes(input, SYNC_BYTES as u64, SYNC_BYTES, &mut sync)?;
        Ok(Self { layout: AvroLayout::new(&schema, [].into_iter())?, schema, codec, sync })
    }

    /// Adds the records of the next block.
    pub fn read(&self, input: &mut impl BufRead, into: &mut Block) -> Result<()> {
        let count = read_long(input)?;
        let (mut bytes, mut sync) = (read_sized(input, BLOCK_LIMIT_BYTES)?, Vec::new());
        read_bytes(input, SYNC_BYTES as u64, SYNC_BYTES, &mut sync)?;
        // The library takes a Snappy block's last four bytes for its checksum without looking.
        let is_whole = sync == self.sync && (self.codec != Codec::Snappy || bytes.len() >= 4);
        ensure!(is_whole, "a block of the Avro file is damaged");
        self.codec.decompress(&mut bytes).context("a block of the Avro file is damaged")?;

        let (mut rest, end) = (&bytes[..], into.bytes.len() + bytes.len());
        let mut found = 0;
        while !rest.is_empty() {
            let start = end - rest.len();
            found += 1;
            // Where a record is bad its end is unknown, so it takes the rest of the block along.
            if found >= count
                || self.layout.skip(self.layout.schema.root, &mut rest, 0).is_err()
                || start == end - rest.len()
            {
                rest = &[];
            }
            into.records.push(start..end - rest.len());
        }
        into.bytes.append(&mut bytes);
        Ok(())
    }
}

fn codec_named(name: &str) -> Result<Codec> {
    Codec::from_str(name).map_err(|_| {
        anyhow!("the Avro codec `{name}` cannot be read; use deflate, snappy or zstandard")
    })
}
