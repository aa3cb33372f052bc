//! The system tables that all sources share.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use lakefeed_lake::{Draft, IdSet, Lake, Snapshot};

use crate::Stamp;
use crate::columns::ColumnChange;
use crate::letters::{DEAD_LETTERS, Letter, letters_batch};
use crate::piece::stamp_array;

pub const SCHEMA_CHANGES: &str = "system.schema_changes";

/// Keeps the text of one batch far from Arrow's limit of 2 GB.
const LETTER_BATCH_BYTES: usize = 64 << 20;

/// One source's part of the system tables in one tick.
#[derive(Debug, Default)]
pub struct SystemRows {
    pub(crate) letters: Vec<Letter>,
    pub(crate) removed_letters: IdSet,
    pub(crate) schema_changes: Vec<SchemaChange>,
}

#[derive(Debug)]
pub(crate) struct SchemaChange {
    pub table: String,
    pub version: i64,
    pub stamp: Stamp,
    pub column: ColumnChange,
}

impl SystemRows {
    pub fn is_empty(&self) -> bool {
        self.letters.is_empty() && self.removed_letters.is_empty() && self.schema_changes.is_empty()
    }
}

/// The drafts of the system tables that change, or that do not exist yet.
pub fn system_drafts(lake: &Lake, head: &Snapshot, notes: Vec<SystemRows>) -> Result<Vec<Draft>> {
    let open = |name, empty: fn() -> Result<RecordBatch>| match head.table(name) {
        Some(table) => Ok(table.draft()),
        None => lake.create_table(name, empty()?.schema_ref()),
    };
    let mut letters = open(DEAD_LETTERS, || letters_batch(&[]))?;
    let mut changes = open(SCHEMA_CHANGES, || changes_batch(&[]))?;
    for notes in notes {
        letters.remove(&notes.removed_letters);
        let mut bytes = 0;
        let batches = notes.letters.split_inclusive(|letter| {
            bytes +=
                letter.record.raw.len() + letter.record.context.as_ref().map_or(0, String::len);
            let is_full = bytes >= LETTER_BATCH_BYTES;
            bytes %= LETTER_BATCH_BYTES;
            is_full
        });
        for batch in batches {
            letters.append(&letters_batch(batch)?)?;
        }
        if !notes.schema_changes.is_empty() {
            changes.append(&changes_batch(&notes.schema_changes)?)?;
        }
    }
    Ok([letters, changes].into_iter().filter(Draft::is_changed).collect())
}

fn changes_batch(changes: &[SchemaChange]) -> Result<RecordBatch> {
    let text = |value: fn(&SchemaChange) -> Option<&str>| -> ArrayRef {
        Arc::new(changes.iter().map(value).collect::<StringArray>())
    };
    let columns = [
        ("table_name", text(|change| Some(&change.table))),
        ("version", Arc::new(Int64Array::from_iter_values(changes.iter().map(|c| c.version)))),
        ("changed_at", stamp_array(changes.iter().map(|change| change.stamp).collect())),
        ("column_name", text(|change| Some(&change.column.column))),
        ("change", text(|change| Some(change.column.change))),
        ("before", text(|change| change.column.before.as_deref())),
        ("after", text(|change| change.column.after.as_deref())),
    ];
    Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|(name, c)| (name, c, true)))?)
}
