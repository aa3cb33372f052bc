use std::collections::BTreeMap;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, SchemaRef};
use bytes::Bytes;
use lakefeed_formats::{Decoded, Output, Records};
use serde_json::Value;

/// A source's position and whatever else it must remember. It commits with the data.
pub type SourceState = BTreeMap<String, Value>;

/// What a source hands to the loop at once.
#[derive(Debug, Default)]
pub struct Delivery {
    /// Applied in order.
    pub changes: Vec<Change>,
    pub dead_letters: Vec<DeadLetter>,
    /// `None` in the middle of a transaction or copy: the delivery is staged, and becomes
    /// visible with the next one of its lane that has a checkpoint.
    pub checkpoint: Option<Checkpoint>,
}

/// A transaction boundary.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    /// Entries of the source's state to set, or with `None` to remove.
    pub state: BTreeMap<String, Option<Value>>,
    /// For the snapshot's `source_range`: by file, partition or log, where this delivery starts
    /// and ends.
    pub ranges: BTreeMap<String, (String, String)>,
    /// Tables that from here on do, or do not, lag behind the source's position. Models wait for
    /// one that lags, so that none sees half of a transaction.
    pub lagging: BTreeMap<String, bool>,
}

#[derive(Debug)]
pub struct Change {
    /// `schema.name`
    pub table: String,
    pub action: Action,
}

#[derive(Debug)]
pub enum Action {
    /// Creates the table, or adds and widens columns. `key` serves where the settings give none.
    Define {
        schema: SchemaRef,
        key: Vec<String>,
    },
    /// Rows with an `origin`, such as a file, can later be replaced together.
    Rows {
        records: Records,
        origin: Option<String>,
    },
    Truncate(Scope),
    /// The rows from here to [`Action::EndReplace`] are the scope's whole content. Stored rows
    /// that equal one of them stay as they are, and the others go.
    BeginReplace(Scope),
    /// Says that the rows of the open replacement each have a key of their own, so that none needs
    /// to be looked up.
    DistinctKeys,
    EndReplace,
    /// Gives the table exactly these columns, for a change that cannot keep the stored rows.
    Recreate {
        schema: SchemaRef,
        key: Vec<String>,
    },
    /// Casts a column to a type in which the source knows that every stored value survives,
    /// although the old type could hold values that would not. A missing column is left alone.
    RetypeColumn {
        name: String,
        to: DataType,
    },
    RenameColumn {
        from: String,
        to: String,
    },
    DropColumn {
        name: String,
    },
    /// Adds a column whose one-element `value` is given to every stored row.
    AddColumnWithValue {
        name: String,
        value: ArrayRef,
    },
}

/// A part of a table.
#[derive(Clone, Debug)]
pub enum Scope {
    Table,
    Origin(String),
    /// The rows whose text column has this value, such as one shard's.
    Where {
        column: String,
        value: String,
    },
}

/// A record that could not be read.
#[derive(Clone, Debug, Default)]
pub struct DeadLetter {
    /// Where it was bound, if that is known.
    pub table: Option<String>,
    /// For people: `orders.csv:17`, or `payments[3]@1200`.
    pub position: String,
    pub reason: String,
    /// The field at fault, if there is one.
    pub field: Option<String>,
    pub raw: Bytes,
    /// What the source needs beside `raw` to decode it again, such as a CSV header.
    pub context: Option<String>,
    /// The origin its row would have had. Replacing that origin discards the letter.
    pub origin: Option<String>,
    /// How many of the delivery's rows for `table` came before it, so that a replay can tell
    /// older versions of its key from newer ones.
    pub rows_before: usize,
}

impl Delivery {
    /// Appends a decoder's result. `letter` gives a rejected message's `position`, `raw` and
    /// `context` from its index.
    pub fn add_decoded(
        &mut self,
        decoded: Decoded,
        origin: Option<&str>,
        mut letter: impl FnMut(usize) -> DeadLetter,
    ) {
        let mut earlier = BTreeMap::new();
        for reject in decoded.rejects {
            let table = reject.table;
            let rows = *earlier.entry(table.clone()).or_insert_with(|| self.rows_for(&table));
            self.dead_letters.push(DeadLetter {
                table,
                reason: reject.reason,
                field: reject.field,
                origin: origin.map(String::from),
                rows_before: rows + reject.rows_before,
                ..letter(reject.message)
            });
        }
        self.changes.extend(decoded.outputs.into_iter().map(|(table, output)| {
            let action = match output {
                Output::Rows(records) => Action::Rows { records, origin: origin.map(String::from) },
                Output::Define { schema, key } => Action::Define { schema, key },
                Output::Retype { column, to } => Action::RetypeColumn { name: column, to },
                Output::Truncate => Action::Truncate(Scope::Table),
            };
            Change { table, action }
        }));
    }

    fn rows_for(&self, table: &Option<String>) -> usize {
        let own = self.changes.iter().filter(|change| Some(&change.table) == table.as_ref());
        let rows = own.map(|change| match &change.action {
            Action::Rows { records, .. } => records.rows.num_rows(),
            _ => 0,
        });
        rows.sum()
    }

    pub fn bytes(&self) -> usize {
        let letters = self.dead_letters.iter().map(|letter| letter.raw.len());
        rows_bytes(&self.changes) + letters.sum::<usize>()
    }
}

pub(crate) fn rows_bytes(changes: &[Change]) -> usize {
    let bytes = changes.iter().map(|change| match &change.action {
        Action::Rows { records, .. } => records.rows.get_array_memory_size(),
        _ => 0,
    });
    bytes.sum()
}
