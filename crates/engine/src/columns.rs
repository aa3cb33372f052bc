//! Turns a list of values into the rows of a report or a system table.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{
    Array, ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray,
    TimestampMicrosecondArray,
};

use crate::calendar::Time;

pub(crate) struct Columns<'a, T> {
    rows: &'a [T],
    columns: Vec<(&'static str, ArrayRef, bool)>,
}

impl<'a, T> Columns<'a, T> {
    pub fn of(rows: &'a [T]) -> Self {
        Self { rows, columns: Vec::new() }
    }

    pub fn text<S: ToString>(self, name: &'static str, value: impl Fn(&'a T) -> S) -> Self {
        self.maybe_text(name, |row| Some(value(row)))
    }

    pub fn maybe_text<S: ToString>(
        self,
        name: &'static str,
        value: impl Fn(&'a T) -> Option<S>,
    ) -> Self {
        let values = self.rows.iter().map(|row| value(row).map(|text| text.to_string()));
        self.add(name, StringArray::from_iter(values))
    }

    pub fn count<N: Into<Option<u64>>>(
        self,
        name: &'static str,
        value: impl Fn(&'a T) -> N,
    ) -> Self {
        let values = self.rows.iter().map(|row| value(row).into().map(|count| count as i64));
        self.add(name, Int64Array::from_iter(values))
    }

    pub fn number(self, name: &'static str, value: impl Fn(&'a T) -> Option<f64>) -> Self {
        let values = self.rows.iter().map(value);
        self.add(name, Float64Array::from_iter(values))
    }

    pub fn flag(self, name: &'static str, value: impl Fn(&'a T) -> bool) -> Self {
        let values = self.rows.iter().map(|row| Some(value(row)));
        self.add(name, BooleanArray::from_iter(values))
    }

    pub fn time<M: Into<Option<Time>>>(
        self,
        name: &'static str,
        value: impl Fn(&'a T) -> M,
    ) -> Self {
        let values =
            self.rows.iter().map(|row| value(row).into().map(|time| time.timestamp_micros()));
        self.add(name, TimestampMicrosecondArray::from_iter(values).with_timezone("+00:00"))
    }

    pub fn finish(self) -> Result<RecordBatch> {
        Ok(RecordBatch::try_from_iter_with_nullable(self.columns)?)
    }

    fn add(mut self, name: &'static str, values: impl Array + 'static) -> Self {
        self.columns.push((name, Arc::new(values), true));
        self
    }
}

/// Each row as a JSON object.
pub(crate) fn json_rows(batch: &RecordBatch) -> Result<Vec<String>> {
    lakefeed_ingest::json_rows(batch, true)
}

/// A name as SQL reads it back, whatever its letters.
pub(crate) fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(crate) fn quoted_table(name: &str) -> String {
    name.splitn(2, '.').map(quoted).collect::<Vec<_>>().join(".")
}
