//! Runs units in order on pinned tables, each on a thread of its own.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use lakefeed_lake::Snapshot;

use super::job::{Job, Made, Orders, Plans};
use super::outlook::Outlook;
use super::unit::{Keys, Tables, Unit};
use super::{Models, World};
use crate::calendar::Time;
use crate::pipeline::Event;
use crate::stored::Fault;
use crate::threads;

/// More than the cores, so that a few slow models leave room for the quick ones.
static MOST_RUNNING: LazyLock<usize> =
    LazyLock::new(|| 2 * std::thread::available_parallelism().map_or(2, NonZero::get));

pub(super) struct Wave {
    id: u64,
    head: Arc<Snapshot>,
    /// With the result of each unit that has finished.
    tables: Tables,
    keys: Keys,
    started: Instant,
    /// In order. An entry leaves when its result goes into a commit.
    pub entries: Vec<Entry>,
}

pub(super) struct Entry {
    pub unit: Arc<Unit>,
    pub orders: Orders,
    /// The request that it answers.
    pub request: Option<Orders>,
    /// The tables that it runs on.
    pub inputs: Tables,
    pub stage: Stage,
    only_if_changed: bool,
    /// The tick waits for it.
    is_awaited: bool,
    /// It is rebuilt, or is below one that is. These commit together.
    swaps: bool,
}

pub(super) enum Stage {
    Queued,
    Running,
    Finished(Box<Finished>),
    /// Its inputs turned out the same.
    Needless,
    /// One before it failed, or its query was edited.
    Skipped,
}

/// The end of a job.
pub(crate) struct Finished {
    wave: u64,
    name: String,
    pub(super) result: Result<(), Fault>,
    pub(super) made: Made,
    pub(super) plans: Plans,
    pub(super) started_at: Time,
    pub(super) took: Duration,
    /// From the start of its wave.
    pub(super) ended_after: Duration,
}

impl Entry {
    pub fn is_requested(&self) -> bool {
        self.request.is_some() || self.orders.span.is_some()
    }

    fn is_over(&self) -> bool {
        !matches!(self.stage, Stage::Queued | Stage::Running)
    }

    fn has_failed(&self) -> bool {
        match &self.stage {
            Stage::Finished(finished) => finished.result.is_err(),
            stage => matches!(stage, Stage::Skipped),
        }
    }
}

impl Wave {
    pub fn pinned(&mut self) -> impl Iterator<Item = &mut Tables> {
        self.entries.iter_mut().map(|entry| &mut entry.inputs).chain([&mut self.tables])
    }

    /// Stops waiting for runs of queries that have since been edited, and for those below them.
    pub fn skip_outdated(&mut self, units: &[Arc<Unit>]) {
        let mut skipped = BTreeSet::new();
        for entry in self.entries.iter_mut().filter(|entry| !entry.is_over()) {
            let is_edited = |unit: &Arc<Unit>| {
                unit.name() == entry.unit.name() && unit.fingerprint != entry.unit.fingerprint
            };
            if units.iter().any(is_edited) || !entry.unit.follows.is_disjoint(&skipped) {
                skipped.insert(entry.unit.name().to_owned());
                entry.stage = Stage::Skipped;
            }
        }
    }

    /// Tells which entries can commit now.
    fn ripeness(&self) -> impl Fn(&Entry) -> bool + use<> {
        let can_swap = self.entries.iter().all(|entry| !entry.swaps || entry.is_over());
        move |entry| entry.is_over() && (can_swap || !entry.swaps)
    }
}

impl Models {
    pub fn start_wave(&mut self, outlook: Outlook, world: &World) -> Result<()> {
        // Runs that were given up leave room for those that are queued.
        (0..self.waves.len()).try_for_each(|index| self.advance(index))?;
        if outlook.due.is_empty() {
            return Ok(());
        }
        let mut entries: Vec<Entry> = Vec::new();
        for due in outlook.due {
            let slot = self.slots.entry(due.unit.name().into()).or_default();
            let mut before =
                entries.iter().filter(|entry| due.unit.follows.contains(entry.unit.name()));
            let is_edited = slot
                .standing
                .built
                .as_ref()
                .is_some_and(|built| built.fingerprint != due.unit.fingerprint);
            slot.new_redo = Default::default();
            let entry = Entry {
                is_awaited: !slot.is_slow && before.clone().all(|entry| entry.is_awaited),
                swaps: is_edited || due.orders.rebuild || before.any(|entry| entry.swaps),
                request: slot.request.take(),
                unit: due.unit,
                orders: due.orders,
                only_if_changed: due.only_if_changed,
                inputs: Tables::new(),
                stage: Stage::Queued,
            };
            entries.push(entry);
        }
        self.next_wave += 1;
        let World { head, tables, keys, .. } = world.clone();
        self.waves.push(Wave {
            id: self.next_wave,
            head,
            tables,
            keys,
            started: Instant::now(),
            entries,
        });
        self.advance(self.waves.len() - 1)
    }

    /// How much longer a tick waits for the newest wave, given `allowance` for the tick's size.
    pub fn wait_left(&self, allowance: Duration) -> Option<Duration> {
        let wave = self.waves.last()?;
        wave.entries.iter().find(|entry| entry.is_awaited && !entry.is_over())?;
        match self.patience {
            Some(patience) => (patience + allowance).checked_sub(wave.started.elapsed()),
            None => Some(Duration::MAX),
        }
    }

    /// Ends the wait for whatever still runs.
    pub fn leave_behind(&mut self) {
        let entries = self.waves.iter_mut().flat_map(|wave| &mut wave.entries);
        entries.for_each(|entry| entry.is_awaited = false);
    }

    pub fn finish(&mut self, mut finished: Box<Finished>) -> Result<()> {
        let Some(index) = self.waves.iter().position(|wave| wave.id == finished.wave) else {
            return Ok(());
        };
        let wave = &mut self.waves[index];
        let is_wanted = |entry: &&mut Entry| entry.unit.name() == finished.name && !entry.is_over();
        if let Some(entry) = wave.entries.iter_mut().find(is_wanted) {
            if finished.result.is_ok() {
                let drafts = finished.made.drafts.iter();
                wave.tables
                    .extend(drafts.map(|draft| (draft.name().to_owned(), draft.table().clone())));
                wave.keys.extend(finished.made.keys.clone());
            }
            // One that the tick waited for to the end was in time, however large the tick.
            finished.ended_after =
                if entry.is_awaited { Duration::ZERO } else { wave.started.elapsed() };
            entry.stage = Stage::Finished(finished);
        }
        self.advance(index)
    }

    pub fn has_results(&self) -> bool {
        self.waves.iter().any(|wave| wave.entries.iter().any(wave.ripeness()))
    }

    pub fn is_idle(&self) -> bool {
        self.waves.is_empty()
    }

    /// The units that run in a wave older than `age`.
    pub fn running_long(&self, age: Duration) -> BTreeSet<&str> {
        let entries = self
            .waves
            .iter()
            .filter(|wave| wave.started.elapsed() > age)
            .flat_map(|wave| &wave.entries);
        entries
            .filter(|entry| matches!(entry.stage, Stage::Running))
            .map(|entry| entry.unit.name())
            .collect()
    }

    /// Removes the entries that can commit, in order.
    pub(super) fn take_ripe(&mut self) -> Vec<Entry> {
        let mut ripe = Vec::new();
        for wave in &mut self.waves {
            let is_ripe = wave.ripeness();
            ripe.extend(wave.entries.extract_if(.., |entry| is_ripe(entry)));
        }
        self.waves.retain(|wave| !wave.entries.is_empty());
        ripe
    }

    /// Starts each entry whose turn has come.
    fn advance(&mut self, index: usize) -> Result<()> {
        let wave = &mut self.waves[index];
        let mut running =
            wave.entries.iter().filter(|entry| matches!(entry.stage, Stage::Running)).count();
        for position in 0..wave.entries.len() {
            let (earlier, [entry, ..]) = wave.entries.split_at_mut(position) else { continue };
            if !matches!(entry.stage, Stage::Queued) {
                continue;
            }
            let unit = entry.unit.clone();
            let mut before =
                earlier.iter().filter(|other| unit.follows.contains(other.unit.name()));
            let slot = &self.slots[unit.name()];
            if before.clone().any(Entry::has_failed) {
                entry.stage = Stage::Skipped;
            } else if !before.all(Entry::is_over) {
                continue;
            } else if entry.only_if_changed && unit.has_seen(&slot.seen, &wave.tables) {
                entry.stage = Stage::Needless;
            } else if running < *MOST_RUNNING {
                running += 1;
                (entry.stage, entry.inputs) = (Stage::Running, unit.inputs_among(&wave.tables));
                let job = Job {
                    context: self.context.clone(),
                    head: wave.head.clone(),
                    previous: slot.standing.clone(),
                    orders: entry.orders,
                    before: slot.seen.clone(),
                    after: entry.inputs.clone(),
                    keys: wave.keys.clone(),
                    plans: slot.plans.clone(),
                    now: self.context.now(),
                    made: Made::default(),
                    unit,
                };
                let (id, events) = (wave.id, self.events.clone());
                threads::spawn("model", move || drop(events.send(Event::Finished(run(job, id)))))?;
            }
        }
        Ok(())
    }
}

fn run(mut job: Job, wave: u64) -> Box<Finished> {
    let started = Instant::now();
    let result = threads::catching(|| job.run()).unwrap_or_else(|panic| Err(panic.into()));
    let Job { unit, made, plans, now, .. } = job;
    let (name, took) = (unit.name().to_owned(), started.elapsed());
    Box::new(Finished { wave, name, result, made, plans, started_at: now, took, ended_after: took })
}
