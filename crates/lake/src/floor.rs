//! The line below which the log has been thinned.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::lake::{Lake, LakeError};

const FLOOR_PATH: &str = "floor.json";

/// It is written before anything is deleted. So a missing object that it keeps is damage, and an
/// object that it does not keep is ignored.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Floor {
    /// Every object from this one on is kept.
    pub number: u64,
    /// The older ones that are kept, in order.
    pub kept: Vec<RangeInclusive<u64>>,
}

impl Floor {
    pub(crate) fn read(lake: &Lake) -> Result<Self> {
        let Some(bytes) = lake.location().try_get(FLOOR_PATH)? else { return Ok(Self::default()) };
        serde_json::from_slice(&bytes)
            .context(LakeError::Damaged(lake.location().url_of(FLOOR_PATH)))
    }

    pub(crate) fn write(&self, lake: &Lake) -> Result<()> {
        lake.location().put(FLOOR_PATH, serde_json::to_vec(self)?.into())
    }

    /// The floor that keeps these ranges, of which the last has no end.
    pub(crate) fn keeping(mut ranges: Vec<RangeInclusive<u64>>) -> Self {
        ranges.sort_by_key(|range| *range.start());
        let mut kept: Vec<RangeInclusive<u64>> = Vec::new();
        for range in ranges {
            match kept.last_mut() {
                Some(last) if *range.start() <= last.end() + 1 => {
                    *last = *last.start()..=*range.end().max(last.end());
                }
                _ => kept.push(range),
            }
        }
        Self { number: kept.pop().map_or(0, |range| *range.start()), kept }
    }

    pub(crate) fn keeps(&self, number: u64) -> bool {
        self.keeps_all(number..=number)
    }

    pub(crate) fn keeps_all(&self, numbers: RangeInclusive<u64>) -> bool {
        let within = |kept: &RangeInclusive<u64>| {
            kept.contains(numbers.start()) && kept.contains(numbers.end())
        };
        *numbers.start() >= self.number || self.kept.iter().any(within)
    }
}
