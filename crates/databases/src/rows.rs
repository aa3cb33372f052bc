//! Builds a batch of one table's rows.

use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, BooleanBufferBuilder};
use arrow::buffer::BooleanBuffer;

use crate::column::ColumnBuilder;
use crate::table::Shape;

/// Give each column exactly one value, then end the row.
pub struct Rows {
    shape: Arc<Shape>,
    columns: Vec<ColumnBuilder>,
    count: usize,
    deleted: Vec<usize>,
    /// By column, the rows whose value was left out.
    unchanged: Vec<Vec<usize>>,
}

/// Finished rows, still under the database's names and types.
pub(crate) struct Batch {
    pub shape: Arc<Shape>,
    pub count: usize,
    pub columns: Vec<ArrayRef>,
    pub deleted: Option<BooleanBuffer>,
    pub unchanged: Vec<Option<BooleanBuffer>>,
    /// By column, how many values became NULL because the type cannot hold them.
    pub unfit: Vec<u64>,
}

impl Rows {
    pub fn new(shape: Arc<Shape>) -> Self {
        let columns = shape.columns.iter().map(|column| ColumnBuilder::new(&column.data_type));
        Self {
            columns: columns.collect(),
            count: 0,
            deleted: Vec::new(),
            unchanged: vec![Vec::new(); shape.columns.len()],
            shape,
        }
    }

    /// In the order of the shape's columns.
    #[inline]
    pub fn columns(&mut self) -> &mut [ColumnBuilder] {
        &mut self.columns
    }

    /// Stands for a value that the log left out because the update did not change it.
    pub fn unchanged(&mut self, column: usize) {
        self.columns[column].null();
        self.unchanged[column].push(self.count);
    }

    /// Ends a new row, or the new version of its key.
    #[inline]
    pub fn end_insert(&mut self) {
        self.count += 1;
    }

    /// Ends a row that removes its key, or in a table without a key one equal row.
    ///
    /// An update that changes the key, or of a table without one, is a delete and then an insert.
    #[inline]
    pub fn end_delete(&mut self) {
        self.deleted.push(self.count);
        self.count += 1;
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.columns.iter().map(ColumnBuilder::size_bytes).sum()
    }

    pub(crate) fn finish(&mut self) -> Result<Batch> {
        let count = std::mem::take(&mut self.count);
        let columns = self.columns.iter_mut().zip(&self.shape.columns).map(|(builder, column)| {
            builder.finish().with_context(|| format!("in column {}", column.name))
        });
        Ok(Batch {
            columns: columns.collect::<Result<_>>()?,
            shape: self.shape.clone(),
            count,
            deleted: take_mask(&mut self.deleted, count),
            unchanged: self.unchanged.iter_mut().map(|rows| take_mask(rows, count)).collect(),
            unfit: self.columns.iter_mut().map(ColumnBuilder::take_unfit).collect(),
        })
    }
}

fn take_mask(rows: &mut Vec<usize>, count: usize) -> Option<BooleanBuffer> {
    if rows.is_empty() {
        return None;
    }
    let mut mask = BooleanBufferBuilder::new(count);
    mask.append_n(count, false);
    for row in rows.drain(..) {
        mask.set_bit(row, true);
    }
    Some(mask.finish())
}

#[cfg(test)]
impl Rows {
    /// Unless the batch is refused, each column must have one value for each row.
    pub fn finish_checked(&mut self) -> Result<()> {
        let batch = self.finish()?;
        assert!(batch.columns.iter().all(|it| it.len() == batch.count), "a column is out of step");
        Ok(())
    }
}
