//! Operators that must see a whole partition: window functions, and the aggregates that do not
//! merge. The touched partitions are computed again and compared with the stored result.

use anyhow::Result;
use lakefeed_lake::{Draft, IdSet, Replacement};

use super::fragment::{Feed, Fragment};
use super::node::{Node, Projector, Seek, Want};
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
        let mut replacement = Replacement::new(stored, &[]);
        let produce = |feed: Feed| {
            self.input.read_keys(tick, partitions, Want::After, &|rows, _| feed(&rows))
        };
        self.fragment.run(tick.session, produce, &mut |rows| {
            let rows = conform(table.schema(), &self.to_stored.apply(&rows)?)?;
            replacement.add(table, &rows)
        })?;
        replacement.finish(table);
        Ok(())
    }
}
