//! Sets of row ids.

mod chunk;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::ToByteSlice;
use bytes::{Buf, BufMut};
use itertools::{EitherOrBoth, Itertools};

use self::chunk::{CHUNK_IDS, Chunk};

/// How many ids are sorted at once while a set is collected.
const SORTED_IDS: usize = 1 << 20;

/// A bitmap whose versions share the chunks that they have in common, so that a copy is cheap and
/// the difference of two versions costs only what changed.
#[derive(Clone, Default)]
pub struct IdSet {
    /// Ordered by key, and never empty.
    chunks: Arc<Vec<(u64, Chunk)>>,
}

impl IdSet {
    pub fn len(&self) -> u64 {
        self.chunks.iter().map(|(_, chunk)| u64::from(chunk.count())).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub(crate) fn is_same_version(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.chunks, &other.chunks)
    }

    #[inline]
    pub fn contains(&self, id: u64) -> bool {
        self.chunk(id / CHUNK_IDS).is_some_and(|chunk| chunk.contains(id as u16))
    }

    /// The ids in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u64> + '_ {
        self.chunks.iter().flat_map(|(key, chunk)| {
            chunk.offsets().map(move |offset| key * CHUNK_IDS + u64::from(offset))
        })
    }

    pub fn insert_range(&mut self, ids: Range<u64>) {
        for (key, bits) in split(ids) {
            let found = self.search(key);
            let chunks = Arc::make_mut(&mut self.chunks);
            let index = found.unwrap_or_else(|index| {
                chunks.insert(index, (key, Chunk::of(&[])));
                index
            });
            chunks[index].1.insert_range(bits);
        }
    }

    /// The ids of `self` that `other` lacks.
    pub fn minus(&self, other: &Self) -> Self {
        if self.is_same_version(other) {
            return Self::default();
        }
        self.map_chunks(|key, ours| {
            Some(other.chunk(key).map_or_else(|| ours.clone(), |theirs| ours.minus(theirs)))
        })
    }

    /// The ids that only `self` has, and those that only `other` has. Quickest if the second are few.
    pub(crate) fn differences(&self, other: &Self) -> (Self, Self) {
        let only_ours = self.minus(other);
        let only_theirs = other.map_chunks(|key, theirs| {
            let Some(ours) = self.chunk(key) else { return Some(theirs.clone()) };
            let shared = ours.count() - only_ours.chunk(key).map_or(0, Chunk::count);
            (shared < theirs.count()).then(|| theirs.minus(ours))
        });
        (only_ours, only_theirs)
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.map_chunks(|key, ours| Some(ours.intersection(other.chunk(key)?)))
    }

    pub fn union(&self, other: &Self) -> Self {
        let pairs = self.chunks.iter().merge_join_by(other.chunks.iter(), |a, b| a.0.cmp(&b.0));
        let chunks = pairs.map(|pair| match pair {
            EitherOrBoth::Both((key, ours), (_, theirs)) => (*key, ours.union(theirs)),
            EitherOrBoth::Left(alone) | EitherOrBoth::Right(alone) => alone.clone(),
        });
        Self { chunks: Arc::new(chunks.collect()) }
    }

    /// The ids in those stretches of the set that `is_wanted` picks. It chooses their bounds.
    pub(crate) fn near(&self, is_wanted: impl Fn(Range<u64>) -> bool) -> Self {
        let ids_of = |key| key * CHUNK_IDS..(key + 1) * CHUNK_IDS;
        self.map_chunks(|key, chunk| is_wanted(ids_of(key)).then(|| chunk.clone()))
    }

    /// How many ids of the range are in the set.
    pub fn count_in(&self, ids: Range<u64>) -> u64 {
        let first = self.chunks.partition_point(|(key, _)| (key + 1) * CHUNK_IDS <= ids.start);
        self.chunks[first..]
            .iter()
            .take_while(|(key, _)| key * CHUNK_IDS < ids.end)
            .map(|(key, chunk)| u64::from(chunk.count_in(bits_of(*key, &ids))))
            .sum()
    }

    /// One bit for each id of the range.
    pub fn mask(&self, ids: Range<u64>) -> BooleanBuffer {
        let mut mask = BooleanBufferBuilder::new((ids.end - ids.start) as usize);
        for (key, bits) in split(ids) {
            match self.chunk(key) {
                Some(chunk) => mask.append_packed_range(bits, chunk.words().to_byte_slice()),
                None => mask.append_n(bits.len(), false),
            }
        }
        mask.finish()
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        for (key, chunk) in self.chunks.iter() {
            out.put_u64_le(*key);
            chunk.encode(out);
        }
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let mut chunks: Vec<(u64, Chunk)> = Vec::new();
        while bytes.has_remaining() {
            let key = bytes.try_get_u64_le()?;
            let ordered = chunks.last().is_none_or(|(previous, _)| *previous < key);
            ensure!(ordered && key < u64::MAX / CHUNK_IDS, "malformed set of row ids");
            chunks.push((key, Chunk::decode(&mut bytes)?));
        }
        Ok(Self { chunks: Arc::new(chunks) })
    }

    #[inline]
    fn search(&self, key: u64) -> Result<usize, usize> {
        // The newest chunks seldom have gaps between them.
        if let Some((last, _)) = self.chunks.last() {
            let guess = (self.chunks.len() as u64 - 1).wrapping_add(key).wrapping_sub(*last);
            if self.chunks.get(guess as usize).is_some_and(|(found, _)| *found == key) {
                return Ok(guess as usize);
            }
        }
        self.chunks.binary_search_by_key(&key, |(key, _)| *key)
    }

    #[inline]
    fn chunk(&self, key: u64) -> Option<&Chunk> {
        self.search(key).ok().map(|index| &self.chunks[index].1)
    }

    fn map_chunks(&self, map: impl Fn(u64, &Chunk) -> Option<Chunk>) -> Self {
        let mapped = self.chunks.iter().filter_map(|(key, chunk)| Some((*key, map(*key, chunk)?)));
        Self { chunks: Arc::new(mapped.filter(|(_, chunk)| chunk.count() > 0).collect()) }
    }
}

impl PartialEq for IdSet {
    fn eq(&self, other: &Self) -> bool {
        let outline = |(key, chunk): &(u64, Chunk)| (*key, chunk.count());
        self.is_same_version(other)
            || self.chunks.iter().map(outline).eq(other.chunks.iter().map(outline))
                && self.minus(other).is_empty()
    }
}

impl FromIterator<u64> for IdSet {
    fn from_iter<I: IntoIterator<Item = u64>>(ids: I) -> Self {
        let (mut ids, mut set) = (ids.into_iter(), Self::default());
        let (mut block, mut offsets) = (Vec::new(), Vec::new());
        loop {
            block.clear();
            block.extend(ids.by_ref().take(SORTED_IDS));
            let is_last = block.len() < SORTED_IDS;
            block.sort_unstable();
            block.dedup();
            let chunks = block.chunk_by(|a, b| a / CHUNK_IDS == b / CHUNK_IDS).map(|ids| {
                offsets.clear();
                offsets.extend(ids.iter().map(|id| *id as u16));
                (ids[0] / CHUNK_IDS, Chunk::of(&offsets))
            });
            set = set.union(&Self { chunks: Arc::new(chunks.collect()) });
            if is_last {
                return set;
            }
        }
    }
}

impl From<Range<u64>> for IdSet {
    fn from(ids: Range<u64>) -> Self {
        let mut set = Self::default();
        set.insert_range(ids);
        set
    }
}

impl std::fmt::Debug for IdSet {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} row ids", self.len())
    }
}

fn bits_of(key: u64, ids: &Range<u64>) -> Range<usize> {
    let base = key * CHUNK_IDS;
    ids.start.saturating_sub(base) as usize..(ids.end - base).min(CHUNK_IDS) as usize
}

/// The chunks that a range touches, each with its share of bits.
fn split(ids: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>)> {
    (ids.start / CHUNK_IDS..ids.end.div_ceil(CHUNK_IDS))
        .map(move |key| (key, bits_of(key, &ids)))
        .filter(|(_, bits)| !bits.is_empty())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn random(rng: &mut fastrand::Rng) -> (IdSet, BTreeSet<u64>) {
        let count = [0, 2500, 4000, 60_000][rng.usize(..4)];
        let mut plain: BTreeSet<u64> = (0..count).map(|_| rng.u64(..400_000)).collect();
        let mut set: IdSet = plain.iter().copied().collect();
        let start = rng.u64(..200_000);
        let range = start..start + [0, 1, 70, 140_000][rng.usize(..4)];
        set.insert_range(range.clone());
        plain.extend(range);
        (set, plain)
    }

    #[test]
    fn behaves_like_a_plain_set() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..24 {
            let ((a, plain_a), (b, plain_b)) = (random(&mut rng), random(&mut rng));
            assert!(a.minus(&b).iter().eq(plain_a.difference(&plain_b).copied()));
            assert!(a.union(&b).iter().eq(plain_a.union(&plain_b).copied()));
            assert!(a.intersection(&b).iter().eq(plain_a.intersection(&plain_b).copied()));
            let thinned = a.minus(&b);
            assert!(a.differences(&thinned) == (a.intersection(&b), IdSet::default()));
            assert!(a.differences(&b) == (thinned.clone(), b.minus(&a)));
            assert_eq!(a == thinned, plain_a.is_disjoint(&plain_b));
            assert_eq!(a.len(), plain_a.len() as u64);

            let start = rng.u64(..300_000);
            let range = start..start + rng.u64(..140_000);
            assert_eq!(a.count_in(range.clone()), plain_a.range(range.clone()).count() as u64);
            assert!(a.mask(range.clone()).iter().eq(range.clone().map(|id| plain_a.contains(&id))));
            assert!(range.into_iter().all(|id| a.contains(id) == plain_a.contains(&id)));

            for set in [a, thinned] {
                let mut bytes = Vec::new();
                set.encode(&mut bytes);
                assert!(IdSet::decode(&bytes).unwrap().iter().eq(set.iter()));
            }
        }
    }
}
