//! Commands that name and compare past snapshots.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::compute::{SortColumn, concat_batches, lexsort_to_indices, take_record_batch};
use arrow::datatypes::{DataType, Field, Schema};
use itertools::Itertools;
use lakefeed_lake::{IdSet, Table, conform_batch};

use super::refuse;
use super::verify::Tally;
use crate::model::continues;
use crate::query::table_in;
use crate::stored::{KEYS, TAGS};
use crate::{Engine, Report};

impl Engine {
    pub(super) fn tag(&self, name: String, when: Option<&str>, delete: bool) -> Result<Report> {
        let control = self.control()?;
        let (_turn, head) = (control.take_turn(), self.snapshot());
        let number = when.map_or(Ok(head.number()), |when| self.number_at(&head, when))?;
        let is_word = name.starts_with(char::is_alphabetic)
            && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
        let (change, message) = match TAGS.get(&head, &name)? {
            Some(old) if delete => {
                (TAGS.remove(&name), format!("Snapshot {old} is no longer tagged {name}."))
            }
            None if delete => return refuse(format!("there is no tag {name}")),
            Some(old) if old != number => {
                return refuse(format!(
                    "{name} already names snapshot {old}; `lakefeed tag {name} --delete` frees it"
                ));
            }
            _ if !is_word => {
                return refuse(
                    "a tag starts with a letter, and goes on in letters, digits, `_`, `-` and `.`",
                );
            }
            _ => (TAGS.set(&name, &number), format!("Snapshot {number} is tagged {name}.")),
        };
        control.change(|pipeline| {
            pipeline.record("tag");
            pipeline.pending.state.push(change);
            Ok(Report::message(message))
        })
    }

    pub(super) fn diff(&self, name: &str, from: &str, to: Option<&str>) -> Result<Report> {
        let (older, newer) = (self.snapshot_at(Some(from))?, self.snapshot_at(to)?);
        let (old, new) = match (table_in(&older, name), table_in(&newer, name)) {
            (Ok(old), Ok(new)) if continues(&old, &new) || continues(&new, &old) => {
                let changes = new.changes_since(&old);
                (old.only(&changes.removed), new.only(&changes.added))
            }
            (Ok(old), Ok(new)) => (old, new),
            (Ok(old), Err(_)) => (old.clone(), old.only(&IdSet::default())),
            (Err(_), new) => new.map(|new| (new.only(&IdSet::default()), new))?,
        };
        let (removed, added) = difference(&old, &new)?;
        let key = KEYS.get(&newer, name)?.unwrap_or_default();
        let (rows, changed) = labelled(&removed, &added, &key)?;
        let [added, removed] = [added, removed].map(|rows| rows.num_rows() - changed);
        let (from, to) = (older.number(), newer.number());
        let summary = format!(
            "From snapshot {from} to {to}: {added} added, {removed} removed, {changed} changed."
        );
        Ok(Report { messages: vec![summary], ..rows.into() })
    }
}

/// The rows that only `old` has and those that only `new` has, by value and with the same columns.
fn difference(old: &Table, new: &Table) -> Result<(RecordBatch, RecordBatch)> {
    let read = |table: &Table| {
        anyhow::Ok(concat_batches(
            table.schema(),
            &table.scan(&table.all_columns()).collect::<Result<Vec<_>>>()?,
        )?)
    };
    if old.schema() == new.schema() {
        let mut tally = Tally::new(old, &[lakefeed_ingest::INGESTED_AT]);
        let added = tally.expect(&read(new)?)?;
        return Ok((read(&old.only(&tally.surplus()))?, added));
    }
    // A column of two types is shown as text.
    let both = new.schema().fields().iter().chain(old.schema().fields());
    let fields = both.clone().unique_by(|field| field.name()).map(|field| {
        let differs = both
            .clone()
            .any(|other| other.name() == field.name() && other.data_type() != field.data_type());
        Field::new(
            field.name(),
            if differs { DataType::Utf8 } else { field.data_type().clone() },
            true,
        )
    });
    let schema = Arc::new(Schema::new(fields.collect_vec()));
    Ok((conform_batch(&read(old)?, &schema)?, conform_batch(&read(new)?, &schema)?))
}

/// Both, with a first column that says what became of each row. Also counts the changed keys.
fn labelled(
    removed: &RecordBatch,
    added: &RecordBatch,
    key: &[String],
) -> Result<(RecordBatch, usize)> {
    let mut rows = concat_batches(&removed.schema(), [removed, added])?;
    let mut order = (0..rows.num_rows()).collect_vec();
    let mut is_changed = vec![false; rows.num_rows()];
    let keys = key.iter().filter_map(|name| rows.column_by_name(name).cloned()).collect_vec();
    if !keys.is_empty() {
        let position: ArrayRef =
            Arc::new(arrow::array::UInt64Array::from_iter_values(0..rows.num_rows() as u64));
        let columns = keys
            .iter()
            .chain([&position])
            .map(|values| SortColumn { values: values.clone(), options: None });
        let sorted = lexsort_to_indices(&columns.collect_vec(), None)?;
        (order, rows) = (
            sorted.values().iter().map(|row| *row as usize).collect(),
            take_record_batch(&rows, &sorted)?,
        );
        let equal = lakefeed_lake::keys_comparator(&keys, &keys)?;
        for (from, to) in order.iter().copied().tuple_windows() {
            if from < removed.num_rows() && to >= removed.num_rows() && equal(from, to) {
                (is_changed[from], is_changed[to]) = (true, true);
            }
        }
    }
    let labels = order.iter().map(|row| match (*row < removed.num_rows(), is_changed[*row]) {
        (true, false) => "removed",
        (true, true) => "changed_from",
        (false, true) => "changed_to",
        (false, false) => "added",
    });
    let labels: ArrayRef = Arc::new(StringArray::from_iter_values(labels));
    let columns = rows
        .schema_ref()
        .fields()
        .iter()
        .map(|field| field.name().as_str())
        .zip(rows.columns().iter().cloned());
    let rows = RecordBatch::try_from_iter([("_change", labels)].into_iter().chain(columns))?;
    Ok((rows, is_changed.iter().filter(|is_changed| **is_changed).count() / 2))
}
