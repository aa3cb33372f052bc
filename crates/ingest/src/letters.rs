//! Dead letters as rows of `system.dead_letters`.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{TimestampMicrosecondType, UInt64Type};
use arrow::json::writer::{LineDelimited, WriterBuilder};
use base64::prelude::{BASE64_STANDARD, Engine};
use lakefeed_lake::{ROW_ID, Snapshot};
use lakefeed_sources::DeadLetter;

use crate::Stamp;
use crate::piece::stamp_array;

pub const DEAD_LETTERS: &str = "system.dead_letters";

/// The contexts of rows that were decoded and then rejected here. Their `raw` is the row as JSON.
pub(crate) const DECODED_ROW: &str = "decoded row";
pub(crate) const DECODED_DELETE: &str = "decoded delete";
pub(crate) const DECODED_PART: &str = "decoded part of a row";

#[derive(Clone, Debug)]
pub(crate) struct Letter {
    pub source: Arc<str>,
    pub stamp: Stamp,
    pub record: DeadLetter,
}

pub(crate) fn letters_batch(letters: &[Letter]) -> Result<RecordBatch> {
    fn text(letter: &Letter) -> Option<&str> {
        str::from_utf8(&letter.record.raw).ok().filter(|text| !text.contains('\0'))
    }
    let column = |value: fn(&Letter) -> Option<&str>| -> ArrayRef {
        Arc::new(letters.iter().map(value).collect::<StringArray>())
    };
    let raw = letters.iter().map(|letter| {
        text(letter).map_or_else(|| BASE64_STANDARD.encode(&letter.record.raw), String::from)
    });
    let columns = [
        ("source", column(|letter| Some(&letter.source))),
        ("position", column(|letter| Some(&letter.record.position))),
        ("reason", column(|letter| Some(&letter.record.reason))),
        ("raw", Arc::new(StringArray::from_iter_values(raw))),
        ("raw_encoding", column(|letter| Some(text(letter).map_or("base64", |_| "text")))),
        ("table_name", column(|letter| letter.record.table.as_deref())),
        ("field", column(|letter| letter.record.field.as_deref())),
        ("origin", column(|letter| letter.record.origin.as_deref())),
        ("context", column(|letter| letter.record.context.as_deref())),
        ("rejected_at", stamp_array(letters.iter().map(|letter| letter.stamp).collect())),
    ];
    Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|(name, c)| (name, c, true)))?)
}

/// Shows each stored letter of a source with its row id, in no set order.
pub(crate) fn each_letter(
    snapshot: &Snapshot,
    source: &str,
    mut visit: impl FnMut(u64, Letter),
) -> Result<()> {
    let Some(table) = snapshot.table(DEAD_LETTERS) else { return Ok(()) };
    let name: Arc<str> = source.into();
    for batch in table.scan(&[table.all_columns(), vec![ROW_ID]].concat()) {
        let batch = batch?;
        let ids = batch.column(batch.num_columns() - 1).as_primitive::<UInt64Type>();
        let stamps = batch["rejected_at"].as_primitive::<TimestampMicrosecondType>();
        let sources = batch["source"].as_string::<i32>();
        for row in (0..batch.num_rows()).filter(|row| sources.value(*row) == source) {
            let text = |column: &str| {
                let values = &batch[column];
                values.is_valid(row).then(|| values.as_string::<i32>().value(row).to_owned())
            };
            let raw = text("raw").unwrap_or_default();
            let raw = match text("raw_encoding").as_deref() {
                Some("base64") => BASE64_STANDARD.decode(raw)?,
                _ => raw.into_bytes(),
            };
            let record = DeadLetter {
                table: text("table_name"),
                position: text("position").unwrap_or_default(),
                reason: text("reason").unwrap_or_default(),
                field: text("field"),
                raw: raw.into(),
                context: text("context"),
                origin: text("origin"),
                rows_before: 0,
            };
            visit(
                ids.value(row),
                Letter { source: name.clone(), stamp: stamps.value(row), record },
            );
        }
    }
    Ok(())
}

/// Each row as a JSON object, with or without its NULLs.
pub fn json_rows(rows: &RecordBatch, with_nulls: bool) -> Result<Vec<String>> {
    let builder = WriterBuilder::new().with_explicit_nulls(with_nulls);
    let mut writer = builder.build::<_, LineDelimited>(Vec::new());
    writer.write(rows)?;
    Ok(String::from_utf8(writer.into_inner())?.lines().map(String::from).collect())
}
