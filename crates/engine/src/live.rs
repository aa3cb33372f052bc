//! What only a running process knows, for `status` and the metrics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use lakefeed_ingest::Counts;
use lakefeed_lake::Snapshot;
use lakefeed_sources::Progress;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use crate::calendar::Time;
use crate::sinks::SinkStatus;
use crate::upkeep::Latencies;

const REMEMBERED_TIMES: usize = 1 << 16;

pub(crate) struct Live {
    head: RwLock<Arc<Snapshot>>,
    pub numbers: watch::Sender<u64>,
    pub is_ready: AtomicBool,
    pub sources: Mutex<BTreeMap<String, SourceStatus>>,
    pub sinks: Mutex<BTreeMap<String, SinkStatus>>,
    pub totals: Mutex<Totals>,
    pub latencies: Mutex<Latencies>,
    /// When some snapshots were made, since reading that from the log means a whole object.
    pub times: Mutex<BTreeMap<u64, Time>>,
}

#[derive(Clone, Default)]
pub(crate) struct SourceStatus {
    pub state: SourceState,
    pub error: Option<String>,
    pub progress: Option<watch::Receiver<Progress>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum SourceState {
    /// No process runs it.
    #[default]
    Idle,
    Running,
    Retrying,
    /// It has reached its end.
    Finished,
    /// It needs a person.
    Failed,
}

/// Since the process started.
#[derive(Clone, Default)]
pub(crate) struct Totals {
    pub ticks: u64,
    pub flushes: u64,
    /// By stage of a tick, and for flushes.
    pub time: BTreeMap<&'static str, Duration>,
    /// By model, how long its last run with something to do took.
    pub refreshes: BTreeMap<String, Duration>,
    /// By source table.
    pub counts: BTreeMap<String, Counts>,
}

impl Live {
    pub fn new(head: Arc<Snapshot>) -> Arc<Self> {
        Arc::new(Self {
            numbers: watch::Sender::new(head.number()),
            head: RwLock::new(head),
            is_ready: AtomicBool::new(false),
            sources: Mutex::default(),
            sinks: Mutex::default(),
            totals: Mutex::default(),
            latencies: Mutex::default(),
            times: Mutex::default(),
        })
    }

    /// The newest snapshot, which is durable.
    pub fn head(&self) -> Arc<Snapshot> {
        self.head.read().clone()
    }

    pub fn publish(&self, snapshot: Arc<Snapshot>) {
        self.remember_time(snapshot.number(), snapshot.created_at());
        let (number, mut head) = (snapshot.number(), self.head.write());
        if number >= head.number() {
            let _older = std::mem::replace(&mut *head, snapshot);
            drop(head);
            self.numbers
                .send_if_modified(|newest| number > std::mem::replace(newest, number.max(*newest)));
        }
    }

    pub fn remember_time(&self, number: u64, time: Time) {
        let mut times = self.times.lock();
        if times.len() >= REMEMBERED_TIMES {
            times.clear();
        }
        times.insert(number, time);
    }

    pub fn source(&self, name: &str) -> SourceStatus {
        self.sources.lock().get(name).cloned().unwrap_or_default()
    }

    pub fn update_source(&self, name: &str, update: impl FnOnce(&mut SourceStatus)) {
        update(self.sources.lock().entry(name.into()).or_default());
    }
}

impl SourceStatus {
    pub fn progress(&self) -> Progress {
        self.progress.as_ref().map(|progress| progress.borrow().clone()).unwrap_or_default()
    }
}

impl SourceState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Running => "running",
            Self::Retrying => "retrying",
            Self::Finished => "finished",
            Self::Failed => "failed",
        }
    }
}

impl Totals {
    pub fn spend(&mut self, stage: &'static str, time: Duration) {
        *self.time.entry(stage).or_default() += time;
    }

    pub fn count(&mut self, table: &str, counts: Counts) {
        let total = self.counts.entry(table.into()).or_default();
        total.received += counts.received;
        total.added += counts.added;
        total.removed += counts.removed;
        total.repeats += counts.repeats;
        total.rejected += counts.rejected;
    }
}
