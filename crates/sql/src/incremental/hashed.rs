//! Keeps one side of a join as a hash table while its tables do not change.
//!
//! The table is built once the rows that look into that side have cost about as much as reading
//! all of it, so a small dimension is hashed at once and a large fact table never.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;

use super::join::{Pass, Side};
use super::keys::{Groups, Members, select};
use super::node::Want;
use super::size_bytes;
use super::source::{Tick, Version};

/// One seek through an index costs about as much as scanning and hashing this many rows.
const ROWS_PER_SEEK: u64 = 4;
/// What `Groups` and `Members` add to each row.
const HASH_BYTES_PER_ROW: usize = 32;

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

#[derive(Debug, thiserror::Error)]
#[error("a join's side does not fit in memory")]
struct TooLarge;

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
            match build(side, tick) {
                Ok(hashed) => entry.hashed = Some(Arc::new(hashed)),
                Err(error) if error.is::<TooLarge>() => entry.too_large = true,
                Err(error) => return Err(error),
            }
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

fn build(side: &Side, tick: &Tick) -> Result<Hashed> {
    let memory = tick.session.reserve_for_hashing();
    let batches = Mutex::new(Vec::new());
    side.node.read(tick, None, Want::After, &|rows, _| {
        let bytes = size_bytes(&rows) + rows.num_rows() * HASH_BYTES_PER_ROW;
        memory.try_grow(bytes).map_err(|_| TooLarge)?;
        batches.lock().push(rows);
        Ok(())
    })?;
    let rows = concat_batches(&side.node.schema, &batches.into_inner()).map_err(|_| TooLarge)?;
    let groups = Groups::new(select(rows.columns(), &side.keys), rows.num_rows())?;
    Ok(Hashed { members: groups.members(), groups, rows, memory })
}
