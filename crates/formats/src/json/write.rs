//! Values as JSON, where Arrow's own writer would lose something.

use std::io::Write;
use std::sync::LazyLock;

use arrow::array::{Array, AsArray, Float64Array, MapArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};

pub fn write_json(column: &mut NullableEncoder, row: usize, out: &mut Vec<u8>) {
    if column.is_null(row) { out.extend(b"null") } else { column.encode(row, out) }
}

/// Covers what Arrow's writer turns to `null` (NaN, infinities) or refuses (keys other than text).
#[derive(Debug)]
pub struct LosslessJson;

impl EncoderFactory for LosslessJson {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        static STOCK: LazyLock<EncoderOptions> = LazyLock::new(EncoderOptions::default);
        let encoder: Box<dyn Encoder + 'a> = match array.data_type() {
            DataType::Float32 | DataType::Float64 => Box::new(Floats {
                values: cast(array, &DataType::Float64)?.as_primitive().clone(),
                finite: make_encoder(field, array, &STOCK)?,
            }),
            DataType::Map(..) => {
                let map = array.as_map();
                let keys = make_encoder(field, map.keys(), options)?;
                Box::new(Maps { map, keys, values: make_encoder(field, map.values(), options)? })
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

struct Floats<'a> {
    values: Float64Array,
    finite: NullableEncoder<'a>,
}

impl Encoder for Floats<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        match self.values.value(row) {
            f64::INFINITY => out.extend(b"\"Infinity\""),
            f64::NEG_INFINITY => out.extend(b"\"-Infinity\""),
            value if value.is_nan() => out.extend(b"\"NaN\""),
            _ => self.finite.encode(row, out),
        }
    }
}

struct Maps<'a> {
    map: &'a MapArray,
    keys: NullableEncoder<'a>,
    values: NullableEncoder<'a>,
}

impl Encoder for Maps<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let offsets = self.map.value_offsets();
        out.push(b'{');
        for entry in offsets[row]..offsets[row + 1] {
            out.extend((entry > offsets[row]).then_some(b','));
            let start = out.len();
            write_json(&mut self.keys, entry as usize, out);
            if out[start] != b'"' {
                let key = out.split_off(start);
                write!(out, "{}", serde_json::Value::from(String::from_utf8_lossy(&key))).ok();
            }
            out.push(b':');
            write_json(&mut self.values, entry as usize, out);
        }
        out.push(b'}');
    }
}
