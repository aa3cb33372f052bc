//! Keeps one side of a join as a hash table while its tables do not change.
//!
//! The table is built once the rows that look into that side have cost about as much as reading
//! all of it, so a small dimension is hashed at once and a large fact table never.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;

use super::held::Held;
use super::join::{Pass, Side};
use super::keys::{Groups, Members, select};
use super::node::{Sink, Want};
use super::source::{Tick, Version};

/// One seek through an index costs about as much as scanning and hashing this many rows.
const ROWS_PER_SEEK: u64 = 4;

pub(super) struct Hashed {
    pub rows: RecordBatch,
    pub groups: Groups,
    pub members: Members,
    memory: MemoryReservation,
}

#[derive(Default)]
struct Entry {
    /// The versions of the side's tables that the other fields are about.
    versions: Vec<Version>,
    seeks: u64,
    too_large: bool,
    hashed: Option<Arc<Hashed>>,
}

#[derive(Default)]
pub(super) struct SideCache(Mutex<Entry>);

fn versions(side: &Side, tick: &Tick) -> Vec<Version> {
    side.node.sources().iter().map(|source| source.version(tick)).collect()
}

impl SideCache {
    /// The wanted rows of a side as a hash table, if that beats `seeks` more seeks.
    pub(super) fn get(
        &self,
        side: &Side,
        pass: Pass,
        want: Want,
        seeks: usize,
    ) -> Result<Option<Arc<Hashed>>> {
        let tick = pass.tick;
        if want != Want::After && side.node.changed_rows(tick) > 0 {
            return Ok(None);
        }
        let versions = versions(side, tick);
        let mut entry = self.0.lock();
        if entry.versions != versions {
            *entry = Entry { versions, ..Entry::default() };
        }
        entry.seeks += seeks as u64;
        let pays = side.keys.is_empty()
            || entry.seeks.max(pass.expected_rows) * ROWS_PER_SEEK >= side.node.stored_rows(tick);
        if entry.hashed.is_none() && pays && !entry.too_large {
            entry.hashed = build(side, tick)?.map(Arc::new);
            entry.too_large = entry.hashed.is_none();
        }
        Ok(entry.hashed.clone())
    }

    /// Between ticks only small tables that are still current are worth their memory.
    pub(super) fn trim(&self, side: &Side, tick: &Tick) {
        let mut entry = self.0.lock();
        let Some(hashed) = &entry.hashed else { return };
        let large = hashed.memory.size() > tick.session.memory_bytes() / 64;
        if large || entry.versions != versions(side, tick) {
            (entry.hashed, entry.seeks) = (None, 0);
        }
    }
}

/// `None` if it does not fit in memory.
fn build(side: &Side, tick: &Tick) -> Result<Option<Hashed>> {
    let read = |sink: Sink| side.node.read(tick, None, Want::After, sink);
    let Some(Held { rows, memory }) = Held::read(tick, &side.node.schema, read)? else {
        return Ok(None);
    };
    let groups = Groups::new(select(rows.columns(), &side.keys), rows.num_rows())?;
    Ok(Some(Hashed { members: groups.members(), groups, rows, memory }))
}
