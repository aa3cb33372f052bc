//! Puts finished runs into a commit, with each model's standing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use arrow::array::RecordBatch;
use lakefeed_lake::Commit;

use super::job::Made;
use super::unit::{Unit, same};
use super::wave::{Entry, Finished, Stage};
use super::{Models, Retry, RetryWhen, World};
use crate::calendar::{Span, Time};
use crate::columns::Columns;
use crate::stored::{Built, Cause, DEFINITIONS, Fault, KEYS, REFUSED, STANDINGS, State};

pub(crate) const RUNS_TABLE: &str = "system.runs";

const DEFAULT_RETRIES: u32 = 2;
/// How often `wait_for` is asked again while no input changes.
const WAIT_PERIOD: Duration = Duration::from_secs(60);

/// One row of `system.runs`.
pub(crate) struct Run {
    model: String,
    kind: &'static str,
    span: Option<Span>,
    started_at: Time,
    took: Duration,
    attempt: u32,
    error: Option<String>,
}

pub(crate) fn runs_batch(runs: &[Run]) -> Result<RecordBatch> {
    Columns::of(runs)
        .text("model", |run| &run.model)
        .text("kind", |run| run.kind)
        .time("interval_start", |run| run.span.map(|span| span.start))
        .time("interval_end", |run| run.span.map(|span| span.end))
        .time("started_at", |run| run.started_at)
        .number("seconds", |run| Some(run.took.as_secs_f64()))
        .count("attempt", |run| u64::from(run.attempt))
        .text("state", |run| if run.error.is_some() { "failed" } else { "done" })
        .maybe_text("error", |run| run.error.as_ref())
        .finish()
}

impl Models {
    /// Gives the time that each run with something to do has taken.
    pub fn harvest(
        &mut self,
        world: &mut World,
        commit: &mut Commit,
    ) -> Result<Vec<(String, Duration)>> {
        let (mut runs, mut times) = (Vec::new(), Vec::new());
        for mut entry in self.take_ripe() {
            match std::mem::replace(&mut entry.stage, Stage::Needless) {
                Stage::Finished(finished) => {
                    runs.extend(self.run_row(&entry, &finished));
                    times.extend(
                        finished.made.has_worked.then(|| (entry.unit.name().into(), finished.took)),
                    );
                    self.absorb(entry, *finished, world, commit);
                }
                _ => {
                    let slot = self.slots.entry(entry.unit.name().into()).or_default();
                    slot.request = slot.request.or(entry.request);
                }
            }
        }
        if !runs.is_empty() {
            let rows = runs_batch(&runs)?;
            let mut draft = match world.head.table(RUNS_TABLE) {
                Some(table) => table.draft(),
                None => self.context.lake.create_table(RUNS_TABLE, &rows.schema())?,
            };
            draft.append(&rows)?;
            commit.drafts.push(draft);
        }
        self.forget_removed(commit);
        self.record_standings(world, commit);
        self.record_refusals(world, commit);
        Ok(times)
    }

    fn record_refusals(&self, world: &World, commit: &mut Commit) {
        let (stored, refused) = (world.head.state(REFUSED.namespace), self.refusals());
        // A process that serves one command knows only the files that this has applied.
        let judged = stored.keys().filter(|name| self.has_applied || self.is_applied(name));
        let mended = judged.filter(|name| !refused.contains_key(*name));
        commit.state.extend(mended.map(|name| REFUSED.remove(name)));
        let new = refused
            .iter()
            .filter(|(name, problem)| stored.get(*name).is_none_or(|old| **old != **problem));
        commit.state.extend(new.map(|(name, problem)| REFUSED.set(name, problem)));
    }

    /// Runs that a time or a person asked for are listed. Those that follow changes are not.
    fn run_row(&self, entry: &Entry, finished: &Finished) -> Option<Run> {
        let slot = &self.slots[entry.unit.name()];
        let kind = match entry.orders.span {
            Some(span) if slot.standing.redo.overlaps(span) => "redo",
            Some(_) => "interval",
            None if entry.orders.rebuild => "rebuild",
            None if entry.orders.due => "schedule",
            None => return None,
        };
        let fault = finished.result.as_ref().err();
        let is_repeat = |fault: &Fault| {
            fault.cause != Cause::Query && slot.standing.fault.as_ref() == Some(fault)
        };
        if fault.is_some_and(|fault| fault.cause.is_a_wait() || is_repeat(fault)) {
            return None;
        }
        Some(Run {
            model: entry.unit.name().into(),
            kind,
            span: entry.orders.span,
            started_at: finished.started_at,
            took: finished.took,
            attempt: slot.retry.as_ref().map_or(0, |retry| retry.failures) + 1,
            error: fault.map(|fault| fault.message.clone()),
        })
    }

    fn absorb(&mut self, entry: Entry, finished: Finished, world: &mut World, commit: &mut Commit) {
        let Finished { result, mut made, plans, took, ended_after, .. } = finished;
        let name = entry.unit.name();
        let slot = self.slots.entry(name.into()).or_default();
        (slot.plans, slot.again_at) = (plans, made.again_at);
        // A first build says little about what following changes will cost.
        let is_typical = entry.request.is_none() || !made.built.incremental;
        let limit = self.patience.map_or(Duration::MAX, |patience| patience / 2);
        slot.is_slow = is_typical && ended_after > limit;
        if result.as_ref().err().is_none_or(|fault| fault.cause == Cause::Check) {
            slot.standing.checks = std::mem::take(&mut made.checks);
        }
        match result {
            Ok(()) => self.succeed(entry, made, world, commit),
            Err(fault)
                if fault.cause == Cause::Definition
                    && self.stored.get(name).is_some_and(|stored| *stored != entry.unit.model) =>
            {
                tracing::error!("{}; {name} keeps its last good definition", fault.message);
                if self.files.get(name) == Some(&entry.unit.model) {
                    self.files.remove(name);
                    self.rejected.insert(name.into(), fault.message);
                    self.link();
                }
            }
            Err(fault) => self.fail(entry, fault, took),
        }
    }

    fn succeed(&mut self, entry: Entry, made: Made, world: &mut World, commit: &mut Commit) {
        let Entry { unit, orders, inputs, .. } = entry;
        let Made { drafts, mut built, keys, kept_inputs, .. } = made;
        let name = unit.name();
        let slot = self.slots.entry(name.into()).or_default();
        let previous = slot.standing.built.take().unwrap_or_default();
        (slot.retry, slot.standing.fault) = (None, None);
        if unit.header().view || unit.header().interval.is_some() {
            slot.seen.clear();
        } else if !kept_inputs {
            slot.seen = inputs;
        }
        built.inputs = slot.seen.keys().cloned().collect();
        let unused = previous.hidden.difference(&built.hidden).cloned();
        for table in unused.chain(unit.header().view.then(|| name.to_owned())) {
            if world.tables.remove(&table).is_some() {
                commit.state.push(KEYS.remove(&table));
                commit.dropped.push(table);
            }
        }
        match orders.span {
            Some(span) if !slot.new_redo.overlaps(span) => slot.standing.redo.remove(span),
            None if unit.header().interval.is_none() => slot.standing.redo = Default::default(),
            _ => {}
        }
        slot.standing.built = Some(built);

        if let Some(span) = orders.span {
            let changed = drafts.iter().any(|draft| draft.is_changed());
            self.spread(&unit, span, changed, &previous);
        }
        if !unit.is_source && self.stored.get(name) != Some(&unit.model) {
            commit.state.push(DEFINITIONS.set(name, &unit.model));
            self.stored.insert(name.into(), unit.model.clone());
        }
        keys.into_iter().for_each(|(table, key)| world.set_key(table, key, commit));
        drafts.into_iter().for_each(|draft| world.put(draft, commit));
    }

    /// Marks the intervals that a run of `span` calls into question.
    fn spread(&mut self, unit: &Unit, span: Span, changed: bool, previous: &Built) {
        let (calendar, header) = (self.context.calendar, unit.header());
        let mut stale = Vec::new();
        if let Some(length) = header.interval.filter(|_| !previous.covered.contains(span)) {
            let earlier = |start: &Time| {
                Some(calendar.interval(length, *start - Duration::from_secs(1)).start)
            };
            let starts =
                std::iter::successors(Some(span.start), earlier).take(header.lookback as usize + 1);
            let starts = starts.take_while(|start| {
                *start == span.start || previous.covered.first_gap(*start) > *start
            });
            stale.push((
                unit.name().to_owned(),
                Span { start: starts.last().unwrap_or(span.start), end: span.start },
            ));
        }
        if changed {
            stale.extend(
                self.graph.downstream(unit.name()).into_iter().map(|name| (name.to_owned(), span)),
            );
        }
        for (name, span) in stale {
            let covered = self.slots.get(&name).and_then(|slot| slot.standing.built.as_ref());
            for done in covered.map(|built| built.covered.clone()).unwrap_or_default().iter() {
                let both = Span { start: done.start.max(span.start), end: done.end.min(span.end) };
                if both.start < both.end {
                    self.redo(&name, both);
                }
            }
        }
    }

    fn fail(&mut self, entry: Entry, fault: Fault, took: Duration) {
        let (calendar, header, now) =
            (self.context.calendar, entry.unit.header(), self.context.now());
        let slot = self.slots.entry(entry.unit.name().into()).or_default();
        let counts = entry.request.is_none()
            && slot.standing.fault.as_ref().is_some_and(|last| last.cause == fault.cause);
        let failures = slot.retry.as_ref().filter(|_| counts).map_or(0, |retry| retry.failures) + 1;
        let doubled = |first: Duration, most: u64| {
            first.saturating_mul(1 << failures.min(20) >> 1).min(Duration::from_secs(most))
        };
        let (when, wait) = if fault.cause == Cause::Cluster {
            if slot.standing.fault.as_ref() != Some(&fault) {
                tracing::warn!("{} waits: {}", entry.unit.name(), fault.message);
            }
            (RetryWhen::Soon, doubled(Duration::from_millis(250), 5).max(took))
        } else if !entry.unit.is_timed() || fault.cause != Cause::Query {
            (RetryWhen::InputsChange, doubled(Duration::from_millis(100), 5).max(took * 4))
        } else if failures <= header.retries.unwrap_or(DEFAULT_RETRIES) {
            (RetryWhen::Soon, doubled(Duration::from_secs(1), 300))
        } else {
            let scheduled =
                header.schedule.as_ref().and_then(|schedule| calendar.next_run(schedule, now));
            slot.again_at =
                scheduled.or(header.interval.map(|length| calendar.interval(length, now).end));
            (RetryWhen::Later, Duration::ZERO)
        };
        if fault.cause == Cause::NotYet {
            slot.again_at = Some(now + WAIT_PERIOD);
        }
        slot.retry = Some(Retry {
            tried: entry.inputs,
            rebuilds: entry.orders.rebuild,
            failures,
            not_before: Instant::now() + wait,
            when,
        });
        slot.standing.fault = Some(fault);
    }

    /// Forgets a model that never ran once its file is gone, and a source's removed checks.
    fn forget_removed(&mut self, commit: &mut Commit) {
        if self.slots.len() == self.units.len() || !self.has_applied {
            return;
        }
        let entries = self.waves.iter().flat_map(|wave| &wave.entries).map(|entry| &entry.unit);
        let is_gone = |name: &String| {
            !self.stored.contains_key(name)
                && self.units.iter().chain(entries.clone()).all(|unit| unit.name() != name)
        };
        for (name, slot) in self.slots.extract_if(.., |name, _| is_gone(name)) {
            commit.state.extend(slot.committed.map(|_| STANDINGS.remove(&name)));
            for table in slot.standing.built.unwrap_or_default().hidden {
                commit.state.push(KEYS.remove(&table));
                commit.dropped.push(table);
            }
        }
    }

    fn record_standings(&mut self, world: &World, commit: &mut Commit) {
        let mut states = BTreeMap::new();
        for unit in &self.units {
            let state = self.state(unit, world, &states);
            states.insert(unit.name(), state);
        }
        for (name, slot) in &mut self.slots {
            let standing = &mut slot.standing;
            let refusal = || Some((State::Held, Some(self.graph.problems.get(name)?.to_string())));
            if let Some(state) = states.remove(name.as_str()).or_else(refusal) {
                (standing.state, standing.reason) = state;
            }
            let moved = slot.seen.iter().filter(|(name, seen)| {
                !world.tables.get(*name).is_some_and(|table| same(seen, table))
            });
            standing.inputs_at = moved.map(|(name, seen)| (name.clone(), seen.version())).collect();
            if slot.committed.as_ref() != Some(standing) {
                let was = slot.committed.replace(standing.clone()).unwrap_or_default();
                match (&standing.reason, standing.state) {
                    (Some(reason), State::Held) if was.state != State::Held => {
                        tracing::warn!("{name} is held: {reason}")
                    }
                    (_, State::Current | State::Behind) if was.state == State::Held => {
                        tracing::info!("{name} is no longer held")
                    }
                    _ => {}
                }
                commit.state.push(STANDINGS.set(name, standing));
            }
        }
    }

    fn state(
        &self,
        unit: &Unit,
        world: &World,
        above: &BTreeMap<&str, (State, Option<String>)>,
    ) -> (State, Option<String>) {
        let slot = &self.slots[unit.name()];
        let own = slot.standing.fault.as_ref().map(|fault| match fault.cause {
            cause if cause.is_a_wait() => (State::Waiting, fault.message.clone()),
            _ => (State::Held, fault.message.clone()),
        });
        let built = slot.standing.built.as_ref();
        let inherited = unit.follows.iter().filter_map(|name| {
            let (state, _) = above.get(name.as_str())?;
            let stands = || {
                self.unit(name).is_some_and(|other| other.is_timed())
                    && self.slots[name].standing.built.is_some()
            };
            let matters = *state >= State::Held
                || (*state > State::Current
                    && (built.is_none() || (!unit.is_timed() && !stands())));
            matters.then(|| (*state, format!("{name} is {state}")))
        });
        let lag = if built.is_none_or(|built| built.fingerprint != unit.fingerprint) {
            Some("it is being built")
        } else if !slot.standing.redo.is_empty() {
            Some("intervals are being run again")
        } else {
            (unit.is_live() && !unit.has_seen(&slot.seen, &world.tables))
                .then_some("it is catching up")
        };
        // Of equally grave causes the last is taken, so the nearest comes last.
        let causes = lag
            .map(|reason| (State::Behind, reason.to_owned()))
            .into_iter()
            .chain(inherited)
            .chain(own);
        let gravest = causes.chain(self.obstacle(unit, world)).max_by_key(|(state, _)| *state);
        gravest.map_or((State::Current, None), |(state, reason)| (state, Some(reason)))
    }
}
