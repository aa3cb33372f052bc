//! Hudi's log format: a file is a row of blocks, each of Parquet rows or of deleted keys.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use apache_avro::types::Value;
use apache_avro::{Schema, from_avro_datum, to_avro_datum};
use arrow::array::StringArray;
use bytes::{Buf, BufMut, Bytes};
use serde::Deserialize;
use serde_json::json;

use super::timeline::Instant;

const MAGIC: &[u8] = b"#HUDI#";
const FORMAT_VERSION: u32 = 1;
const DELETE_BLOCK: u32 = 1;
const PARQUET_BLOCK: u32 = 5;
const INSTANT_HEADER: u32 = 0;
const SCHEMA_HEADER: u32 = 2;
/// The version from which deleted keys are in Avro.
const DELETES_VERSION: u32 = 3;

/// Hudi's schema goes on with more types of ordering value. Only the branches' positions matter.
static DELETES: LazyLock<Schema> = LazyLock::new(|| {
    let record = json!({"type": "record", "name": "HoodieDeleteRecord", "fields": [
        {"name": "recordKey", "type": ["null", "string"]},
        {"name": "partitionPath", "type": ["null", "string"]},
        {"name": "orderingVal", "type": ["null", "boolean", "int"]},
    ]});
    Schema::parse(&json!({"type": "array", "items": record})).expect("the schema is valid")
});

pub(super) enum Block {
    Parquet(Bytes),
    Deletes(StringArray),
}

/// Adds a block to a log file.
pub(super) fn append(
    file: &mut Vec<u8>,
    block: &Block,
    instant: Instant,
    partition: &str,
    avro_schema: &str,
) -> Result<()> {
    let (kind, content) = match block {
        Block::Parquet(content) => (PARQUET_BLOCK, content.clone()),
        Block::Deletes(keys) => (DELETE_BLOCK, encode_deletes(keys, partition)?),
    };
    let mut head = Vec::new();
    head.put_u32(FORMAT_VERSION);
    head.put_u32(kind);
    let headers = [(INSTANT_HEADER, &*instant.to_string()), (SCHEMA_HEADER, avro_schema)];
    head.put_u32(headers.len() as u32);
    for (key, value) in headers {
        head.put_u32(key);
        head.put_u32(value.len() as u32);
        head.put_slice(value.as_bytes());
    }
    head.put_u64(content.len() as u64);

    // It counts all that follows it, down to the number of footers and the closing length.
    let length = (head.len() + content.len() + size_of::<u32>() + size_of::<u64>()) as u64;
    file.put_slice(MAGIC);
    file.put_u64(length);
    file.put_slice(&head);
    file.put_slice(&content);
    file.put_u32(0);
    file.put_u64(length + MAGIC.len() as u64);
    Ok(())
}

fn encode_deletes(keys: &StringArray, partition: &str) -> Result<Bytes> {
    let branch = |index, value| Value::Union(index, Box::new(value));
    let record = |key: &str| {
        Value::Record(vec![
            ("recordKey".into(), branch(1, key.into())),
            ("partitionPath".into(), branch(1, partition.into())),
            // Zero tells readers that the delete wins by being later.
            ("orderingVal".into(), branch(2, Value::Int(0))),
        ])
    };
    let list = to_avro_datum(&DELETES, Value::Array(keys.iter().flatten().map(record).collect()))?;
    let mut content = Vec::with_capacity(list.len() + 8);
    content.put_u32(DELETES_VERSION);
    content.put_u32(u32::try_from(list.len())?);
    content.put_slice(&list);
    Ok(content.into())
}

pub(super) fn blocks(mut file: Bytes) -> Result<Vec<Block>> {
    let mut blocks = Vec::new();
    while !file.is_empty() {
        ensure!(take(&mut file, MAGIC.len() as u64)? == MAGIC, "it is not a log file");
        let length = file.try_get_u64()?;
        let mut block = take(&mut file, length)?;
        let (_version, kind) = (block.try_get_u32()?, block.try_get_u32()?);
        for _ in 0..block.try_get_u32()? {
            let (_key, length) = (block.try_get_u32()?, block.try_get_u32()?);
            take(&mut block, length.into())?;
        }
        let length = block.try_get_u64()?;
        let content = take(&mut block, length)?;
        blocks.push(match kind {
            PARQUET_BLOCK => Block::Parquet(content),
            DELETE_BLOCK => Block::Deletes(decode_deletes(content)?),
            _ => bail!("it has a block of type {kind}, which Lakefeed does not write"),
        });
    }
    Ok(blocks)
}

fn take(bytes: &mut Bytes, length: u64) -> Result<Bytes> {
    let length = usize::try_from(length).ok().filter(|length| *length <= bytes.len());
    Ok(bytes.split_to(length.context("it is cut short")?))
}

fn decode_deletes(mut content: Bytes) -> Result<StringArray> {
    #[derive(Deserialize)]
    struct Deleted {
        #[serde(rename = "recordKey")]
        key: Option<String>,
    }
    let (_version, _length) = (content.try_get_u32()?, content.try_get_u32()?);
    let list = from_avro_datum(&DELETES, &mut &content[..], None)?;
    let list: Vec<Deleted> = apache_avro::from_value(&list)?;
    Ok(list.into_iter().map(|deleted| deleted.key).collect())
}
