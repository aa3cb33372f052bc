//! From a batch of changes in log order to one final change for each key.

use anyhow::Result;
use arrow::array::{Array, ArrayRef, BooleanBufferBuilder, DynComparator, make_comparator};
use arrow::buffer::BooleanBuffer;
use arrow::compute::SortOptions;
use lakefeed_lake::{hash_keys, keys_comparator};

const NONE: u32 = u32::MAX;

/// For each row, the first row with an equal key.
pub(crate) fn first_rows(keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
    let hashes = hash_keys(keys, rows)?;
    let equal = keys_comparator(keys, keys)?;
    let mask = (rows * 4).next_power_of_two() - 1;
    let mut slots = vec![NONE; mask + 1];
    let first = |(row, hash): (usize, &u64)| {
        let mut slot = *hash as usize & mask;
        loop {
            match slots[slot] {
                NONE => {
                    slots[slot] = row as u32;
                    return row as u32;
                }
                other if hashes[other as usize] == *hash && equal(other as usize, row) => {
                    return other;
                }
                _ => slot = (slot + 1) & mask,
            }
        }
    };
    Ok(hashes.iter().enumerate().map(first).collect())
}

/// What stands for a key at some point of the log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Holder {
    Nobody,
    Stored,
    Row(u32),
}

pub(crate) enum Rule {
    Last,
    First,
    Latest(Versions),
}

/// The versions of the batch's rows, followed by those that the table knows of its keys.
pub(crate) struct Versions {
    pub values: ArrayRef,
    /// By the key's first row, the position of the version that a change must reach.
    pub bars: Vec<Option<u32>>,
    compare: DynComparator,
}

impl Versions {
    pub fn new(values: ArrayRef, bars: Vec<Option<u32>>) -> Result<Self> {
        let compare = make_comparator(&values, &values, SortOptions::default())?;
        Ok(Self { values, bars, compare })
    }

    /// NULL is the oldest version, and a tie goes to the later change. A delete without a version,
    /// such as a tombstone, removes whatever is there.
    fn admits(&self, row: usize, first: usize, deletes: bool) -> bool {
        self.bars[first].is_none_or(|bar| (self.compare)(row, bar as usize).is_ge())
            || deletes && self.values.is_null(row)
    }

    fn raise(&mut self, row: usize, first: usize) {
        if self.values.is_valid(row) {
            self.bars[first] = Some(row as u32);
        }
    }
}

pub(crate) struct Changes<'a> {
    pub first_rows: &'a [u32],
    /// By row, the stored row with its key.
    pub stored: &'a [Option<u64>],
    /// The rows that take no part.
    pub skipped: Option<&'a BooleanBuffer>,
    pub deleted: Option<&'a BooleanBuffer>,
    /// The rows with a value that must come from the version before.
    pub partial: Option<&'a BooleanBuffer>,
}

/// A version of a key: in the table, or in the batch.
#[derive(Clone, Copy)]
pub(crate) enum Version {
    Stored(u64),
    Row(u32),
}

pub(crate) struct Outcome {
    /// The rows to add.
    pub kept: BooleanBuffer,
    pub removed: Vec<u64>,
    /// The first row of each key that a delete has left without a row.
    pub deleted_keys: Vec<u32>,
    /// Changes that lost to what was there.
    pub repeats: u64,
    /// Each partial row with the version before it, in order.
    pub previous: Vec<(u32, Version)>,
    /// Partial rows that have no version before them.
    pub orphans: Vec<usize>,
}

pub(crate) fn reduce(changes: &Changes, rule: &mut Rule) -> Outcome {
    let rows = changes.stored.len();
    let is_set = |mask: Option<&BooleanBuffer>, row| mask.is_some_and(|mask| mask.value(row));
    let initial = |id: &Option<u64>| if id.is_some() { Holder::Stored } else { Holder::Nobody };
    let mut holders: Vec<Holder> = changes.stored.iter().map(initial).collect();
    let (mut previous, mut orphans, mut deleted_keys) = (Vec::new(), Vec::new(), Vec::new());
    let mut repeats = 0;
    // The row after the latest delete, and what that delete removed.
    let mut moved = (0, None);

    for (row, first) in changes.first_rows.iter().map(|first| *first as usize).enumerate() {
        if is_set(changes.skipped, row) {
            continue;
        }
        let deletes = is_set(changes.deleted, row);
        let wins = match rule {
            Rule::Last => true,
            Rule::First => deletes || holders[first] == Holder::Nobody,
            Rule::Latest(versions) => versions.admits(row, first, deletes),
        };
        if !wins {
            repeats += 1;
            continue;
        }
        let current = || match holders[first] {
            Holder::Nobody => None,
            Holder::Stored => changes.stored[first].map(Version::Stored),
            Holder::Row(row) => Some(Version::Row(row)),
        };
        if deletes {
            moved = (row + 1, current());
            deleted_keys.push(first as u32);
        } else if is_set(changes.partial, row) {
            let Some(version) = current().or(moved.1.filter(|_| moved.0 == row)) else {
                orphans.push(row);
                continue;
            };
            previous.push((row as u32, version));
        }
        holders[first] = if deletes { Holder::Nobody } else { Holder::Row(row as u32) };
        if let Rule::Latest(versions) = rule {
            versions.raise(row, first);
        }
    }

    let mut kept = BooleanBufferBuilder::new(rows);
    kept.append_n(rows, false);
    let mut removed = Vec::new();
    for (row, holder) in holders.iter().enumerate() {
        if let Holder::Row(winner) = holder {
            kept.set_bit(*winner as usize, true);
        }
        removed.extend(changes.stored[row].filter(|_| *holder != Holder::Stored));
    }
    deleted_keys.retain(|first| holders[*first as usize] == Holder::Nobody);
    deleted_keys.sort_unstable();
    deleted_keys.dedup();
    Outcome { kept: kept.finish(), removed, deleted_keys, repeats, previous, orphans }
}
