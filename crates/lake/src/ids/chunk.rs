//! The ids of one stretch of 65,536, as offsets from its start.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use arrow::datatypes::ToByteSlice;
use arrow::util::bit_iterator::BitIndexIterator;
use bytes::{Buf, BufMut};
use itertools::Either;

pub(super) const CHUNK_IDS: u64 = 1 << 16;
const CHUNK_WORDS: usize = CHUNK_IDS as usize / 64;
/// Up to this many ids are kept as a list, so that a scattered change stays small.
const FEW: usize = 512;
/// Below this many offsets a list of them is shorter than the chunk's bits.
const STORED_LIST_LIMIT: u32 = CHUNK_IDS as u32 / 16;

type Words = [u64; CHUNK_WORDS];

static FULL: LazyLock<Arc<Words>> = LazyLock::new(|| Arc::new([u64::MAX; CHUNK_WORDS]));

#[derive(Clone)]
pub(super) enum Chunk {
    /// In ascending order.
    List(Arc<[u16]>),
    Bits {
        count: u32,
        words: Arc<Words>,
    },
}

#[inline]
fn is_set(words: &Words, offset: u16) -> bool {
    words[usize::from(offset / 64)] >> (offset % 64) & 1 == 1
}

fn set_bits(words: &Words) -> impl Iterator<Item = u16> + '_ {
    BitIndexIterator::new(words.to_byte_slice(), 0, CHUNK_IDS as usize).map(|offset| offset as u16)
}

fn flip(words: &mut Words, offsets: impl IntoIterator<Item = u16>) {
    for offset in offsets {
        words[usize::from(offset / 64)] ^= 1 << (offset % 64);
    }
}

impl Chunk {
    /// `offsets` must ascend.
    pub(super) fn of(offsets: &[u16]) -> Self {
        match offsets.len() {
            ..=FEW => Self::List(offsets.into()),
            count => Self::flipped(Arc::new([0; CHUNK_WORDS]), offsets, count as u32),
        }
    }

    fn flipped(mut words: Arc<Words>, offsets: &[u16], count: u32) -> Self {
        flip(Arc::make_mut(&mut words), offsets.iter().copied());
        Self::counted(words, count)
    }

    fn counted(words: Arc<Words>, count: u32) -> Self {
        match count as usize {
            ..=FEW => Self::List(set_bits(&words).collect()),
            _ if u64::from(count) == CHUNK_IDS => Self::Bits { count, words: FULL.clone() },
            _ => Self::Bits { count, words },
        }
    }

    fn from_words(word: impl FnMut(usize) -> u64) -> Self {
        let words: Arc<Words> = Arc::new(std::array::from_fn(word));
        let count = words.iter().map(|word| word.count_ones()).sum();
        Self::counted(words, count)
    }

    pub(super) fn count(&self) -> u32 {
        match self {
            Self::List(offsets) => offsets.len() as u32,
            Self::Bits { count, .. } => *count,
        }
    }

    #[inline]
    pub(super) fn contains(&self, offset: u16) -> bool {
        match self {
            Self::List(offsets) => offsets.binary_search(&offset).is_ok(),
            Self::Bits { words, .. } => is_set(words, offset),
        }
    }

    pub(super) fn offsets(&self) -> impl Iterator<Item = u16> + '_ {
        match self {
            Self::List(offsets) => Either::Left(offsets.iter().copied()),
            Self::Bits { words, .. } => Either::Right(set_bits(words)),
        }
    }

    pub(super) fn words(&self) -> Arc<Words> {
        match self {
            Self::List(offsets) => {
                let mut words = [0; CHUNK_WORDS];
                flip(&mut words, offsets.iter().copied());
                Arc::new(words)
            }
            Self::Bits { words, .. } => words.clone(),
        }
    }

    pub(super) fn is_same_version(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::List(ours), Self::List(theirs)) => Arc::ptr_eq(ours, theirs),
            (Self::Bits { words: ours, .. }, Self::Bits { words: theirs, .. }) => {
                Arc::ptr_eq(ours, theirs)
            }
            _ => false,
        }
    }

    pub(super) fn count_in(&self, bits: Range<usize>) -> u32 {
        match self {
            _ if bits.len() as u64 == CHUNK_IDS => self.count(),
            Self::List(offsets) => {
                let before = |end| offsets.partition_point(|offset| usize::from(*offset) < end);
                (before(bits.end) - before(bits.start)) as u32
            }
            Self::Bits { words, .. } => {
                word_masks(bits).map(|(index, mask)| (words[index] & mask).count_ones()).sum()
            }
        }
    }

    pub(super) fn insert_range(&mut self, bits: Range<usize>) {
        let count = self.count() + bits.len() as u32 - self.count_in(bits.clone());
        let mut words = self.words();
        // Let go of them, so that words which nobody shares change in place.
        *self = Self::List(Arc::default());
        let changed = Arc::make_mut(&mut words);
        word_masks(bits).for_each(|(index, mask)| changed[index] |= mask);
        // Never a list: rows that are appended are about to be looked up.
        let words = if u64::from(count) == CHUNK_IDS { FULL.clone() } else { words };
        *self = Self::Bits { count, words };
    }

    /// The listed offsets that this chunk has, or with `wanted` false those that it lacks.
    fn select(&self, offsets: &[u16], wanted: bool) -> Vec<u16> {
        offsets.iter().copied().filter(|offset| self.contains(*offset) == wanted).collect()
    }

    pub(super) fn minus(&self, other: &Self) -> Self {
        match (self, other) {
            _ if self.is_same_version(other) => Self::List(Arc::default()),
            (Self::List(ours), _) => Self::of(&other.select(ours, false)),
            (Self::Bits { count, words }, Self::List(theirs)) => match self.select(theirs, true) {
                gone if gone.is_empty() => self.clone(),
                gone => Self::flipped(words.clone(), &gone, count - gone.len() as u32),
            },
            (Self::Bits { words: ours, .. }, Self::Bits { words: theirs, .. }) => {
                few_beyond(ours, theirs).map_or_else(
                    || Self::from_words(|index| ours[index] & !theirs[index]),
                    |offsets| Self::List(offsets.into()),
                )
            }
        }
    }

    pub(super) fn intersection(&self, other: &Self) -> Self {
        match (self, other) {
            _ if self.is_same_version(other) => self.clone(),
            (Self::List(listed), other) | (other, Self::List(listed)) => {
                Self::of(&other.select(listed, true))
            }
            (Self::Bits { words: ours, .. }, Self::Bits { words: theirs, .. }) => {
                Self::from_words(|index| ours[index] & theirs[index])
            }
        }
    }

    pub(super) fn union(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::List(listed), other) | (other, Self::List(listed)) => {
                let new = other.select(listed, false);
                Self::flipped(other.words(), &new, other.count() + new.len() as u32)
            }
            (Self::Bits { words: ours, .. }, Self::Bits { words: theirs, .. }) => {
                Self::from_words(|index| ours[index] | theirs[index])
            }
        }
    }

    /// The count, and then the shortest of: the offsets, the offsets that are missing, the bits.
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u32_le(self.count());
        if self.count() < STORED_LIST_LIMIT {
            self.offsets().for_each(|offset| out.put_u16_le(offset));
        } else if CHUNK_IDS as u32 - self.count() < STORED_LIST_LIMIT {
            set_bits(&self.words().map(|word| !word)).for_each(|offset| out.put_u16_le(offset));
        } else {
            out.put_slice(self.words().to_byte_slice());
        }
    }

    pub(super) fn decode(bytes: &mut &[u8]) -> Result<Self> {
        let count = bytes.try_get_u32_le()?;
        ensure!((1..=CHUNK_IDS).contains(&count.into()), "malformed set of row ids");
        let mut list = |length: u32| {
            let offsets = (0..length).map(|_| bytes.try_get_u16_le());
            let offsets = offsets.collect::<Result<Vec<_>, _>>()?;
            ensure!(offsets.is_sorted_by(|a, b| a < b), "malformed set of row ids");
            Ok(offsets)
        };
        let chunk = match CHUNK_IDS as u32 - count {
            _ if count < STORED_LIST_LIMIT => Self::of(&list(count)?),
            missing @ ..STORED_LIST_LIMIT => Self::flipped(FULL.clone(), &list(missing)?, count),
            _ => {
                ensure!(bytes.len() >= size_of::<Words>(), "malformed set of row ids");
                Self::from_words(|_| bytes.get_u64_le())
            }
        };
        ensure!(chunk.count() == count, "malformed set of row ids");
        Ok(chunk)
    }
}

/// The offsets that only `ours` has, unless they are too many for a list.
fn few_beyond(ours: &Words, theirs: &Words) -> Option<Vec<u16>> {
    let mut offsets = Vec::new();
    for (block, (ours, theirs)) in ours.chunks_exact(64).zip(theirs.chunks_exact(64)).enumerate() {
        // Found without a branch for each word, which scattered changes would mispredict.
        let differs = |(index, (ours, theirs)): (usize, (&u64, &u64))| {
            u64::from(ours & !theirs != 0) << index
        };
        let mut changed: u64 = ours.iter().zip(theirs).enumerate().map(differs).sum();
        while changed != 0 {
            let index = changed.trailing_zeros() as usize;
            let mut word = ours[index] & !theirs[index];
            while word != 0 {
                offsets.push(((block * 64 + index) * 64) as u16 + word.trailing_zeros() as u16);
                word &= word - 1;
            }
            changed &= changed - 1;
        }
        if offsets.len() > FEW {
            return None;
        }
    }
    Some(offsets)
}

fn word_masks(bits: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    (bits.start / 64..bits.end.div_ceil(64)).map(move |index| {
        let from = bits.start.saturating_sub(index * 64);
        let to = (bits.end - index * 64).min(64);
        (index, (u64::MAX << from) & (u64::MAX >> (64 - to)))
    })
}
