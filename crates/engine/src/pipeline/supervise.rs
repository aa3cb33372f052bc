//! Runs one source, restarts it, and queues what it delivers.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::Result;
use arrow::array::RecordBatch;
use lakefeed_ingest::{Ingest, Prepared};
use lakefeed_lake::Snapshot;
use lakefeed_project::SourceSettings;
use lakefeed_sources::{Action, Delivery, Feed, Inbox, Message, Source, SourceError, Start};
use tokio::sync::{mpsc, oneshot};

use super::Event;
use crate::live::{Live, SourceState};
use crate::setup::Context;
use crate::stored::RESYNCS;
use crate::threads;

/// With `--once` nobody watches, so a source that keeps failing ends the run.
const ATTEMPTS_ONCE: u32 = 4;
const FIRST_BACK_OFF: Duration = Duration::from_millis(250);
/// A run that lasted this long was healthy, and the next back-off starts small again.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(15);
/// How long a tick waits for the next delivery of a bulk load, after a full one and a small one.
const BULK_GAP: Duration = Duration::from_millis(300);
const SMALL_GAP: Duration = Duration::from_millis(10);

pub(crate) enum Signal {
    Message(Message),
    Ended(Result<(), SourceError>),
}

/// A run of [`Source::compare`] in place of the next ordinary one.
pub(crate) struct Comparison {
    pub tables: Vec<String>,
    pub rows: mpsc::Sender<(String, RecordBatch)>,
    pub outcome: oneshot::Sender<Result<(), SourceError>>,
}

enum Phase {
    Idle,
    Starts(Instant),
    /// Dropping the sender stops the source.
    Running {
        since: Instant,
        stop: Option<oneshot::Sender<()>>,
    },
    /// What it delivered before its end is still being applied.
    Ending {
        since: Instant,
        result: Result<(), SourceError>,
        halted: bool,
    },
}

pub(crate) struct Supervised {
    pub name: String,
    pub ingest: Ingest,
    /// Keeps it from starting.
    pub is_parked: bool,
    /// Whether it runs at all, and then whether only to its present end.
    pub once: Option<bool>,
    /// How many it has delivered since the process started.
    pub records: u64,
    /// A command has given it work.
    is_asked: bool,
    index: usize,
    context: Arc<Context>,
    live: Arc<Live>,
    source: Arc<dyn Source>,
    /// Its clients send records and wait, so it has no position to go back to.
    is_pushed: bool,
    phase: Phase,
    failures: u32,
    comparison: Option<Comparison>,
    compared: Option<oneshot::Sender<Result<(), SourceError>>>,
    queue: VecDeque<Signal>,
    /// By ticket, the size of each delivery that is taken but not applied.
    unapplied: BTreeMap<u64, usize>,
    replies: HashMap<u64, oneshot::Sender<Result<u64, String>>>,
    /// Tables that are loaded once the deliveries up to a ticket are applied.
    loading: Vec<(u64, Vec<String>)>,
    /// The tables that have reached the source's present end in this run.
    caught_up: BTreeSet<String>,
    /// After an error, this many deliveries get a tick each, so that the good ones land.
    singles: usize,
    /// Why what it delivers is refused until it has started again.
    refusal: Option<String>,
    /// How long this tick should wait for more, if it has taken anything.
    gap: Option<Duration>,
}

impl Supervised {
    pub fn all(context: &Arc<Context>, live: &Arc<Live>, once: Option<bool>) -> Vec<Self> {
        let settings = context.project.settings.sources.iter();
        let given = settings
            .filter_map(|(name, settings)| Some((name, settings, context.sources.get(name)?)));
        let supervise = |(index, (name, settings, source)): (
            usize,
            (&String, &SourceSettings, &Arc<dyn Source>),
        )| Self {
            name: name.clone(),
            ingest: Ingest::new(name, settings, &context.lake),
            is_parked: false,
            once,
            records: 0,
            is_asked: false,
            index,
            context: context.clone(),
            live: live.clone(),
            source: source.clone(),
            is_pushed: matches!(settings, SourceSettings::Http(_)),
            phase: Phase::Starts(Instant::now()),
            failures: 0,
            comparison: None,
            compared: None,
            queue: VecDeque::new(),
            unapplied: BTreeMap::new(),
            replies: HashMap::new(),
            loading: Vec::new(),
            caught_up: BTreeSet::new(),
            singles: 0,
            refusal: None,
            gap: None,
        };
        given.enumerate().map(supervise).collect()
    }

    /// Stops it after what it has delivered. Unless parked, it then starts from what is committed.
    pub fn restart(&mut self) {
        self.failures = 0;
        self.live
            .update_source(&self.name, |status| (status.error, status.progress) = (None, None));
        match &mut self.phase {
            Phase::Running { stop, .. } => *stop = None,
            Phase::Ending { halted, .. } => *halted = true,
            phase => *phase = Phase::Starts(Instant::now()),
        }
    }

    pub fn compare(&mut self, comparison: Comparison) {
        self.comparison = Some(comparison);
        self.restart();
    }

    /// Whether it neither runs nor will by itself.
    pub fn is_at_rest(&self) -> bool {
        match self.phase {
            Phase::Idle => true,
            Phase::Starts(_) => !self.may_start(),
            _ => false,
        }
    }

    /// Whether the table may lack records that the source already had when it started.
    pub fn is_catching_up(&self, table: &str) -> bool {
        match self.once {
            Some(false) => !self.caught_up.contains(table),
            Some(true) => !matches!(self.phase, Phase::Idle) || self.failures > 0,
            None => true,
        }
    }

    pub fn has_started(&self) -> bool {
        !matches!(self.phase, Phase::Starts(_)) || self.failures > 0 || !self.may_start()
    }

    /// Whether it has reached its present end since it last started.
    pub fn has_caught_up(&self) -> bool {
        !self.caught_up.is_empty() || (matches!(self.phase, Phase::Idle) && self.failures == 0)
    }

    pub fn is_loading(&self) -> bool {
        matches!(self.phase, Phase::Running { .. }) && self.caught_up.is_empty() && self.records > 0
    }

    pub fn ask(&mut self) {
        self.is_asked = true;
    }

    pub fn is_asked(&self) -> bool {
        self.is_asked
    }

    pub fn receive(&mut self, signal: Signal) {
        self.queue.push_back(signal);
    }

    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    fn may_start(&self) -> bool {
        self.comparison.is_some() || (self.once.is_some() && !self.is_parked)
    }

    /// Starts or winds up a run as is due, and says how long until it is next due.
    pub fn tend(&mut self, head: &Snapshot, events: &Sender<Event>) -> Result<Option<Duration>> {
        if matches!(self.phase, Phase::Ending { .. }) && !self.ingest.has_work() {
            self.wind_up();
        }
        match self.phase {
            // Changed settings are applied to its tables first.
            Phase::Starts(time) if self.may_start() && !self.ingest.has_work() => {
                let wait = time.checked_duration_since(Instant::now());
                if wait.is_none() {
                    self.start(head, events.clone())?;
                }
                Ok(wait)
            }
            _ => Ok(None),
        }
    }

    fn start(&mut self, head: &Snapshot, events: Sender<Event>) -> Result<()> {
        let start = Start {
            once: self.once != Some(false),
            ..start(&self.context, &self.name, &self.ingest, head)?
        };
        let (feed, Inbox { mut messages, progress }) = Feed::channel(queue_bytes(&self.context));
        let (source, index) = (self.source.clone(), self.index);
        let mut run = match self.comparison.take() {
            Some(Comparison { tables, rows, outcome }) => {
                self.compared = Some(outcome);
                self.context
                    .runtime
                    .spawn(async move { source.compare(start, feed, tables, rows).await })
            }
            None => self.context.runtime.spawn(async move { source.run(start, feed).await }),
        };
        let (stop, mut stopped) = oneshot::channel::<()>();
        self.context.runtime.spawn(async move {
            let send = |signal| drop(events.send(Event::Source { index, signal }));
            let ended = loop {
                tokio::select! {
                    Some(message) = messages.recv() => send(Signal::Message(message)),
                    ended = &mut run => break ended,
                    _ = &mut stopped => {
                        run.abort();
                        break run.await;
                    }
                }
            };
            messages.close();
            while let Ok(message) = messages.try_recv() {
                send(Signal::Message(message));
            }
            send(Signal::Ended(
                ended.unwrap_or_else(|error| Err(anyhow::Error::from(error).into())),
            ));
        });
        self.live.update_source(&self.name, |status| {
            status.progress = Some(progress);
            if self.failures == 0 {
                (status.state, status.error) = (SourceState::Running, None);
            }
        });
        self.phase = Phase::Running { since: Instant::now(), stop: Some(stop) };
        Ok(())
    }

    fn wind_up(&mut self) {
        let Phase::Ending { since, result, halted } =
            std::mem::replace(&mut self.phase, Phase::Idle)
        else {
            return;
        };
        let refusal = self.refusal.take();
        self.refuse("the source was restarted");
        self.caught_up.clear();
        let result = match (self.compared.take(), refusal) {
            (Some(outcome), refusal) => {
                outcome
                    .send(refusal.map_or(result, |reason| Err(anyhow::anyhow!(reason).into())))
                    .ok();
                return self.phase = Phase::Starts(Instant::now());
            }
            (None, Some(reason)) => Err(anyhow::anyhow!(reason).into()),
            (None, None) if halted => return self.phase = Phase::Starts(Instant::now()),
            (None, None) => result,
        };
        let Err(error) = result else {
            self.failures = 0;
            return self.show(SourceState::Finished, None);
        };
        self.failures = if since.elapsed() > LONGEST_BACK_OFF && self.once == Some(false) {
            1
        } else {
            self.failures + 1
        };
        let gives_up =
            self.once == Some(true) && self.failures >= ATTEMPTS_ONCE && self.singles == 0;
        if gives_up || matches!(error, SourceError::NeedsPerson { .. }) {
            if self.once == Some(false) {
                tracing::error!("the source {} has stopped: {error}", self.name);
            }
            return self.show(SourceState::Failed, Some(error.to_string()));
        }
        let wait = (FIRST_BACK_OFF * (1 << (self.failures - 1).min(10))).min(LONGEST_BACK_OFF);
        tracing::warn!("the source {} failed, and starts again in {wait:?}: {error}", self.name);
        self.show(SourceState::Retrying, Some(error.to_string()));
        self.phase = Phase::Starts(Instant::now() + wait);
    }

    fn show(&self, state: SourceState, error: Option<String>) {
        self.live.update_source(&self.name, |status| (status.state, status.error) = (state, error));
    }

    /// Moves what is queued into the tick, up to `budget` bytes. Says whether more would fit.
    pub fn take(&mut self, budget: usize) -> bool {
        let mut bytes: usize = self.unapplied.values().sum();
        loop {
            // What waits for another lane must not keep that lane out.
            let is_full = (bytes >= budget || (self.singles > 0 && !self.unapplied.is_empty()))
                && self.ingest.has_work();
            let Some(signal) = self.queue.pop_front_if(|_| !is_full) else { return !is_full };
            match signal {
                Signal::Message(Message::Delivery { reply, .. }) if self.refusal.is_some() => {
                    reply.send(Err(self.refusal.clone().unwrap_or_default())).ok();
                }
                // Its room is given back here, so the source reads ahead while the tick works.
                Signal::Message(Message::Delivery { lane, delivery, reply, room: _ }) => {
                    let size = delivery.bytes();
                    let is_large = size >= delivery_bytes(&self.context) / 4;
                    self.gap = Some(match () {
                        () if self.is_pushed => Duration::ZERO,
                        () if is_large => BULK_GAP,
                        () if self.once == Some(true) || self.caught_up.is_empty() => SMALL_GAP,
                        () => Duration::ZERO,
                    });
                    self.records += records(&delivery);
                    let ticket = self.ingest.push(lane, delivery);
                    self.unapplied.insert(ticket, size);
                    self.replies.insert(ticket, reply);
                    bytes += size;
                }
                Signal::Message(Message::Loaded(tables)) if self.refusal.is_none() => {
                    self.loading
                        .push((self.unapplied.keys().next_back().copied().unwrap_or(0), tables));
                    self.gap = self.gap.map(|_| Duration::ZERO);
                }
                Signal::Message(Message::Loaded(_)) => {}
                Signal::Message(Message::Closed { lane }) => self.ingest.close(lane),
                Signal::Ended(result) => {
                    if let Phase::Running { since, stop } = &self.phase {
                        self.phase =
                            Phase::Ending { since: *since, result, halted: stop.is_none() };
                    }
                    self.gap = None;
                }
            }
        }
    }

    pub fn gap(&self) -> Option<Duration> {
        self.gap
    }

    /// Applies what was taken. Gives the result, and the tables that it brings to the present.
    pub fn prepare(&mut self, head: &Snapshot) -> (Prepared, Vec<String>) {
        self.gap = None;
        let now = self.context.now();
        let result = match self.ingest.has_work() {
            true => threads::catching(|| self.ingest.prepare(head, now)).flatten(),
            false => Ok(Prepared::default()),
        };
        let prepared = result.unwrap_or_else(|error| {
            self.fail(format!("{error:#}"));
            Prepared::default()
        });
        self.singles = self.singles.saturating_sub(prepared.applied.len());
        for ticket in &prepared.applied {
            self.unapplied.remove(ticket);
        }
        let first_left = self.unapplied.keys().next().copied().unwrap_or(u64::MAX);
        let loaded: Vec<_> = self
            .loading
            .extract_if(.., |(last, _)| *last < first_left)
            .flat_map(|(_, tables)| tables)
            .collect();
        self.caught_up.extend(loaded.iter().cloned());
        if self.failures > 0 && !loaded.is_empty() {
            self.show(SourceState::Running, None);
        }
        (prepared, loaded)
    }

    fn fail(&mut self, reason: String) {
        self.singles = if self.unapplied.len() > 1 { self.replies.len() } else { 0 };
        self.refuse(&reason);
        match &mut self.phase {
            Phase::Running { .. } if self.is_pushed && self.once == Some(false) => {
                self.singles = 0;
                return tracing::warn!("the source {} was refused: {reason}", self.name);
            }
            Phase::Running { stop, .. } => *stop = None,
            Phase::Ending { .. } => {}
            _ => {
                tracing::error!("the source {} has stopped: {reason}", self.name);
                (self.phase, self.failures, self.comparison) = (Phase::Idle, 1, None);
                return self.show(SourceState::Failed, Some(reason));
            }
        }
        self.refusal = Some(reason);
    }

    fn refuse(&mut self, reason: &str) {
        self.ingest.discard();
        self.unapplied.clear();
        self.loading.clear();
        self.replies.drain().for_each(|(_, reply)| drop(reply.send(Err(reason.into()))));
    }

    /// Tells the source what became of its deliveries.
    pub fn answer(&mut self, finished: &[u64], abandoned: &[u64], snapshot: u64) {
        let finished = finished.iter().map(|ticket| (ticket, Ok(snapshot)));
        let abandoned = abandoned.iter().map(|ticket| (ticket, Err("it had no checkpoint".into())));
        for (ticket, answer) in finished.chain(abandoned) {
            self.replies.remove(ticket).map(|reply| reply.send(answer));
        }
    }
}

/// What a source starts from.
pub(crate) fn start(
    context: &Context,
    name: &str,
    ingest: &Ingest,
    head: &Snapshot,
) -> Result<Start> {
    let resyncs = RESYNCS.all(head)?.into_iter();
    Ok(Start {
        lake_id: head.lake_id().to_string(),
        state: ingest.start_state(head),
        schemas: ingest.schemas(head),
        resync: resyncs.filter(|(_, source)| source == name).map(|(table, _)| table).collect(),
        once: true,
        delivery_bytes: delivery_bytes(context),
    })
}

/// Together the queues hold about two ticks.
fn queue_bytes(context: &Context) -> usize {
    (2 * context.tick_bytes() / context.sources.len().max(2)).max(1 << 20)
}

fn delivery_bytes(context: &Context) -> usize {
    (queue_bytes(context) / 4).min(16 << 20)
}

fn records(delivery: &Delivery) -> u64 {
    let rows = delivery.changes.iter().map(|change| match &change.action {
        Action::Rows { records, .. } => records.rows.num_rows(),
        _ => 0,
    });
    (rows.sum::<usize>() + delivery.dead_letters.len()) as u64
}
