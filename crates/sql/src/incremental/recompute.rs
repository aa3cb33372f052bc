//! Operators that must see a whole partition: window functions, top-N and the aggregates that do
//! not merge. The touched partitions are computed again and compared with the stored result.

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use lakefeed_lake::{Draft, IdSet, Replacement, Table};
use parking_lot::Mutex;

use super::fragment::{Feed, Fragment};
use super::keys::{Groups, KeySet, NO_GROUP, mask, select};
use super::node::{Life, Node, Projector, Seek, Want, key_slices};
use super::size_bytes;
use super::source::Tick;
use super::store::find;
use crate::types::conform;

pub(super) struct Recompute {
    /// The fragment's input, then any partition keys that are computed from it.
    pub input: Node,
    pub input_keys: Vec<usize>,
    pub fragment: Fragment,
    /// From the fragment's result to the stored row, which also holds the partition keys.
    pub to_stored: Projector,
    pub stored_keys: Vec<usize>,
    /// The result is the best input rows, with their columns first. A new row then only has to
    /// compete with the stored ones, and a partition is read only when one of those leaves.
    pub keeps_best: bool,
}

impl Recompute {
    pub(super) fn refresh(&self, tick: &Tick, full: bool, table: &mut Draft) -> Result<()> {
        if full {
            let all = |feed: Feed| self.input.read(tick, None, Want::After, &|rows, _| feed(&rows));
            return self.replace(tick, table, IdSet::default(), all);
        }
        let partitions = match self.keeps_best {
            true => self.admit_changes(tick, table)?,
            false => self.input.changed_keys(tick, &self.input_keys)?,
        };
        for keys in partitions {
            let stored = find(table, &self.stored_keys, &keys)?;
            let seek = Seek { columns: self.input_keys.clone(), keys };
            self.replace(tick, table, stored, |feed| {
                self.input.read_keys(tick, &seek, Want::After, &|rows, _| feed(&rows))
            })?;
        }
        Ok(())
    }

    /// Puts the result for the rows that `produce` feeds in the place of `stored`.
    fn replace(
        &self,
        tick: &Tick,
        table: &mut Draft,
        stored: IdSet,
        produce: impl FnOnce(Feed) -> Result<()> + Send,
    ) -> Result<()> {
        let mut replacement = Replacement::new(stored, &[]);
        self.fragment.run(tick.session, produce, &mut |rows| {
            let rows = conform(table.schema(), &self.to_stored.apply(&rows)?)?;
            replacement.add(table, &rows)
        })?;
        replacement.finish(table);
        Ok(())
    }

    /// Lets the added rows compete, and returns the partitions that lost a stored row.
    fn admit_changes(&self, tick: &Tick, table: &mut Draft) -> Result<Vec<Vec<ArrayRef>>> {
        let before = table.table().clone();
        let weakened = Mutex::new(KeySet::new(self.input.schema.project(&self.input_keys)?)?);
        let admitting = Mutex::new((Vec::new(), 0, table));
        self.input.changes(tick, &|rows, life| {
            if life == Life::REMOVED {
                let lost = self.stored_among(&before, &rows)?;
                if lost.num_rows() > 0 {
                    let keys = select(lost.columns(), &self.input_keys);
                    weakened.lock().insert(&keys, lost.num_rows())?;
                }
                return Ok(());
            }
            let (candidates, bytes, table) = &mut *admitting.lock();
            *bytes += size_bytes(&rows);
            candidates.push(rows);
            if *bytes > tick.session.buffer_bytes() {
                *bytes = 0;
                self.admit(tick, table, &std::mem::take(candidates))?;
            }
            Ok(())
        })?;
        let (candidates, _, table) = admitting.into_inner();
        self.admit(tick, table, &candidates)?;
        key_slices(weakened.into_inner())
    }

    fn rivals(&self, table: &Table, rows: &RecordBatch) -> Result<IdSet> {
        let keys =
            Groups::new(select(rows.columns(), &self.input_keys), rows.num_rows())?.keys()?;
        find(table, &self.stored_keys, &keys)
    }

    fn input_columns(&self) -> Vec<usize> {
        (0..self.fragment.input().fields().len()).collect()
    }

    fn admit(&self, tick: &Tick, table: &mut Draft, candidates: &[RecordBatch]) -> Result<()> {
        if candidates.is_empty() {
            return Ok(());
        }
        let candidates = concat_batches(&self.input.schema, candidates)?;
        let rivals = self.rivals(table, &candidates)?;
        let mut stored = table.read(&rivals, &self.input_columns());
        self.replace(tick, table, rivals, move |feed| {
            stored.try_for_each(|rows| feed(&rows?))?;
            feed(&candidates)
        })
    }

    /// Those of these input rows that equal a stored row.
    fn stored_among(&self, table: &Table, rows: &RecordBatch) -> Result<RecordBatch> {
        let columns = self.input_columns();
        let ids: Vec<_> = self.rivals(table, rows)?.iter().collect();
        let stored = conform(self.fragment.input(), &table.take(&ids, &columns)?)?;
        let stored = Groups::new(stored.columns().to_vec(), ids.len())?;
        let found = stored.find(&rows.columns()[..columns.len()], rows.num_rows())?;
        Ok(filter_record_batch(rows, &mask(found.len(), |row| found[row] != NO_GROUP))?)
    }
}
