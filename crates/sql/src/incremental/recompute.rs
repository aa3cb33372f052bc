//! Operators that must see a whole partition: window functions, and the aggregates that do not
//! merge. The touched partitions are computed again and compared with the stored result.

use anyhow::Result;
use arrow::array::RecordBatch;
use lakefeed_lake::{Draft, IdSet, Replacement};
use parking_lot::Mutex;

use super::fragment::{Feed, Fragment};
use super::held::Held;
use super::keys::{pick, shards};
use super::node::{Node, Projector, Seek, Sink, Want};
use super::source::Tick;
use super::store::find;
use super::window::{self, Stage};
use super::{CHUNK_ROWS, parallel};
use crate::types::{assemble, conform};

pub(super) struct Recompute {
    /// The fragment's input, then any partition keys that are computed from it.
    pub input: Node,
    pub input_keys: Vec<usize>,
    pub fragment: Fragment,
    /// Do what the fragment does, several times faster, to partitions that fit in memory.
    pub stages: Option<Vec<Stage>>,
    /// From the fragment's result to the stored row, which also holds the partition keys.
    pub to_stored: Projector,
    pub stored_keys: Vec<usize>,
}

impl Recompute {
    pub(super) fn refresh(&self, tick: &Tick, full: bool, table: &mut Draft) -> Result<()> {
        if full {
            let all = Seek { columns: Vec::new(), keys: Vec::new() };
            return self.replace(tick, table, IdSet::default(), &all);
        }
        for keys in self.input.changed_keys(tick, &self.input_keys)? {
            let stored = find(table, &self.stored_keys, &keys)?;
            self.replace(tick, table, stored, &Seek { columns: self.input_keys.clone(), keys })?;
        }
        Ok(())
    }

    /// Puts the result for some partitions in the place of their stored rows.
    fn replace(
        &self,
        tick: &Tick,
        table: &mut Draft,
        stored: IdSet,
        partitions: &Seek,
    ) -> Result<()> {
        let schema = table.schema().clone();
        let writing = Mutex::new((Replacement::new(stored, &[]), table));
        let mut write = |rows: RecordBatch| {
            let rows = conform(&schema, &self.to_stored.apply(&rows)?)?;
            let (replacement, table) = &mut *writing.lock();
            replacement.add(table, &rows)
        };
        let read = |sink: Sink| self.input.read_keys(tick, partitions, Want::After, sink);
        if let Some(stages) = &self.stages
            && let Some(held) = Held::read(tick, &self.input.schema, read)?
        {
            let (columns, count) = (held.rows.columns(), held.rows.num_rows());
            let threads = parallel::threads_for(tick.session, count);
            let pieces = shards(&held.rows, &self.input_keys, threads.max(count / CHUNK_ROWS))?;
            parallel::map(threads, pieces, |piece| {
                let rows = assemble(&self.fragment.input, &pick(columns, &piece)?, piece.len())?;
                write(window::run(stages, rows)?)
            })?;
        } else {
            let produce = |feed: Feed| read(&|rows, _| feed(&rows));
            self.fragment.run(tick.session, produce, &mut write)?;
        }
        let (replacement, table) = writing.into_inner();
        replacement.finish(table);
        Ok(())
    }
}
