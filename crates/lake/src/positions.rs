//! From a row id to its position in one file.

use std::ops::Range;

pub(crate) struct Positions {
    first_id: u64,
    ranks: Ranks,
    /// By rank, for a file that is not in the order of its ids.
    by_rank: Option<Vec<u32>>,
}

/// How many smaller ids the file has.
enum Ranks {
    Consecutive,
    /// For every 64 ids, which are present and how many came before.
    Dense(Vec<(u64, u32)>),
    Sparse(Vec<u64>),
}

impl Positions {
    pub(crate) fn consecutive(first_id: u64) -> Self {
        Self { first_id, ranks: Ranks::Consecutive, by_rank: None }
    }

    /// `ids` are in file order, and all lie in `span`.
    pub(crate) fn new(mut ids: Vec<u64>, span: &Range<u64>) -> Self {
        let by_rank = (!ids.is_sorted()).then(|| {
            let mut positions: Vec<u32> = (0..ids.len() as u32).collect();
            positions.sort_unstable_by_key(|position| ids[*position as usize]);
            ids.sort_unstable();
            positions
        });
        let words = (span.end - span.start).div_ceil(64) as usize;
        let ranks = if words * 2 > ids.len() {
            Ranks::Sparse(ids)
        } else {
            let mut words = vec![(0_u64, 0); words];
            for (rank, id) in ids.iter().enumerate().rev() {
                let word = &mut words[((id - span.start) / 64) as usize];
                *word = (word.0 | 1 << ((id - span.start) % 64), rank as u32);
            }
            Ranks::Dense(words)
        };
        Self { first_id: span.start, ranks, by_rank }
    }

    /// `id` must lie in the file's span.
    #[inline]
    pub(crate) fn of(&self, id: u64) -> Option<usize> {
        let offset = id - self.first_id;
        let rank = match &self.ranks {
            Ranks::Consecutive => offset as usize,
            Ranks::Dense(words) => {
                let ((present, before), bit) = (words[(offset / 64) as usize], 1 << (offset % 64));
                (present & bit != 0).then(|| before + (present & (bit - 1)).count_ones())? as usize
            }
            Ranks::Sparse(ids) => ids.binary_search(&id).ok()?,
        };
        Some(self.by_rank.as_ref().map_or(rank, |positions| positions[rank] as usize))
    }
}
