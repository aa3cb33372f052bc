//! Models that run once for each interval of time.
//!
//! Their rows are kept in a hidden table with the start of the interval that made each, so a run
//! replaces exactly what its interval produced before.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use arrow::array::{ArrayRef, AsArray, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit, TimestampMicrosecondType, UInt64Type};
use futures::StreamExt;
use lakefeed_lake::{Draft, IdSet, ROW_ID, Replacement, Table};
use lakefeed_project::{Header, Interval, Model};

use super::job::{Job, Plan};
use crate::calendar::{Calendar, Span, Time};
use crate::columns::{quoted, quoted_table};
use crate::stored::{Built, Cause, Fault};

const START_COLUMN: &str = "_interval_start";

/// Where the model's first interval starts. `None` while its header is at fault or it has not run.
pub(crate) fn first_start(calendar: Calendar, header: &Header, built: &Built) -> Option<Time> {
    let start = header.start.as_ref().map_or(built.origin, |text| calendar.parse(text).ok())?;
    Some(calendar.interval(header.interval?, start).start)
}

/// The earliest interval that has not run, and the time from which it may.
pub(crate) fn next_interval(
    calendar: Calendar,
    header: &Header,
    built: &Built,
) -> Option<(Span, Time)> {
    let gap = built.covered.first_gap(first_start(calendar, header, built)?);
    let span = calendar.interval(header.interval?, gap);
    let due = match &header.schedule {
        Some(schedule) => calendar.next_run(schedule, span.end - Duration::from_secs(1))?,
        None => span.end,
    };
    Some((span, due))
}

/// Why the model cannot go on from the intervals that it has, if it cannot.
pub(crate) fn grid_conflict(calendar: Calendar, model: &Model, built: &Built) -> Option<String> {
    let (old, new) = (built.grid.as_ref()?, grid(calendar, model.header.interval?));
    (*old != new && !built.covered.is_empty()).then(|| {
        let Model { name, file, .. } = model;
        format!("{}: its intervals went by {old}, and those by {new} would overlap them; `lakefeed rebuild {name}` runs them all anew", file.display())
    })
}

fn grid(calendar: Calendar, length: Interval) -> String {
    format!("{} in {}", format!("{length:?}").to_lowercase(), calendar.0)
}

impl Job {
    pub(super) fn fill_interval(&mut self, plan: &Plan, length: Interval) -> Result<String, Fault> {
        let (unit, calendar) = (self.unit.clone(), self.context.calendar);
        if let Some(start) = &unit.header().start {
            let file = unit.model.file.display();
            calendar
                .parse(start)
                .map_err(|error| Cause::Definition.fault(format!("{file}: start: {error}")))?;
        }
        let last_whole = calendar
            .interval(length, calendar.interval(length, self.now).start - Duration::from_secs(1));
        self.made.built.origin.get_or_insert(last_whole.start);
        self.made.built.incremental = true;

        let target = unit.hidden("intervals");
        let start = Field::new(
            START_COLUMN,
            DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            true,
        );
        let fields =
            [Arc::new(start)].into_iter().chain(plan.compiled.schema().fields().iter().cloned());
        let schema = Schema::new(fields.collect::<Vec<_>>());
        let mut draft = match self.head.table(&target) {
            Some(table) => table.draft(),
            None => self.context.lake.create_table(&target, &schema)?,
        };
        if let Some(conflict) = grid_conflict(calendar, &unit.model, &self.made.built) {
            if !self.orders.rebuild {
                return Err(Cause::Definition.fault(conflict));
            }
            draft.clear();
            self.made.built.covered = Default::default();
        }
        self.made.built.grid = Some(grid(calendar, length));
        draft.set_schema(&schema)?;
        if let Some(span) = self.orders.span {
            self.guard_interval(span)?;
            self.wait_for(span)?;
            self.replace(&mut draft, plan, span)
                .with_context(|| format!("the interval from {}", calendar.show(span.start)))?;
            self.made.built.covered.insert(span);
            self.made.has_worked = true;
        }
        self.filled(draft, None);
        Ok(target)
    }

    /// Each entry is a query that gives true, or `schema.table.column`, which must reach `$end`.
    fn wait_for(&mut self, span: Span) -> Result<(), Fault> {
        for condition in &self.unit.clone().header().wait_for {
            let plan = self.compile_derived(condition, &wait_query(condition), "wait_for")?;
            let mut holds = false;
            for batch in
                plan.compiled.run(&self.catalog(), self.now, Some(span.start..span.end))?.blocking()
            {
                let batch = batch?;
                let answers = batch
                    .column(0)
                    .as_boolean_opt()
                    .context("a `wait_for` query must give true or false")?;
                holds |= answers.true_count() > 0;
            }
            if !holds {
                let start = self.context.calendar.show(span.start);
                return Err(
                    Cause::NotYet.fault(format!("the interval from {start} waits for {condition}"))
                );
            }
        }
        Ok(())
    }

    fn replace(&self, draft: &mut Draft, plan: &Plan, span: Span) -> Result<()> {
        let mut inputs = self.after.clone();
        for name in &self.unit.header().as_of {
            let stored =
                self.unit.inputs.get(name).with_context(|| {
                    format!("`as_of` names {name}, which the query does not read")
                })?;
            inputs.insert(stored.clone(), self.as_of(stored, span.end)?);
        }
        let catalog = self.unit.catalog(&inputs, &self.keys);
        let timeout = self.unit.header().timeout;
        let deadline = timeout.map(|period| tokio::time::Instant::now() + period.0);
        let mut rows = plan.compiled.run(&catalog, self.now, Some(span.start..span.end))?;
        let mut next = || {
            self.context.runtime.block_on(async {
                match deadline.zip(timeout) {
                    Some((deadline, timeout)) => tokio::time::timeout_at(deadline, rows.next())
                        .await
                        .map_err(|_| anyhow!("it ran for longer than its timeout of {timeout}")),
                    None => Ok(rows.next().await),
                }
            })
        };
        let has_run = self.made.built.covered.overlaps(span);
        let earlier = if has_run { produced_in(draft, span)? } else { IdSet::default() };
        let mut replacement = Replacement::new(earlier, &[]);
        while let Some(batch) = next()? {
            let batch = batch?;
            let start = TimestampMicrosecondArray::from_value(
                span.start.timestamp_micros(),
                batch.num_rows(),
            );
            let start: ArrayRef = Arc::new(start.with_timezone("+00:00"));
            let columns = [start].into_iter().chain(batch.columns().iter().cloned()).collect();
            replacement.add(draft, &RecordBatch::try_new(draft.schema().clone(), columns)?)?;
        }
        replacement.finish(draft);
        Ok(())
    }

    fn as_of(&self, name: &str, time: Time) -> Result<Table> {
        self.context.lake.table_at(name, time)?.with_context(|| {
            format!(
                "the lake has no history of {name} at {}, which `as_of` needs",
                self.context.calendar.show(time)
            )
        })
    }
}

pub(crate) fn wait_query(condition: &str) -> String {
    match condition.rsplit_once('.').filter(|_| !condition.contains(char::is_whitespace)) {
        Some((table, column)) if table.contains('.') => {
            format!("select max({}) >= $end from {}", quoted(column), quoted_table(table))
        }
        Some(_) => format!("select max(_ingested_at) >= $end from {}", quoted_table(condition)),
        None => condition.to_owned(),
    }
}

/// The rows of the intervals that start in `span`.
fn produced_in(table: &Table, span: Span) -> Result<IdSet> {
    let micros = span.start.timestamp_micros()..span.end.timestamp_micros();
    let mut ids = IdSet::default();
    for batch in table.scan(&[0, ROW_ID]) {
        let batch = batch?;
        let starts = batch.column(0).as_primitive::<TimestampMicrosecondType>().values();
        let rows = starts.iter().zip(batch.column(1).as_primitive::<UInt64Type>().values());
        ids = ids
            .union(&rows.filter(|(start, _)| micros.contains(start)).map(|(_, id)| *id).collect());
    }
    Ok(ids)
}
