//! From a key's hash to row ids.

use anyhow::Result;
use arrow::array::AsArray;
use arrow::datatypes::UInt64Type;

use crate::ids::IdSet;
use crate::keys::hash_keys;
use crate::scratch::{Pairs, Scratch};
use crate::table::{ROW_ID, Table};

const MIN_SLOTS: usize = 256;
/// How many probes ahead a slot is fetched.
const PREFETCH_DISTANCE: usize = 16;
/// Dead entries are left alone while there are fewer than this.
const MIN_DEAD_ENTRIES: u64 = 1 << 16;

/// A link is zero for nothing, a row id, or with this bit a position in `nodes`.
const NODE: u64 = 1 << 63;
/// A link with no ids left, whose slot stays taken so that probes pass over it.
const DRAINED: u64 = u64::MAX;

/// A hash table whose slots list ids from newest to oldest.
pub(crate) struct HashIds {
    /// Hash and link.
    slots: Pairs,
    used_slots: usize,
    /// Row id and link.
    nodes: Pairs,
    used_nodes: usize,
}

impl HashIds {
    pub(crate) fn new(scratch: &Scratch) -> Result<Self> {
        let (slots, nodes) = (scratch.pairs(MIN_SLOTS)?, scratch.pairs(MIN_SLOTS)?);
        Ok(Self { slots, used_slots: 0, nodes, used_nodes: 0 })
    }

    /// Adds every row of the table.
    pub(crate) fn add_rows(&mut self, table: &Table, key: &[usize]) -> Result<()> {
        for batch in table.scan(&[key, &[ROW_ID]].concat()) {
            let batch = batch?;
            let (keys, ids) = batch.columns().split_at(key.len());
            let ids = ids[0].as_primitive::<UInt64Type>().values();
            self.insert(table.lake().scratch(), &hash_keys(keys, ids.len())?, ids)?;
        }
        Ok(())
    }

    fn insert(&mut self, scratch: &Scratch, hashes: &[u64], ids: &[u64]) -> Result<()> {
        self.reserve(scratch, hashes.len())?;
        for (row, (hash, id)) in hashes.iter().zip(ids).enumerate() {
            self.prefetch(hashes, row);
            let slot = self.slot_of(*hash);
            let link = match self.slots[slot][1] {
                0 => {
                    self.used_slots += 1;
                    *id
                }
                older => {
                    self.nodes[self.used_nodes] = [*id, older];
                    self.used_nodes += 1;
                    NODE | (self.used_nodes as u64 - 1)
                }
            };
            self.slots[slot] = [*hash, link];
        }
        Ok(())
    }

    fn reserve(&mut self, scratch: &Scratch, more: usize) -> Result<()> {
        if self.used_nodes + more > self.nodes.len() {
            let mut nodes = scratch.pairs((self.used_nodes + more).next_power_of_two())?;
            nodes[..self.used_nodes].copy_from_slice(&self.nodes[..self.used_nodes]);
            self.nodes = nodes;
        }
        let needed = (self.used_slots + more) * 3 / 2;
        if needed > self.slots.len() {
            let old =
                std::mem::replace(&mut self.slots, scratch.pairs(needed.next_power_of_two())?);
            for pair in old.iter().filter(|[_, link]| *link != 0) {
                let slot = self.slot_of(pair[0]);
                self.slots[slot] = *pair;
            }
        }
        Ok(())
    }

    /// By the high bits, so that growing walks both tables in order.
    #[inline]
    fn home(&self, hash: u64) -> usize {
        (hash >> (64 - self.slots.len().trailing_zeros())) as usize
    }

    /// The slot that has the hash, or the empty one where it belongs.
    #[inline]
    fn slot_of(&self, hash: u64) -> usize {
        let (slots, mut slot) = (&*self.slots, self.home(hash));
        while slots[slot][1] != 0 && slots[slot][0] != hash {
            slot = (slot + 1) & (slots.len() - 1);
        }
        slot
    }

    #[inline]
    pub(crate) fn prefetch(&self, hashes: &[u64], row: usize) {
        if let Some(hash) = hashes.get(row + PREFETCH_DISTANCE) {
            let _slot = std::ptr::from_ref(&self.slots[self.home(*hash)]);
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch has no effect that a program can see.
            unsafe {
                std::arch::x86_64::_mm_prefetch(_slot.cast(), std::arch::x86_64::_MM_HINT_T0);
            }
        }
    }

    /// A link's first id and the rest.
    #[inline]
    fn split(&self, link: u64) -> Option<[u64; 2]> {
        match link {
            0 | DRAINED => None,
            id if id & NODE == 0 => Some([id, DRAINED]),
            node => Some(self.nodes[(node & !NODE) as usize]),
        }
    }

    #[inline]
    fn chain(&self, link: u64) -> impl Iterator<Item = u64> + '_ {
        std::iter::successors(self.split(link), |[_, rest]| self.split(*rest)).map(|[id, _]| id)
    }

    #[inline]
    pub(crate) fn ids(&self, hash: u64) -> impl Iterator<Item = u64> + '_ {
        self.chain(self.slots[self.slot_of(hash)][1])
    }

    pub(crate) fn pop(&mut self, hash: u64) -> Option<u64> {
        let slot = self.slot_of(hash);
        let [id, rest] = self.split(self.slots[slot][1])?;
        self.slots[slot][1] = rest;
        Some(id)
    }

    fn retaining(&self, scratch: &Scratch, live: &IdSet) -> Result<Self> {
        let mut kept = Self::new(scratch)?;
        // Sized first: entries arrive in hash order, and would pile up in a smaller table.
        let slots = self.used_slots.min(live.len() as usize) * 3 / 2;
        kept.slots = scratch.pairs(slots.next_power_of_two().max(MIN_SLOTS))?;
        let (mut hashes, mut ids) = (Vec::new(), Vec::new());
        for slots in self.slots.chunks(4096) {
            for [hash, link] in slots {
                let start = ids.len();
                ids.extend(self.chain(*link).filter(|id| live.contains(*id)));
                ids[start..].reverse();
                hashes.resize(ids.len(), *hash);
            }
            kept.insert(scratch, &hashes, &ids)?;
            hashes.clear();
            ids.clear();
        }
        Ok(kept)
    }
}

/// An index that serves every version of a table. An id always means the same row, so the index
/// only has to hold the ids of the version that asks, which then ignores the others.
#[derive(Default)]
pub(crate) struct KeyIndex {
    entries: Option<HashIds>,
    covered: IdSet,
    /// The last version that asked, from which the next differs little.
    recent: IdSet,
}

impl KeyIndex {
    pub(crate) fn covering(&mut self, table: &Table, key: &[usize]) -> Result<&HashIds> {
        let scratch = table.lake().scratch();
        // Taken out, so that a failure leaves an empty index rather than a partial one.
        let Self { entries, mut covered, recent } = std::mem::take(self);
        let mut entries = entries.map_or_else(|| HashIds::new(scratch), Ok)?;
        let missing = table.live.minus(&recent).minus(&covered);
        if !missing.is_empty() {
            if covered.len() > 2 * table.rows() + MIN_DEAD_ENTRIES {
                entries = entries.retaining(scratch, &table.live)?;
                covered = covered.intersection(&table.live);
            }
            entries.add_rows(&table.only(&missing), key)?;
            covered = covered.union(&missing);
        }
        (self.covered, self.recent) = (covered, table.live.clone());
        Ok(self.entries.insert(entries))
    }
}
