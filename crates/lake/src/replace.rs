//! Replacing rows by value, so that those which come again keep their ids.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;

use crate::conform::conform_batch;
use crate::draft::Draft;
use crate::ids::IdSet;
use crate::index::Pool;
use crate::keys::keys_comparator;
use crate::shape::Shape;
use crate::table::Table;

/// Pairs incoming rows with equal stored ones, each at most once, in bounded memory.
pub struct Replacement {
    unmatched: IdSet,
    ignored_columns: Vec<String>,
    /// Holds for the shape that it was built under.
    index: Option<(Arc<Shape>, Pool)>,
}

impl Replacement {
    /// `scope` is the rows being replaced. Rows may differ in the ignored columns.
    pub fn new(scope: IdSet, ignored_columns: &[&str]) -> Self {
        let ignored_columns = ignored_columns.iter().map(|name| (*name).into()).collect();
        Self { unmatched: scope, ignored_columns, index: None }
    }

    /// The rows of the scope that have not come again so far.
    pub fn unmatched(&self) -> &IdSet {
        &self.unmatched
    }

    /// The rows of the batch that no stored row stands for, in the table's schema.
    pub fn new_rows(&mut self, table: &Table, batch: &RecordBatch) -> Result<RecordBatch> {
        let batch = conform_batch(batch, table.schema())?;
        if self.unmatched.is_empty() {
            return Ok(batch);
        }
        let is_new = BooleanArray::from_iter(self.pair(table, &batch)?.iter().map(Option::is_none));
        Ok(filter_record_batch(&batch, &is_new)?)
    }

    /// For each row of a batch in the table's schema, the stored row that stands for it.
    pub fn pair(&mut self, table: &Table, batch: &RecordBatch) -> Result<Vec<Option<u64>>> {
        let mut columns = table.all_columns();
        columns
            .retain(|column| !self.ignored_columns.contains(table.schema().field(*column).name()));
        let index = match &mut self.index {
            Some((shape, index)) if Arc::ptr_eq(shape, &table.shape) => index,
            stale => {
                let index = Pool::new(&table.only(&self.unmatched), &columns)?;
                &mut stale.insert((table.shape.clone(), index)).1
            }
        };

        let values: Vec<_> = columns.iter().map(|column| batch.column(*column).clone()).collect();
        let drawn = index.draw(&table.hash_keys(&values, batch.num_rows())?, &table.live);
        let (rows, ids): (Vec<usize>, Vec<u64>) =
            drawn.iter().enumerate().filter_map(|(row, id)| Some((row, (*id)?))).unzip();
        // After a collision of hashes the row is merely stored anew.
        let equal = keys_comparator(&values, table.take(&ids, &columns)?.columns())?;
        let mut pairs = vec![None; batch.num_rows()];
        let matched = (0..ids.len()).filter(|pair| equal(rows[*pair], *pair)).map(|pair| {
            pairs[rows[pair]] = Some(ids[pair]);
            ids[pair]
        });
        self.unmatched = self.unmatched.minus(&matched.collect());
        Ok(pairs)
    }

    /// Appends the batch's new rows.
    pub fn add(&mut self, draft: &mut Draft, batch: &RecordBatch) -> Result<()> {
        let rows = self.new_rows(draft, batch)?;
        draft.append(&rows).map(drop)
    }

    /// Removes the rows of the scope that did not come again, and gives their ids.
    pub fn finish(self, draft: &mut Draft) -> IdSet {
        draft.remove(&self.unmatched);
        self.unmatched
    }
}
