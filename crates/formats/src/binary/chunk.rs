//! A run of messages into one batch.

use std::collections::BTreeMap;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{Field, SchemaRef};
use arrow::util::display::array_value_to_string;
use indexmap::IndexMap;
use lakefeed_project::ColumnType;

use super::Layout;
use super::column::Column;
use super::convert::Conversions;
use super::schemas::Route;
use crate::infer::quoted;
use crate::{Records, Reject, common_type, widen_array};

pub(super) struct Reader<'a> {
    pub id: usize,
    pub layout: &'a dyn Layout,
    /// It reads the keys of tombstones.
    pub deletes: bool,
    /// For each field, the position of its column.
    pub columns: Vec<Option<usize>>,
}

pub(super) struct Job<'a> {
    pub table: &'a str,
    pub schema: SchemaRef,
    pub readers: Vec<Reader<'a>>,
    pub declared: &'a IndexMap<String, ColumnType>,
    pub conversions: &'a Conversions,
}

/// What one reader has read.
struct Part {
    columns: Vec<Column>,
    messages: Vec<usize>,
}

/// By message, the reason and the field at fault.
type Faults = BTreeMap<usize, (String, Option<String>)>;

impl Job<'_> {
    pub fn read(&self, routes: &[Route]) -> Result<(Option<Records>, Vec<Reject>)> {
        let capacity = routes.len() / self.readers.len().max(1);
        let part = |reader: &Reader| {
            let fields = reader.layout.fields().iter();
            let columns = fields.map(|field| Column::new(&field.data_type, capacity)).collect();
            Part { columns, messages: Vec::with_capacity(capacity) }
        };
        let mut parts: Vec<Part> = self.readers.iter().map(part).collect();
        let mut faults = Faults::new();
        for (message, route) in routes.iter().enumerate() {
            let (layout, body) = match route {
                Route::Read { layout, body } => (layout, body),
                Route::Reject(reason) => {
                    faults.insert(message, (reason.clone(), None));
                    continue;
                }
                Route::Skip => continue,
            };
            let mut candidates = self.readers.iter().zip(&mut parts);
            let Some((reader, part)) = candidates.find(|(reader, _)| reader.id == *layout) else {
                unreachable!("each layout in use has a reader")
            };
            match reader.layout.read(body, &mut part.columns) {
                Ok(()) => part.messages.push(message),
                Err(fault) => {
                    part.columns.iter_mut().for_each(|column| column.truncate(part.messages.len()));
                    faults.insert(message, (fault.to_string(), fault.field()));
                }
            }
        }

        // Each good row: its message, its batch, its place there, and whether it deletes.
        let (mut batches, mut rows) = (Vec::new(), Vec::new());
        for (reader, part) in self.readers.iter().zip(parts) {
            // While the table has no columns, a tombstone has nothing to delete.
            if part.messages.is_empty() || self.schema.fields().is_empty() {
                continue;
            }
            let batch = self.fit(reader, part.columns, &part.messages, &mut faults)?;
            let good =
                part.messages.into_iter().enumerate().filter(|(_, m)| !faults.contains_key(m));
            rows.extend(good.map(|(row, message)| (message, batches.len(), row, reader.deletes)));
            batches.push(batch);
        }
        let batch = match &batches[..] {
            _ if rows.is_empty() => None,
            [only] if only.num_rows() == rows.len() => batches.pop(),
            _ => {
                rows.sort_unstable();
                let picks: Vec<_> = rows.iter().map(|(_, batch, row, _)| (*batch, *row)).collect();
                Some(interleave_record_batch(&Vec::from_iter(&batches), &picks)?)
            }
        };
        let deletes = || rows.iter().map(|(.., deletes)| *deletes);
        let deleted = deletes().any(|deletes| deletes).then(|| deletes().collect());
        let rejects = faults.into_iter().map(|(message, (reason, field))| Reject {
            message,
            table: Some(self.table.into()),
            rows_before: rows.partition_point(|(other, ..)| *other < message),
            reason,
            field,
        });
        Ok((batch.map(|rows| Records { deleted, ..rows.into() }), rejects.collect()))
    }

    /// Gives a reader's columns the table's order and types. A value that is lost is a fault.
    fn fit(
        &self,
        reader: &Reader,
        read: Vec<Column>,
        messages: &[usize],
        faults: &mut Faults,
    ) -> Result<RecordBatch> {
        let mut arrays = vec![None; self.schema.fields().len()];
        for (column, position) in read.into_iter().zip(&reader.columns) {
            let Some(position) = *position else { continue };
            let (field, values) = (self.schema.field(position), column.finish()?);
            let (from, to) = (values.data_type(), field.data_type());
            let is_converted = reader.deletes
                || self.declared.contains_key(field.name()) && Conversions::is_allowed(from, to);
            let fitted = match common_type(to, from) {
                Some(common) if common == *to => widen_array(&values, to)?,
                _ if is_converted => self.conversions.convert(field.name(), &values, to)?,
                _ => new_null_array(to, values.len()),
            };
            if fitted.null_count() > values.null_count() {
                for row in
                    (0..values.len()).filter(|row| values.is_valid(*row) && fitted.is_null(*row))
                {
                    let reason = misfit(field, &values, row, is_converted)?;
                    faults.entry(messages[row]).or_insert((reason, Some(field.name().clone())));
                }
            }
            arrays[position] = Some(fitted);
        }
        let arrays = arrays.into_iter().zip(self.schema.fields()).map(|(array, field)| {
            array.unwrap_or_else(|| new_null_array(field.data_type(), messages.len()))
        });
        let options = RecordBatchOptions::new().with_row_count(Some(messages.len()));
        Ok(RecordBatch::try_new_with_options(self.schema.clone(), arrays.collect(), &options)?)
    }
}

fn misfit(field: &Field, values: &ArrayRef, row: usize, is_converted: bool) -> Result<String> {
    let (name, stored) = (field.name(), ColumnType(field.data_type().clone()));
    Ok(if is_converted {
        let value = quoted(array_value_to_string(values, row)?.as_bytes());
        format!("field `{name}`: {value} does not fit {stored}")
    } else {
        let arriving = ColumnType(values.data_type().clone());
        format!(
            "field `{name}`: its type changed from {stored} to {arriving}; declare one that holds \
             both under `columns`"
        )
    })
}
