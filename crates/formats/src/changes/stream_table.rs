//! One table of a stream: its key, its schema, and the rows that each change stands for.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::mem::take;

use anyhow::Result;
use arrow::array::{AsArray, BooleanArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use lakefeed_project::{Format, normalize_name};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Envelope, Operation, canal, debezium};
use crate::block::find;
use crate::infer::{Fit, Misfit};
use crate::json::scan::{self, member};
use crate::shape::{Kind, Node};
use crate::{DecodeOptions, Decoded, Output, Records, Reject, TableDecoder};

/// What Debezium sends for a large value that an update left alone.
const UNAVAILABLE: &str = "__debezium_unavailable_value";

pub(super) struct StreamTable {
    pub decoder: TableDecoder,
    /// The description of the fields that is in force, as it was written.
    pub schema: Vec<u8>,
    learned: Learned,
    must_define: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Learned {
    /// The key that the stream names, which serves if the settings give none.
    key: Vec<String>,
    /// The source's name for the table.
    source: Option<String>,
}

/// A table's rows that wait to be decoded together.
#[derive(Default)]
pub(super) struct Pending<'a> {
    rows: Vec<Cow<'a, [u8]>>,
    deleted: Vec<bool>,
    messages: Vec<usize>,
    /// The key of the last message, if that was a delete.
    last_deleted: &'a [u8],
    /// The message of each row that was handed on.
    landed: Vec<Vec<usize>>,
}

impl<'a> Pending<'a> {
    pub fn with_capacity(rows: usize) -> Self {
        Self {
            rows: Vec::with_capacity(rows),
            deleted: Vec::with_capacity(rows),
            messages: Vec::with_capacity(rows),
            ..Self::default()
        }
    }

    pub fn rows_before(&self, message: usize) -> usize {
        self.landed.iter().map(|run| run.partition_point(|other| *other < message)).sum()
    }

    #[inline]
    fn push(&mut self, row: impl Into<Cow<'a, [u8]>>, deleted: bool, message: usize) {
        self.rows.push(row.into());
        self.deleted.push(deleted);
        self.messages.push(message);
    }
}

impl StreamTable {
    pub fn new(table: &str, options: &DecodeOptions, state: Option<&Value>) -> Result<Self> {
        let decoder = TableDecoder::new(table, options, state.map(|state| &state["shape"]))?;
        let learned = state.map(|state| Learned::deserialize(&state["stream"])).transpose()?;
        let learned = learned.unwrap_or_default();
        Ok(Self { decoder, schema: Vec::new(), learned, must_define: false })
    }

    pub fn state(&self) -> Value {
        json!({"shape": self.decoder.state(), "stream": self.learned})
    }

    /// Shards differ only in their numbers. Any other two tables must not be mixed by accident.
    pub fn claim(&mut self, name: &str) -> Fit {
        let stem = |name: &str| name.to_lowercase().replace(char::is_numeric, "");
        let first = self.learned.source.get_or_insert_with(|| name.into());
        if stem(first) == stem(name) {
            return Ok(());
        }
        Err(Misfit::malformed(format!(
            "the change is for table `{name}`, but this source holds `{first}`; \
             list the stream's tables under `tables`"
        )))
    }

    fn key(&self) -> &[String] {
        let declared = &self.decoder.options.key;
        if declared.is_empty() { &self.learned.key } else { declared }
    }

    fn node(&self, column: &str) -> Option<&Node> {
        self.decoder.root.children.iter().find(|node| node.name == column)
    }

    /// How the source spells a column's name, once that is known.
    fn source_name(&self, column: &str) -> Option<&str> {
        self.node(column)?.source.as_deref()
    }

    /// Whether an update must first delete the old row. A key that `old` leaves out is unchanged.
    fn moves(&self, old: &[u8], new: &[u8]) -> bool {
        let differs = |column: &String| {
            let source = self.source_name(column);
            if source.is_some_and(|source| starts_alike(old, new, source)) {
                return false;
            }
            let value = |row| value_of(row, source, column);
            value(old).is_some_and(|old| old != b"null" && Some(old) != value(new))
        };
        self.key().is_empty() || self.key().iter().any(differs)
    }

    pub fn add<'a>(
        &mut self,
        format: Format,
        envelope: &Envelope<'a>,
        message: usize,
        pending: &mut Pending<'a>,
        decoded: &mut Decoded,
    ) -> Fit {
        let Envelope { operation, schema, key, before, after, .. } = *envelope;
        if operation == Operation::Truncate {
            self.flush(format, pending, decoded);
            decoded.outputs.push((self.decoder.name.clone(), Output::Truncate));
            return Ok(());
        }
        let is_canal = format == Format::Canal;
        if !schema.is_empty() && schema != self.schema {
            self.flush(format, pending, decoded);
            self.adopt(if is_canal { canal::fields(schema) } else { debezium::fields(schema) }?)?;
            self.schema = schema.into();
        }
        if !key.is_empty() && self.key().is_empty() {
            let names = if is_canal { canal::key_names(key) } else { debezium::key_names(key) };
            self.learned.key = names.iter().map(|name| normalize_name(name)).collect();
            self.must_define = !self.learned.key.is_empty();
        }
        if is_canal {
            for (row, old) in canal::rows(after, before)? {
                if operation == Operation::Update && self.moves(old, row) {
                    pending.push(canal::old_row(row, old), true, message);
                }
                pending.push(row, operation == Operation::Delete, message);
            }
            return Ok(());
        }
        let last_deleted = take(&mut pending.last_deleted);
        match operation {
            Operation::Tombstone if self.key().is_empty() || before.is_empty() => {}
            Operation::Tombstone if !key.is_empty() && key == last_deleted => {}
            Operation::Tombstone => pending.push(self.key_row(before)?, true, message),
            Operation::Delete if !before.is_empty() => {
                pending.push(before, true, message);
                pending.last_deleted = key;
            }
            Operation::Delete if !key.is_empty() => pending.push(self.key_row(key)?, true, message),
            Operation::Delete => return Err(Misfit::malformed("the delete has no `before`")),
            Operation::Update if before.is_empty() && self.key().is_empty() => {
                return Err(Misfit::malformed("an update without `before` needs a `key`"));
            }
            _ => {
                if operation == Operation::Update && self.moves(before, after) {
                    pending.push(before, true, message);
                }
                pending.push(after, false, message);
            }
        }
        Ok(())
    }

    /// A record of the key's columns, from a message key that is an object or the one value.
    fn key_row(&self, key: &[u8]) -> Fit<Vec<u8>> {
        let text = std::str::from_utf8(key).map_err(|_| scan::not_utf8())?;
        let mut members = Vec::new();
        for column in self.key() {
            let source = self.source_name(column);
            let is_text = self.node(column).is_some_and(|node| node.kind == Kind::Text);
            let is_json = scan::skip_value(key, 0).is_ok_and(|end| end == key.len());
            let value = match value_of(key, source, column) {
                Some(value) => String::from_utf8_lossy(value).into_owned(),
                None if text.starts_with('{') || self.key().len() > 1 => {
                    return Err(Misfit::malformed(format!("the message's key lacks `{column}`")));
                }
                None if is_json && (text.starts_with('"') || !is_text) => text.into(),
                None => json!(text).to_string(),
            };
            members.push(format!("{}:{value}", json!(source.unwrap_or(column))));
        }
        Ok(format!("{{{}}}", members.join(",")).into_bytes())
    }

    /// Takes the types that the stream gives. A declared type wins over all but a logical one,
    /// which says how to read the value.
    fn adopt(&mut self, fields: Vec<(Node, bool)>) -> Fit {
        let mut root = self.decoder.root.clone();
        for (field, is_logical) in fields {
            let index = root.bind(field.source.as_deref().unwrap_or_default());
            let column = &mut root.children[index];
            let is_declared = self.decoder.options.columns.contains_key(&column.name);
            if is_declared && (!is_logical || field.kind == Kind::Unknown) {
                continue;
            }
            if let Some(arriving) = field.data_type().filter(|_| !is_declared) {
                TableDecoder::meet(column, &arriving).map_err(Misfit::malformed)?;
            }
            column.become_like(&field);
        }
        self.decoder.root = root;
        Ok(())
    }

    /// Decodes the waiting rows. If one row of a message is bad, none of that message lands.
    pub fn flush(&mut self, format: Format, pending: &mut Pending, decoded: &mut Decoded) {
        if pending.rows.is_empty() {
            return;
        }
        let (owned, mut deleted) = (take(&mut pending.rows), take(&mut pending.deleted));
        let mut messages = take(&mut pending.messages);
        let rows: Vec<&[u8]> = owned.iter().map(AsRef::as_ref).collect();
        if format == Format::Debezium && self.schema.is_empty() {
            debezium::learn_decimal_spellings(&mut self.decoder.root, &rows);
        }
        let Decoded { outputs, rejects } = self.decoder.json(&rows);
        let bad_rows: Vec<usize> = rejects.iter().map(|reject| reject.message).collect();
        let mut bad = BTreeSet::new();
        for reject in rejects {
            let message = messages[reject.message];
            if bad.insert(message) {
                decoded.rejects.push(Reject { message, ..reject });
            }
        }
        remove(&mut deleted, &bad_rows);
        remove(&mut messages, &bad_rows);

        let mut first = 0;
        for (table, mut output) in outputs {
            if let Output::Rows(records) = &mut output {
                let range = first..first + records.rows.num_rows();
                first = range.end;
                mark_deleted(records, &deleted[range.clone()], &messages[range], &bad);
                if format == Format::Debezium {
                    mark_unchanged(records);
                }
                if take(&mut self.must_define) {
                    let (schema, key) = (records.rows.schema(), self.learned.key.clone());
                    decoded.outputs.push((table.clone(), Output::Define { schema, key }));
                }
            }
            decoded.outputs.push((table, output));
        }
        if !bad.is_empty() {
            messages.retain(|message| !bad.contains(message));
        }
        pending.landed.push(messages);
    }
}

/// The quick test for a key that comes first and is a number, or a string without a comma.
fn starts_alike(old: &[u8], new: &[u8], name: &str) -> bool {
    let end = find(old, 0, |block| block.equal(b','));
    let value = old[..end].strip_prefix(b"{\"").and_then(|it| it.strip_prefix(name.as_bytes()));
    let is_whole = match value.and_then(|value| value.strip_prefix(b"\":")) {
        Some([b'0'..=b'9', ..]) => true,
        Some([b'"', .., last, b'"']) => *last != b'\\',
        _ => false,
    };
    is_whole && end < old.len() && new.starts_with(&old[..=end])
}

/// A column's value in a row that is not decoded yet.
pub(super) fn value_of<'a>(row: &'a [u8], source: Option<&str>, column: &str) -> Option<&'a [u8]> {
    member(row, |name| match source {
        Some(source) => name == source.as_bytes(),
        None => {
            name == column.as_bytes() || normalize_name(&String::from_utf8_lossy(name)) == column
        }
    })
}

/// `indexes` are sorted.
fn remove<T>(values: &mut Vec<T>, indexes: &[usize]) {
    if !indexes.is_empty() {
        let mut all = 0..;
        values.retain(|_| all.next().is_some_and(|index| indexes.binary_search(&index).is_err()));
    }
}

/// Also drops the rows of messages that are bad elsewhere.
fn mark_deleted(
    records: &mut Records,
    deleted: &[bool],
    messages: &[usize],
    bad: &BTreeSet<usize>,
) {
    let mut deleted = BooleanBuffer::collect_bool(deleted.len(), |row| deleted[row]);
    if !bad.is_empty() {
        let keep: BooleanBuffer = messages.iter().map(|message| !bad.contains(message)).collect();
        deleted = keep.set_indices().map(|row| deleted.value(row)).collect();
        records.rows = filter_record_batch(&records.rows, &BooleanArray::new(keep, None))
            .expect("there is one message for each row");
    }
    records.deleted = (deleted.count_set_bits() > 0).then_some(deleted);
}

fn mark_unchanged(records: &mut Records) {
    for (field, array) in records.rows.schema_ref().fields().iter().zip(records.rows.columns()) {
        let rows = array.len();
        let marks = if let Some(texts) = array.as_string_opt::<i32>() {
            BooleanBuffer::collect_bool(rows, |row| texts.value(row) == UNAVAILABLE)
        } else if let Some(blobs) = array.as_binary_opt::<i32>() {
            BooleanBuffer::collect_bool(rows, |row| blobs.value(row) == UNAVAILABLE.as_bytes())
        } else {
            continue;
        };
        if marks.count_set_bits() > 0 {
            records.unchanged.push((field.name().clone(), marks));
        }
    }
}
