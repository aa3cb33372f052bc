//! Chooses between applying changes and running in full, by what each has cost this model.

use std::time::Duration;

use crate::incremental::Past;

/// Fewer changes than this are always applied: timings that small are mostly overhead.
const FEW_ROWS: u64 = 20_000;
/// Until measured, a change is taken to cost this many times a row of a full run.
const ASSUMED_RATIO: f64 = 2.0;
/// Each full run lowers the estimate for changes, so that they get measured again in time.
const DOUBT: f64 = 0.9;

#[derive(Clone, Copy)]
pub(super) struct Work {
    /// In all inputs, after the changes.
    pub rows: u64,
    pub added: u64,
    pub removed: u64,
}

impl Work {
    pub(super) fn of(past: &Past) -> Self {
        let mut work = Self { rows: 0, added: 0, removed: 0 };
        for (table, changes) in past.values() {
            work.added += changes.added.len();
            work.removed += changes.removed.len();
            work.rows += table.rows() + changes.added.len() - changes.removed.len();
        }
        work
    }
}

#[derive(Default)]
pub(super) struct Costs {
    seconds_per_row: Option<f64>,
    seconds_per_change: Option<f64>,
}

impl Costs {
    pub(super) fn prefer_full(&self, work: Work) -> bool {
        let changes = work.added + work.removed;
        // A full run would do all that applying mere additions does, and more.
        if work.removed < FEW_ROWS || changes < work.rows / 10 {
            return false;
        }
        let measured = self.seconds_per_change.zip(self.seconds_per_row);
        let ratio = measured.map_or(ASSUMED_RATIO, |(change, row)| change / row);
        changes as f64 * ratio > work.rows as f64
    }

    pub(super) fn record(&mut self, work: Work, full: bool, took: Duration) {
        let changes = work.added + work.removed;
        if full && work.rows >= FEW_ROWS {
            self.seconds_per_row = Some(took.as_secs_f64() / work.rows as f64);
            self.seconds_per_change = self.seconds_per_change.map(|cost| cost * DOUBT);
        } else if !full && changes >= FEW_ROWS {
            // The lower figure wins, as the first changes also pay for building indexes.
            let cost = took.as_secs_f64() / changes as f64;
            self.seconds_per_change =
                Some(self.seconds_per_change.map_or(cost, |c| cost.min(c / DOUBT)));
        }
    }
}
