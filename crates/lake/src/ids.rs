//! Sets of row ids.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use arrow::array::BooleanBufferBuilder;
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::ToByteSlice;
use bytes::{Buf, BufMut};

const CHUNK_IDS: u64 = 1 << 16;
const CHUNK_WORDS: usize = CHUNK_IDS as usize / 64;
/// Below this many ids a list of them is shorter than the chunk's bits.
const LIST_LIMIT: u32 = CHUNK_IDS as u32 / 16;

static FULL: LazyLock<Arc<Chunk>> =
    LazyLock::new(|| Arc::new(Chunk { count: CHUNK_IDS as u32, words: [u64::MAX; CHUNK_WORDS] }));

#[derive(Clone, PartialEq)]
struct Chunk {
    count: u32,
    words: [u64; CHUNK_WORDS],
}

impl Chunk {
    const EMPTY: Self = Self { count: 0, words: [0; CHUNK_WORDS] };

    fn from_words(word: impl FnMut(usize) -> u64) -> Arc<Self> {
        let words: [u64; CHUNK_WORDS] = std::array::from_fn(word);
        match words.iter().map(|word| word.count_ones()).sum() {
            count if u64::from(count) == CHUNK_IDS => FULL.clone(),
            count => Arc::new(Self { count, words }),
        }
    }

    fn is_within(&self, other: &Self) -> bool {
        let beyond = self.words.iter().zip(&other.words).map(|(ours, theirs)| ours & !theirs);
        self.count <= other.count && beyond.fold(0, |all, word| all | word) == 0
    }

    fn offsets(&self) -> impl Iterator<Item = u64> + '_ {
        arrow::util::bit_iterator::BitIndexIterator::new(self.bytes(), 0, CHUNK_IDS as usize)
            .map(|offset| offset as u64)
    }

    fn bytes(&self) -> &[u8] {
        self.words.to_byte_slice()
    }
}

/// A bitmap whose versions share the chunks that they have in common, so that a copy is cheap and
/// the difference of two versions costs only what changed.
#[derive(Clone, Default, PartialEq)]
pub struct IdSet {
    /// Ordered by key, and never empty.
    chunks: Arc<Vec<(u64, Arc<Chunk>)>>,
}

impl IdSet {
    pub fn len(&self) -> u64 {
        self.chunks.iter().map(|(_, chunk)| u64::from(chunk.count)).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub(crate) fn is_same_version(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.chunks, &other.chunks)
    }

    #[inline]
    pub fn contains(&self, id: u64) -> bool {
        self.chunk(id / CHUNK_IDS)
            .is_some_and(|chunk| chunk.words[(id % CHUNK_IDS / 64) as usize] >> (id % 64) & 1 == 1)
    }

    /// The ids in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u64> + '_ {
        self.chunks
            .iter()
            .flat_map(|(key, chunk)| chunk.offsets().map(move |offset| key * CHUNK_IDS + offset))
    }

    pub fn insert_range(&mut self, ids: Range<u64>) {
        for (key, bits) in split(ids) {
            let chunk = self.chunk_mut(key);
            if bits.len() as u64 == CHUNK_IDS {
                *chunk = FULL.clone();
                continue;
            }
            let chunk = Arc::make_mut(chunk);
            for (index, mask) in word_masks(bits) {
                chunk.count += (mask & !chunk.words[index]).count_ones();
                chunk.words[index] |= mask;
            }
        }
    }

    /// The ids of `self` that `other` lacks.
    pub fn minus(&self, other: &Self) -> Self {
        if self.is_same_version(other) {
            return Self::default();
        }
        self.map_chunks(|key, ours| match other.chunk(key) {
            None => Some(ours.clone()),
            Some(theirs) if Arc::ptr_eq(ours, theirs) || ours.is_within(theirs) => None,
            Some(theirs) => Some(Chunk::from_words(|i| ours.words[i] & !theirs.words[i])),
        })
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.map_chunks(|key, ours| match other.chunk(key)? {
            theirs if Arc::ptr_eq(ours, theirs) => Some(ours.clone()),
            theirs => Some(Chunk::from_words(|i| ours.words[i] & theirs.words[i])),
        })
    }

    pub fn union(&self, other: &Self) -> Self {
        let mut union = self.clone();
        for (key, theirs) in other.chunks.iter() {
            let ours = union.chunk_mut(*key);
            *ours = match ours.count {
                0 => theirs.clone(),
                _ => Chunk::from_words(|i| ours.words[i] | theirs.words[i]),
            };
        }
        union
    }

    /// How many ids of the range are in the set.
    pub fn count_in(&self, ids: Range<u64>) -> u64 {
        let count = |(chunk, bits): (&Chunk, Range<usize>)| match bits.len() as u64 {
            CHUNK_IDS => chunk.count,
            _ => word_masks(bits).map(|(i, mask)| (chunk.words[i] & mask).count_ones()).sum(),
        };
        let first = self.chunks.partition_point(|(key, _)| (key + 1) * CHUNK_IDS <= ids.start);
        self.chunks[first..]
            .iter()
            .take_while(|(key, _)| key * CHUNK_IDS < ids.end)
            .map(|(key, chunk)| u64::from(count((chunk, bits_of(*key, &ids)))))
            .sum()
    }

    /// One bit for each id of the range.
    pub fn mask(&self, ids: Range<u64>) -> BooleanBuffer {
        let mut mask = BooleanBufferBuilder::new((ids.end - ids.start) as usize);
        for (key, bits) in split(ids) {
            match self.chunk(key) {
                Some(chunk) => mask.append_packed_range(bits, chunk.bytes()),
                None => mask.append_n(bits.len(), false),
            }
        }
        mask.finish()
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        for (key, chunk) in self.chunks.iter() {
            out.put_u64_le(*key);
            out.put_u32_le(chunk.count);
            if chunk.count < LIST_LIMIT {
                chunk.offsets().for_each(|offset| out.put_u16_le(offset as u16));
            } else if u64::from(chunk.count) < CHUNK_IDS {
                out.put_slice(chunk.bytes());
            }
        }
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let mut chunks: Vec<(u64, Arc<Chunk>)> = Vec::new();
        while bytes.has_remaining() {
            let (key, count) = (bytes.try_get_u64_le()?, bytes.try_get_u32_le()?);
            let mut words = [0; CHUNK_WORDS];
            if count < LIST_LIMIT {
                for _ in 0..count {
                    let offset = bytes.try_get_u16_le()?;
                    words[usize::from(offset / 64)] |= 1 << (offset % 64);
                }
            } else if u64::from(count) < CHUNK_IDS {
                for word in &mut words {
                    *word = bytes.try_get_u64_le()?;
                }
            } else {
                words = FULL.words;
            }
            let chunk = Chunk::from_words(|i| words[i]);
            let ordered = chunks.last().is_none_or(|(previous, _)| *previous < key);
            ensure!(ordered && count > 0 && chunk.count == count, "malformed set of row ids");
            chunks.push((key, chunk));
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
    fn chunk(&self, key: u64) -> Option<&Arc<Chunk>> {
        self.search(key).ok().map(|index| &self.chunks[index].1)
    }

    /// The caller must leave at least one id in the chunk.
    fn chunk_mut(&mut self, key: u64) -> &mut Arc<Chunk> {
        let found = self.search(key);
        let chunks = Arc::make_mut(&mut self.chunks);
        let index = found.unwrap_or_else(|index| {
            chunks.insert(index, (key, Arc::new(Chunk::EMPTY)));
            index
        });
        &mut chunks[index].1
    }

    fn map_chunks(&self, map: impl Fn(u64, &Arc<Chunk>) -> Option<Arc<Chunk>>) -> Self {
        let mapped = self.chunks.iter().filter_map(|(key, chunk)| Some((*key, map(*key, chunk)?)));
        Self { chunks: Arc::new(mapped.filter(|(_, chunk)| chunk.count > 0).collect()) }
    }
}

impl FromIterator<u64> for IdSet {
    fn from_iter<I: IntoIterator<Item = u64>>(ids: I) -> Self {
        let mut chunks: Vec<(u64, Box<Chunk>)> = Vec::new();
        for id in ids {
            let key = id / CHUNK_IDS;
            let index = chunks.binary_search_by_key(&key, |(key, _)| *key).unwrap_or_else(|at| {
                chunks.insert(at, (key, Box::new(Chunk::EMPTY)));
                at
            });
            chunks[index].1.words[(id % CHUNK_IDS / 64) as usize] |= 1 << (id % 64);
        }
        let counted =
            chunks.iter().map(|(key, chunk)| (*key, Chunk::from_words(|i| chunk.words[i])));
        Self { chunks: Arc::new(counted.collect()) }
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

fn word_masks(bits: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    (bits.start / 64..bits.end.div_ceil(64)).map(move |index| {
        let from = bits.start.saturating_sub(index * 64);
        let to = (bits.end - index * 64).min(64);
        (index, (u64::MAX << from) & (u64::MAX >> (64 - to)))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn random(rng: &mut fastrand::Rng) -> (IdSet, BTreeSet<u64>) {
        let mut plain: BTreeSet<u64> = (0..rng.usize(..6000)).map(|_| rng.u64(..400_000)).collect();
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
        for _ in 0..8 {
            let ((a, plain_a), (b, plain_b)) = (random(&mut rng), random(&mut rng));
            assert!(a.minus(&b).iter().eq(plain_a.difference(&plain_b).copied()));
            assert!(a.union(&b).iter().eq(plain_a.union(&plain_b).copied()));
            assert!(a.intersection(&b).iter().eq(plain_a.intersection(&plain_b).copied()));
            assert_eq!(a.len(), plain_a.len() as u64);

            let start = rng.u64(..300_000);
            let range = start..start + rng.u64(..140_000);
            assert_eq!(a.count_in(range.clone()), plain_a.range(range.clone()).count() as u64);
            assert!(a.mask(range.clone()).iter().eq(range.clone().map(|id| plain_a.contains(&id))));
            assert!(range.into_iter().all(|id| a.contains(id) == plain_a.contains(&id)));

            let mut bytes = Vec::new();
            a.encode(&mut bytes);
            assert_eq!(IdSet::decode(&bytes).unwrap(), a);
        }
    }
}
