//! Keeps the models up to date.
//!
//! Each tick starts a wave: the units that its changes reach, run in order on the tables as the
//! tick would leave them. What finishes in time commits with the tick. The rest goes on beside
//! the loop with the same tables, and commits with a later one.

mod check_sql;
mod checks;
mod erasure;
mod harvest;
mod interval;
mod job;
mod outlive;
mod outlook;
mod rehearsal;
mod unit;
mod wave;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::Result;
use lakefeed_lake::{Commit, Draft, Snapshot};
use lakefeed_project::{Model, Project};

pub(crate) use self::erasure::carry_erasure;
pub(crate) use self::harvest::{RUNS_TABLE, runs_batch};
pub(crate) use self::interval::{grid_conflict, next_interval, wait_query};
pub(crate) use self::job::Job;
use self::job::{Orders, Plans};
pub(crate) use self::outlook::Outlook;
pub(crate) use self::rehearsal::Rehearsal;
pub(crate) use self::unit::{Keys, Tables, Unit, continues, digest, hidden_name, same};
pub(crate) use self::wave::Finished;
use self::wave::Wave;
use crate::calendar::{Span, Spans, Time};
use crate::graph::{Definitions, Graph};
use crate::pipeline::Event;
use crate::setup::Context;
use crate::stored::{
    ALL_MODELS, Built, DEFINITIONS, KEYS, LOADED, PAUSES, STANDINGS, Standing, user_tables,
};

/// The lake as a tick would leave it.
#[derive(Clone)]
pub(crate) struct World {
    pub head: Arc<Snapshot>,
    pub tables: Tables,
    pub keys: Keys,
    /// The source tables that have had their first load.
    pub loaded: BTreeSet<String>,
    /// By source table, why its dependants are held.
    pub holds: BTreeMap<String, String>,
    /// By source table, whether it lags behind the other tables of its source.
    pub lagging: BTreeMap<String, bool>,
    pub pause: Option<String>,
}

impl World {
    pub fn of(head: Arc<Snapshot>) -> Result<Self> {
        Ok(Self {
            tables: head.tables().map(|table| (table.name().to_owned(), table.clone())).collect(),
            keys: KEYS.all(&head)?,
            loaded: head.state(LOADED.namespace).keys().cloned().collect(),
            holds: lakefeed_ingest::holds(&head),
            lagging: lakefeed_ingest::lagging(&head),
            pause: PAUSES.get(&head, ALL_MODELS)?,
            head,
        })
    }

    pub fn put(&mut self, draft: Draft, commit: &mut Commit) {
        if draft.is_changed() {
            self.tables.insert(draft.name().into(), draft.table().clone());
            commit.drafts.push(draft);
        }
    }

    pub fn set_key(&mut self, table: String, key: Arc<[String]>, commit: &mut Commit) {
        if self.keys.get(&table) != Some(&key) {
            commit.state.push(KEYS.set(&table, &key));
            self.keys.insert(table, key);
        }
    }
}

pub(crate) struct Models {
    context: Arc<Context>,
    events: Sender<Event>,
    /// The definitions that were applied. Where one is missing, the stored one goes on.
    files: Definitions,
    stored: Definitions,
    /// By model, why its file was not taken, apart from what the graph finds.
    rejected: BTreeMap<String, String>,
    has_applied: bool,
    pub graph: Graph,
    /// The tables that belong to no model, as the units know them.
    base_tables: BTreeSet<String>,
    units: Vec<Arc<Unit>>,
    slots: BTreeMap<String, Slot>,
    waves: Vec<Wave>,
    next_wave: u64,
    /// The units that may run. `None` means all.
    pub selection: Option<BTreeSet<String>>,
    /// `None` waits for every model.
    patience: Option<Duration>,
}

/// What the loop remembers of a unit.
#[derive(Default)]
struct Slot {
    standing: Standing,
    committed: Option<Standing>,
    /// The inputs of its last good run.
    seen: Tables,
    plans: Plans,
    /// Someone wants it run, whether or not anything has changed.
    request: Option<Orders>,
    again_at: Option<Time>,
    /// Its last run took too long for a tick to wait for the next.
    is_slow: bool,
    /// The intervals that were marked after its present run had started.
    new_redo: Spans,
    retry: Option<Retry>,
}

/// Follows a failed run.
struct Retry {
    tried: Tables,
    failures: u32,
    rebuilds: bool,
    not_before: Instant,
    when: RetryWhen,
}

#[derive(Clone, Copy, PartialEq)]
enum RetryWhen {
    InputsChange,
    /// A timed model has attempts left.
    Soon,
    /// It has none, and waits for its next time.
    Later,
}

impl Models {
    /// The stored models, with nothing applied and nothing asked of them.
    pub fn load(
        context: &Arc<Context>,
        events: &Sender<Event>,
        head: &Snapshot,
        patience: Option<Duration>,
    ) -> Result<Self> {
        let mut models = Self {
            context: context.clone(),
            events: events.clone(),
            files: Definitions::new(),
            stored: Definitions::new(),
            rejected: BTreeMap::new(),
            has_applied: false,
            graph: Graph::default(),
            base_tables: BTreeSet::new(),
            units: Vec::new(),
            slots: BTreeMap::new(),
            waves: Vec::new(),
            next_wave: 0,
            selection: None,
            patience,
        };
        models.reload(head)?;
        Ok(models)
    }

    /// Forgets applied files and work in progress, after a commit that went past the models.
    pub fn reload(&mut self, head: &Snapshot) -> Result<()> {
        let mut past = BTreeMap::new();
        let mut slot = |standing: Standing| {
            let inputs = standing.built.iter().flat_map(|built| &built.inputs);
            let seen = inputs.filter_map(|name| {
                let snapshot = match standing.inputs_at.get(name) {
                    // Without that snapshot the model runs in full.
                    Some(number) => past
                        .entry(*number)
                        .or_insert_with(|| self.context.lake.at(*number).ok())
                        .as_ref()?,
                    None => head,
                };
                Some((name.clone(), snapshot.table(name)?.clone()))
            });
            Slot {
                seen: seen.collect(),
                committed: Some(standing.clone()),
                standing,
                ..Slot::default()
            }
        };
        self.slots = STANDINGS
            .all(head)?
            .into_iter()
            .map(|(name, standing)| (name, slot(standing)))
            .collect();
        self.stored = DEFINITIONS.all(head)?;
        (self.files, self.rejected, self.waves, self.units) = Default::default();
        self.base_tables = base_tables(head, &self.stored);
        self.link();
        Ok(())
    }

    /// Takes the project's files as the definitions to build.
    pub fn apply(&mut self, project: &Project) {
        (self.files, self.has_applied) = (files(project), true);
        self.rejected = project
            .broken_models
            .iter()
            .map(|broken| (broken.name.clone(), broken.error.to_string()))
            .collect();
        self.link();
    }

    /// Takes one model's file.
    pub fn apply_one(&mut self, model: Arc<Model>) {
        self.rejected.remove(&model.name);
        self.files.insert(model.name.clone(), model);
        self.link();
    }

    pub fn is_applied(&self, model: &str) -> bool {
        self.files.contains_key(model)
    }

    pub fn names(&self) -> Vec<String> {
        self.units.iter().map(|unit| unit.name().to_owned()).collect()
    }

    /// Rebuilds the graph, and asks for a run of each unit that is new or changed.
    fn link(&mut self) {
        self.graph =
            Graph::new(&self.context.project, &self.files, &self.stored, &self.base_tables);
        let units = Unit::all(&self.context, &self.graph, self.base_tables.iter());
        for unit in &units {
            let slot = self.slots.entry(unit.name().into()).or_default();
            if !self.units.contains(unit) {
                slot.request.get_or_insert_default();
            }
        }
        for wave in &mut self.waves {
            wave.skip_outdated(&units);
        }
        self.units = units;
    }

    /// Takes note of tables that a tick creates.
    pub fn meet<'a>(&mut self, tables: impl Iterator<Item = &'a str>) {
        let known = self.base_tables.len();
        self.base_tables.extend(tables.filter(|name| !name.starts_with('_')).map(str::to_owned));
        if self.base_tables.len() > known {
            self.link();
        }
    }

    /// Takes note of a dropped table, which nothing reads.
    pub fn forget(&mut self, name: &str) {
        self.waves
            .iter_mut()
            .for_each(|wave| wave.entries.retain(|entry| entry.unit.name() != name));
        self.waves.retain(|wave| !wave.entries.is_empty());
        self.files.remove(name);
        self.stored.remove(name);
        self.slots.remove(name);
        self.base_tables.remove(name);
        self.link();
    }

    /// By model, why its file was not taken.
    pub fn refusals(&self) -> BTreeMap<String, String> {
        let problems =
            self.graph.problems.iter().map(|(name, problem)| (name.clone(), problem.to_string()));
        problems.chain(self.rejected.clone()).collect()
    }

    /// By table, the columns that each model reads of it. A held model cannot run, so what counts
    /// for one that was edited is what its new text would read.
    pub fn readers(&self, head: &Snapshot) -> BTreeMap<String, Vec<BTreeSet<String>>> {
        let built = self
            .slots
            .iter()
            .filter_map(|(name, slot)| Some((name, slot.standing.built.as_ref()?)));
        let is_edited = |name: &str, built: &Built| {
            self.unit(name).is_some_and(|unit| unit.fingerprint != built.fingerprint)
        };
        let is_mending = !lakefeed_ingest::holds(head).is_empty()
            && built.clone().any(|(name, built)| is_edited(name, built));
        let rehearsal =
            is_mending.then(|| Rehearsal::new(&self.context, head, &self.files).ok()).flatten();
        let mut readers = BTreeMap::<_, Vec<_>>::new();
        for (name, built) in built {
            let edited = rehearsal.as_ref().and_then(|rehearsal| rehearsal.compiled(name));
            for (table, columns) in edited.map_or(&built.columns, |model| model.inputs()) {
                readers.entry(table.clone()).or_default().push(columns.clone());
            }
        }
        readers
    }

    pub fn unit(&self, name: &str) -> Option<&Arc<Unit>> {
        self.units.iter().find(|unit| unit.name() == name)
    }

    /// Asks for a run of `table`'s unit, if it has one, and of all below it. Gives their names.
    pub fn request(&mut self, table: &str, orders: impl FnOnce(&mut Orders)) -> Vec<String> {
        let below = self.graph.downstream(table).into_iter().map(str::to_owned);
        let names: Vec<String> =
            self.unit(table).map(|_| table.to_owned()).into_iter().chain(below).collect();
        for name in &names {
            self.slots.entry(name.clone()).or_default().request.get_or_insert_default();
        }
        if let Some(request) = self.slots.get_mut(table).and_then(|slot| slot.request.as_mut()) {
            orders(request);
        }
        names
    }

    pub fn request_all(&mut self) {
        for slot in self.slots.values_mut() {
            slot.request.get_or_insert_default();
        }
    }

    /// Lets no run that is in progress commit. What was asked of each still stands.
    pub fn abandon_runs(&mut self) {
        for entry in self.waves.drain(..).flat_map(|wave| wave.entries) {
            let slot = self.slots.entry(entry.unit.name().into()).or_default();
            slot.request = slot.request.or(entry.request);
        }
    }

    /// Marks intervals of a model to be run again.
    pub fn redo(&mut self, model: &str, span: Span) {
        let slot = self.slots.entry(model.into()).or_default();
        slot.standing.redo.insert(span);
        slot.new_redo.insert(span);
    }

    /// Lets go of versions that the head has too, whose tail a flush may have replaced by files.
    pub fn follow(&mut self, head: &Snapshot) {
        let slots = self.slots.values_mut().map(|slot| &mut slot.seen);
        for table in
            slots.chain(self.waves.iter_mut().flat_map(Wave::pinned)).flat_map(Tables::values_mut)
        {
            if let Some(stored) = head.table(table.name()).filter(|stored| same(table, stored)) {
                *table = stored.clone();
            }
        }
    }
}

pub(crate) fn files(project: &Project) -> Definitions {
    project.models.iter().map(|model| (model.name.clone(), Arc::new(model.clone()))).collect()
}

/// The tables that belong to no model.
pub(crate) fn base_tables(snapshot: &Snapshot, models: &Definitions) -> BTreeSet<String> {
    user_tables(snapshot)
        .map(|table| table.name().to_owned())
        .filter(|name| !models.contains_key(name))
        .collect()
}
