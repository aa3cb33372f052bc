//! One source's queue, and what it comes to in a tick.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::datatypes::{Schema, SchemaRef};
use chrono::{DateTime, Utc};
use lakefeed_lake::{Draft, Lake, Snapshot, StateChange, Table};
use lakefeed_project::SourceSettings;
use lakefeed_sources::{Checkpoint, Delivery, SourceState};

use crate::columns::own_fields;
use crate::letters::each_letter;
use crate::memo::{
    HOLDS, LAGGING, SOURCES, SourceMemo, TABLES, load, source_namespace, source_state, store,
};
use crate::table::Tick;
use crate::transaction::{Setup, Transaction};
use crate::{Letters, Stamp, SystemRows};

/// The lane of what people ask for, which no feed has.
const COMMAND_LANE: u64 = u64::MAX;

/// A topic may start with a few messages that are unlike the rest.
const STRAY_MESSAGES: usize = 20;

/// Turns one source's deliveries into drafts. Its calls block.
pub struct Ingest {
    name: Arc<str>,
    lake: Lake,
    setup: Setup,
    /// The table of a source that has only one.
    only_table: Option<String>,
    queue: VecDeque<(u64, Item)>,
    /// By lane, the transactions that have had no checkpoint yet.
    staged: HashMap<u64, Transaction>,
    next_ticket: u64,
    clock: Stamp,
    /// Whether the queue has something that could be applied now.
    can_advance: bool,
    /// Whether the stored tables have yet to meet new settings or models.
    is_unsettled: bool,
}

enum Item {
    Delivery { ticket: u64, delivery: Delivery, replayed: Option<Letters> },
    Close,
    Accept(String),
}

/// What a tick did to one table.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    /// The records that were decoded.
    pub received: u64,
    pub added: u64,
    pub removed: u64,
    /// The records that lost to the row which their key had, under `keep`.
    pub repeats: u64,
    pub rejected: u64,
}

/// One source's part of a commit. It must be committed before the next is prepared.
#[derive(Debug, Default)]
pub struct Prepared {
    pub drafts: Vec<Draft>,
    pub state: Vec<StateChange>,
    pub ranges: BTreeMap<String, (String, String)>,
    pub counts: BTreeMap<String, Counts>,
    /// For each table worked on, the columns that are certain to be unique together, if any.
    pub keys: BTreeMap<String, Vec<String>>,
    /// The tables whose dependants are held from this tick on, or with `None` released.
    pub holds: BTreeMap<String, Option<String>>,
    /// See [`Checkpoint::lagging`].
    pub lagging: BTreeMap<String, bool>,
    /// The deliveries that have left the queue, staged ones included.
    pub applied: Vec<u64>,
    /// The deliveries that are durable once this commits.
    pub finished: Vec<u64>,
    /// The staged deliveries whose lane closed without a checkpoint.
    pub abandoned: Vec<u64>,
    /// The tables in which a replacement ended.
    pub replaced: BTreeSet<String>,
    /// For [`crate::system_drafts`].
    pub notes: SystemRows,
}

impl Prepared {
    /// Whether there is nothing to commit. Deliveries may have finished all the same.
    pub fn is_empty(&self) -> bool {
        self.drafts.is_empty() && self.state.is_empty() && self.notes.is_empty()
    }
}

impl Item {
    fn tables(&self) -> impl Iterator<Item = &str> {
        let (delivery, accepted) = match self {
            Self::Delivery { delivery, .. } => (Some(delivery), None),
            Self::Accept(table) => (None, Some(table)),
            Self::Close => (None, None),
        };
        let changed = delivery.into_iter().flat_map(|d| &d.changes).map(|change| &change.table);
        let rejected = delivery.into_iter().flat_map(|d| &d.dead_letters).flat_map(|l| &l.table);
        changed.chain(rejected).chain(accepted).map(String::as_str)
    }
}

impl Ingest {
    pub fn new(name: &str, settings: &SourceSettings, lake: &Lake) -> Self {
        let tables = settings.tables(name);
        let only_table = tables.first().filter(|table| tables.len() == 1 && !table.contains('*'));
        Self {
            name: name.into(),
            lake: lake.clone(),
            setup: Setup { settings: settings.clone(), readers: BTreeMap::new() },
            only_table: only_table.cloned(),
            queue: VecDeque::new(),
            staged: HashMap::new(),
            next_ticket: 0,
            clock: 0,
            can_advance: false,
            is_unsettled: true,
        }
    }

    pub fn start_state(&self, snapshot: &Snapshot) -> SourceState {
        source_state(snapshot, &self.name)
    }

    /// The tables that the source has filled.
    pub fn tables<'a>(&self, snapshot: &'a Snapshot) -> Vec<&'a Table> {
        let memos = snapshot.state(TABLES).iter();
        let own = memos.filter(|(_, memo)| memo["source"].as_str() == Some(&self.name));
        own.filter_map(|(table, _)| snapshot.table(table)).collect()
    }

    /// Its tables' columns without `_ingested_at`.
    pub fn schemas(&self, snapshot: &Snapshot) -> BTreeMap<String, SchemaRef> {
        let schema = |table: &Table| Arc::new(Schema::new(own_fields(table.schema())));
        self.tables(snapshot)
            .into_iter()
            .map(|table| (table.name().into(), schema(table)))
            .collect()
    }

    /// For the drift guard: by table, the columns that each model reads.
    pub fn set_readers(&mut self, readers: BTreeMap<String, Vec<BTreeSet<String>>>) {
        let readers = readers.into_iter().map(|(table, columns)| (table, columns.into())).collect();
        self.is_unsettled |= self.setup.readers != readers;
        self.setup.readers = readers;
    }

    /// Queues a delivery, and gives the ticket by which [`Prepared`] names it.
    pub fn push(&mut self, lane: u64, delivery: Delivery) -> u64 {
        self.push_delivery(lane, delivery, None)
    }

    /// Queues what became of dead letters. They go in the commit that adds their rows.
    pub fn push_replay(&mut self, group: Letters, mut delivery: Delivery) -> u64 {
        delivery.checkpoint.get_or_insert_with(Checkpoint::default).ranges.clear();
        self.push_delivery(COMMAND_LANE, delivery, Some(group))
    }

    pub fn discard_letters(&mut self, group: Letters) -> u64 {
        self.push_replay(group, Delivery::default())
    }

    /// Releases the dependants of a table.
    pub fn accept(&mut self, table: &str) {
        self.enqueue(COMMAND_LANE, Item::Accept(table.into()));
    }

    /// Voids what the lane leaves without a checkpoint.
    pub fn close(&mut self, lane: u64) {
        self.enqueue(lane, Item::Close);
    }

    /// Forgets everything that is queued or staged.
    pub fn discard(&mut self) {
        self.queue.clear();
        self.staged.clear();
        self.can_advance = false;
    }

    pub fn has_work(&self) -> bool {
        self.can_advance || self.is_unsettled
    }

    fn push_delivery(
        &mut self,
        lane: u64,
        mut delivery: Delivery,
        replayed: Option<Letters>,
    ) -> u64 {
        for letter in delivery.dead_letters.iter_mut().filter(|letter| letter.table.is_none()) {
            letter.table.clone_from(&self.only_table);
        }
        self.next_ticket += 1;
        self.enqueue(lane, Item::Delivery { ticket: self.next_ticket, delivery, replayed });
        self.next_ticket
    }

    fn enqueue(&mut self, lane: u64, item: Item) {
        self.queue.push_back((lane, item));
        self.can_advance = true;
    }

    /// Applies the queue as far as it can before a commit. An error discards all that the source
    /// has not committed.
    pub fn prepare(&mut self, head: &Snapshot, now: DateTime<Utc>) -> Result<Prepared> {
        let prepared = self.try_prepare(head, now);
        if prepared.is_err() {
            self.discard();
        }
        prepared
    }

    fn try_prepare(&mut self, head: &Snapshot, now: DateTime<Utc>) -> Result<Prepared> {
        let (lake, source) = (self.lake.clone(), self.name.clone());
        let memo: SourceMemo = load(head, SOURCES, &source)?;
        let is_database = self.setup.settings.decoding().is_none();
        let mut tick = Tick {
            lake: &lake,
            head,
            source: &source,
            is_database,
            keyless_limit: match self.setup.settings {
                // The sender is told of each rejected record, and has no log to wait in.
                SourceSettings::Http(_) => usize::MAX,
                SourceSettings::Kafka(_) => STRAY_MESSAGES,
                _ => 1,
            },
            clock: now.timestamp_micros().max(memo.clock.max(self.clock) + 1),
            has_letters: memo.has_letters,
        };
        let (mut ready, mut prepared) = (Transaction::default(), Prepared::default());
        if std::mem::take(&mut self.is_unsettled) {
            // In a commit of their own, as staged work must start from committed tables.
            self.open_stored(&mut tick, &mut ready, |_| true)?;
            self.finish(&mut tick, std::mem::take(&mut ready), &mut prepared)?;
        }
        if prepared.is_empty() {
            self.advance(&mut tick, &mut ready, &mut prepared)?;
            self.finish(&mut tick, ready, &mut prepared)?;
        }
        self.clock = tick.clock;
        if !prepared.is_empty() {
            let memo = SourceMemo { clock: tick.clock, has_letters: tick.has_letters };
            prepared.state.extend(store(head, SOURCES, &source, memo)?);
        }
        Ok(prepared)
    }

    fn open_stored(
        &self,
        tick: &mut Tick,
        ready: &mut Transaction,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<()> {
        for name in self.tables(tick.head).into_iter().map(Table::name) {
            if is_wanted(name) && self.stager_of(name).is_none() {
                ready.table(tick, &self.setup, name)?;
            }
        }
        Ok(())
    }

    /// The lane whose open transaction has changed the table.
    pub fn stager_of(&self, table: &str) -> Option<u64> {
        self.staged
            .iter()
            .find(|(_, staged)| staged.tables.contains_key(table))
            .map(|(lane, _)| *lane)
    }

    fn advance(
        &mut self,
        tick: &mut Tick,
        ready: &mut Transaction,
        into: &mut Prepared,
    ) -> Result<()> {
        let (mut waiting, mut waiting_lanes) = (VecDeque::new(), HashSet::new());
        self.can_advance = false;
        while let Some((lane, item)) = self.queue.pop_front() {
            let is_taken = |table| self.stager_of(table).is_some_and(|stager| stager != lane);
            if waiting_lanes.contains(&lane)
                || !self.staged.is_empty() && item.tables().any(is_taken)
            {
                waiting_lanes.insert(lane);
                waiting.push_back((lane, item));
                continue;
            }
            let stages = self.staged.contains_key(&lane)
                || matches!(&item, Item::Delivery { delivery, .. } if delivery.checkpoint.is_none());
            if stages && item.tables().any(|table| ready.tables.contains_key(table)) {
                // It must build on what this tick commits.
                self.queue.push_front((lane, item));
                self.can_advance = true;
                break;
            }
            let staged_lanes = self.staged.len();
            self.apply(tick, lane, item, stages, ready, into)?;
            if self.staged.len() < staged_lanes {
                // Those that waited for this lane's tables come before all that follows.
                waiting_lanes.clear();
                waiting.drain(..).rev().for_each(|item| self.queue.push_front(item));
            }
        }
        waiting.into_iter().rev().for_each(|item| self.queue.push_front(item));
        Ok(())
    }

    fn apply(
        &mut self,
        tick: &mut Tick,
        lane: u64,
        item: Item,
        stages: bool,
        ready: &mut Transaction,
        into: &mut Prepared,
    ) -> Result<()> {
        match item {
            Item::Close => {
                into.abandoned.extend(self.staged.remove(&lane).into_iter().flat_map(|t| t.tickets))
            }
            Item::Accept(table) => {
                if tick.head.state(HOLDS).contains_key(&table) && self.owns(tick.head, &table) {
                    ready.table(tick, &self.setup, &table)?.memo.guard.accept();
                }
            }
            Item::Delivery { ticket, delivery, replayed } => {
                let ends = delivery.checkpoint.is_some();
                let transaction =
                    if stages { self.staged.entry(lane).or_default() } else { &mut *ready };
                transaction.apply(tick, &self.setup, delivery, replayed.as_ref())?;
                transaction.tickets.push(ticket);
                transaction
                    .removed_letters
                    .extend(replayed.into_iter().flat_map(|group| group.ids));
                into.applied.push(ticket);
                if ends && let Some(staged) = self.staged.remove(&lane) {
                    ready.absorb(staged);
                }
            }
        }
        Ok(())
    }

    fn owns(&self, head: &Snapshot, table: &str) -> bool {
        self.tables(head).iter().any(|own| own.name() == table)
    }

    fn finish(&self, tick: &mut Tick, mut ready: Transaction, into: &mut Prepared) -> Result<()> {
        let (head, had_letters) =
            (tick.head, load::<SourceMemo>(tick.head, SOURCES, &self.name)?.has_letters);
        let mut removed = ready.removed_letters();
        if !removed.is_empty() {
            self.open_stored(tick, &mut ready, |table| head.state(HOLDS).contains_key(table))?;
        }
        let mut voided = HashSet::new();
        for (name, work) in &mut ready.tables {
            work.settle(tick).with_context(|| format!("cannot write to {name}"))?;
            voided.extend(work.voided.drain(..).map(|origin| (Some(name.clone()), origin)));
        }

        if had_letters && !(removed.is_empty() && voided.is_empty()) {
            let (mut gone, mut left) = (Vec::new(), HashMap::<_, Vec<Stamp>>::new());
            each_letter(head, &self.name, |id, letter| {
                let table = letter.record.table;
                let is_void = voided.contains(&(table.clone(), None))
                    || voided.contains(&(table.clone(), letter.record.origin));
                match is_void || removed.contains(id) {
                    true => gone.push(id),
                    false => left.entry(table).or_default().push(letter.stamp),
                }
            })?;
            removed = gone.into_iter().collect();
            tick.has_letters =
                !(left.is_empty() && ready.letters.is_empty() && self.staged.is_empty());
            for (name, work) in &mut ready.tables {
                let mut stamps = left.remove(&Some(name.clone())).unwrap_or_default();
                stamps.extend(work.letters.iter().map(|letter| letter.stamp));
                tick.has_letters |= !stamps.is_empty();
                work.memo.guard.letters_settled(&stamps);
            }
        }

        for (name, work) in ready.tables {
            work.finish(tick, into).with_context(|| format!("cannot write to {name}"))?;
        }
        tick.has_letters |= !into.notes.letters.is_empty() || !ready.letters.is_empty();
        into.notes.letters.extend(ready.letters);
        into.notes.removed_letters = removed;
        let namespace = source_namespace(&self.name);
        for (key, value) in ready.checkpoint.state {
            into.state.extend(store(head, &namespace, &key, value)?);
        }
        for (table, &lags) in &ready.checkpoint.lagging {
            into.state.extend(store(head, LAGGING, table, lags.then_some(true))?);
        }
        into.lagging = ready.checkpoint.lagging;
        (into.ranges, into.finished) = (ready.checkpoint.ranges, ready.tickets);
        Ok(())
    }
}
