//! Which rows came from which file.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use lakefeed_lake::{IdSet, Snapshot, StateChange};

use crate::memo::{load, store};

/// Ids never come back to life, so a range may span dead ones.
type Ranges = Vec<(u64, u64)>;

/// The stored origins of a table, with the changes to them that are not yet committed.
pub(crate) struct Origins {
    namespace: String,
    changed: BTreeMap<String, Ranges>,
}

impl Origins {
    pub fn new(table: &str) -> Self {
        Self { namespace: format!("ingest.origins.{table}"), changed: BTreeMap::new() }
    }

    fn ranges(&mut self, head: &Snapshot, origin: &str) -> Result<&mut Ranges> {
        let ranges = match self.changed.remove(origin) {
            Some(ranges) => ranges,
            None => load(head, &self.namespace, origin)?,
        };
        Ok(self.changed.entry(origin.into()).or_insert(ranges))
    }

    pub fn add(
        &mut self,
        head: &Snapshot,
        origin: &str,
        ids: impl IntoIterator<Item = Range<u64>>,
    ) -> Result<()> {
        let ranges = self.ranges(head, origin)?;
        for ids in ids.into_iter().filter(|ids| !ids.is_empty()) {
            match ranges.last_mut() {
                Some((_, end)) if *end == ids.start => *end = ids.end,
                _ => ranges.push((ids.start, ids.end)),
            }
        }
        Ok(())
    }

    /// Forgets an origin, and gives the ids that it had.
    pub fn take(&mut self, head: &Snapshot, origin: &str) -> Result<IdSet> {
        let mut ids = IdSet::default();
        self.ranges(head, origin)?.drain(..).for_each(|(start, end)| ids.insert_range(start..end));
        Ok(ids)
    }

    /// Forgets every origin, and gives their ranges in order.
    pub fn take_all(&mut self, head: &Snapshot) -> Result<Vec<(Range<u64>, String)>> {
        for origin in head.state(&self.namespace).keys() {
            self.ranges(head, origin)?;
        }
        let mut all = Vec::new();
        for (origin, ranges) in &mut self.changed {
            all.extend(ranges.drain(..).map(|(start, end)| (start..end, origin.clone())));
        }
        all.sort_by_key(|(ids, _)| ids.start);
        Ok(all)
    }

    pub fn finish(self, head: &Snapshot, live: &IdSet) -> Result<Vec<StateChange>> {
        let mut changes = Vec::new();
        for (origin, mut ranges) in self.changed {
            ranges.retain(|(start, end)| live.count_in(*start..*end) > 0);
            ranges.sort_unstable();
            ranges.dedup_by(|next, last| {
                let joins = next.0 <= last.1 || live.count_in(last.1..next.0) == 0;
                if joins {
                    last.1 = last.1.max(next.1);
                }
                joins
            });
            let ranges = Some(ranges).filter(|ranges| !ranges.is_empty());
            changes.extend(store(head, &self.namespace, &origin, ranges)?);
        }
        Ok(changes)
    }
}
