//! The snapshots that expiry must keep.

use std::time::Duration;

use anyhow::Result;
use lakefeed_lake::Snapshot;

use crate::setup::Context;
use crate::sinks::pinned_by_sinks;
use crate::stored::{DEFINITIONS, STANDINGS, TAGS};

/// Tagged snapshots, those that a model or a sink has yet to catch up from, and those at the ends
/// of the intervals that a model reads `as_of`.
pub(super) fn pinned(context: &Context, head: &Snapshot) -> Result<Vec<u64>> {
    let mut numbers: Vec<u64> = TAGS.all(head)?.into_values().collect();
    numbers
        .extend(STANDINGS.all(head)?.into_values().flat_map(|model| model.inputs_at.into_values()));
    numbers.extend(pinned_by_sinks(head)?);

    let now = context.now();
    // The oldest that the calendar can name bounds a history without end.
    let history =
        context.project.settings.history.0.min(Duration::from_secs(now.timestamp().unsigned_abs()));
    let mut ends = Vec::new();
    for model in DEFINITIONS.all(head)?.values().filter(|model| !model.header.as_of.is_empty()) {
        let spans = model
            .header
            .interval
            .into_iter()
            .flat_map(|length| context.calendar.intervals(length, now - history));
        ends.extend(spans.map(|span| span.end).take_while(|end| *end <= now));
    }
    numbers.extend(context.lake.numbers_at(&ends)?.into_iter().flatten());
    Ok(numbers)
}
