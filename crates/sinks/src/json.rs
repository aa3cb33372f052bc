//! Values as JSON, with bytes in base64 as Debezium has them.

use std::sync::{Arc, LazyLock};

use anyhow::Result;
use arrow::array::{Array, AsArray, BinaryArray};
use arrow::datatypes::FieldRef;
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use base64::prelude::{BASE64_STANDARD, Engine};
use lakefeed_formats::LosslessJson;

pub(crate) fn encoder<'a>(
    field: &'a FieldRef,
    array: &'a dyn Array,
) -> Result<NullableEncoder<'a>> {
    static OPTIONS: LazyLock<EncoderOptions> = LazyLock::new(|| {
        EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Factory))
    });
    Ok(make_encoder(field, array, &OPTIONS)?)
}

#[derive(Debug)]
struct Factory;

impl EncoderFactory for Factory {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let Some(bytes) = array.as_binary_opt() else {
            return LosslessJson.make_default_encoder(field, array, options);
        };
        Ok(Some(NullableEncoder::new(
            Box::new(Base64(bytes, String::new())),
            array.nulls().cloned(),
        )))
    }
}

struct Base64<'a>(&'a BinaryArray, String);

impl Encoder for Base64<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let Self(values, text) = self;
        text.clear();
        BASE64_STANDARD.encode_string(values.value(row), text);
        out.push(b'"');
        out.extend(text.as_bytes());
        out.push(b'"');
    }
}
