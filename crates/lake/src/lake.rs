//! Opening a lake, and reading its snapshots.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use chrono::{DateTime, Utc};
use rayon::prelude::*;

use crate::clock::{Clock, SystemClock};
use crate::log::{Content, Entry, LOG_FOLDER, Record, log_path};
use crate::scratch::Scratch;
use crate::snapshot::Snapshot;
use crate::storage::Location;

/// How many log objects are fetched at once.
const REPLAY_WAVE: usize = 64;

#[derive(Clone, Debug)]
pub struct LakeOptions {
    pub clock: Arc<dyn Clock>,
    /// The `memory` setting. Indexes and the row cache take a quarter, and then move to disk.
    pub memory_bytes: usize,
    pub cache_folder: PathBuf,
}

impl Default for LakeOptions {
    fn default() -> Self {
        Self {
            clock: Arc::new(SystemClock),
            memory_bytes: 4 << 30,
            cache_folder: std::env::temp_dir(),
        }
    }
}

/// The failures that a caller treats apart; find them with `downcast_ref`.
#[derive(Debug, thiserror::Error)]
pub enum LakeError {
    #[error("there is no lake at {0} yet\nhint: `lakefeed run --once` creates it")]
    Missing(String),
    #[error("another process is writing to the lake at {0}")]
    Busy(String),
    #[error(
        "this lake was copied or moved from {0}, so it can only be read\n\
         hint: `lakefeed adopt` makes it a lake of its own"
    )]
    Copied(String),
    /// Opening a new writer finds out what became of the last commit.
    #[error("this writer has stopped: {0}")]
    Stopped(String),
    #[error("the lake's log is damaged at {0}\nhint: restore that object from a backup")]
    Damaged(String),
}

/// A handle on a lake, cheap to clone. It reads; [`crate::Writer`] writes.
#[derive(Clone)]
pub struct Lake(Arc<Shared>);

struct Shared {
    location: Location,
    options: LakeOptions,
    scratch: Scratch,
}

impl Lake {
    /// Touches no storage.
    pub fn open(location: Location, options: LakeOptions) -> Self {
        let scratch = Scratch::new(options.cache_folder.clone(), options.memory_bytes / 4);
        Self(Arc::new(Shared { location, options, scratch }))
    }

    /// An empty lake that lasts as long as its handles.
    pub fn in_memory() -> Self {
        Self::open(Location::memory(), LakeOptions::default())
    }

    pub fn location(&self) -> &Location {
        &self.0.location
    }

    pub fn clock(&self) -> &Arc<dyn Clock> {
        &self.0.options.clock
    }

    pub(crate) fn scratch(&self) -> &Scratch {
        &self.0.scratch
    }

    /// The most that a draft keeps in memory.
    pub(crate) fn draft_bytes(&self) -> usize {
        (self.0.options.memory_bytes / 16).min(256 << 20)
    }

    /// The numbers of the log's objects, oldest first.
    pub fn numbers(&self) -> Result<Vec<u64>> {
        let objects = self.location().list(LOG_FOLDER)?;
        let numbers = objects.iter().filter_map(|object| object.location.filename()?.parse().ok());
        let mut numbers: Vec<u64> = numbers.collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub(crate) fn newest_number(&self) -> Result<u64> {
        Ok(self.numbers()?.pop().ok_or_else(|| LakeError::Missing(self.location().url.clone()))?)
    }

    pub fn latest(&self) -> Result<Snapshot> {
        self.load(self.newest_number()?)
    }

    pub fn at(&self, number: u64) -> Result<Snapshot> {
        self.record(number)?;
        self.load(number)
    }

    /// The number of the newest snapshot made at or before the time.
    pub fn number_at(&self, time: DateTime<Utc>) -> Result<Option<u64>> {
        let numbers = self.numbers()?;
        let (mut low, mut high) = (0, numbers.len());
        while low < high {
            let middle = (low + high) / 2;
            if self.record(numbers[middle])?.created_at <= time {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Ok(low.checked_sub(1).map(|index| numbers[index]))
    }

    pub fn record(&self, number: u64) -> Result<Record> {
        let entry = self.try_entry(number)?;
        Ok(entry.with_context(|| format!("the lake has no snapshot {number}"))?.header.record)
    }

    /// The records of these snapshots, but for any that have just expired.
    pub fn records(&self, numbers: &[u64]) -> Result<Vec<Record>> {
        let entries = numbers.par_iter().filter_map(|number| self.try_entry(*number).transpose());
        entries.map(|entry| Ok(entry?.header.record)).collect()
    }

    fn try_entry(&self, number: u64) -> Result<Option<Entry>> {
        let bytes = self.location().try_get(&log_path(number))?;
        bytes.map(|bytes| Entry::decode(bytes).with_context(|| self.damaged(number))).transpose()
    }

    pub(crate) fn entry(&self, number: u64) -> Result<Entry> {
        self.try_entry(number)?.context("it is missing").with_context(|| self.damaged(number))
    }

    pub(crate) fn damaged(&self, number: u64) -> LakeError {
        LakeError::Damaged(self.location().url_of(&log_path(number)))
    }

    /// The snapshot that a flush wrote out.
    pub(crate) fn flushed(&self, flush: &Entry) -> Result<Snapshot> {
        let restore = || match &flush.header.content {
            Content::Flush(checkpoint) => Snapshot::restore(self, checkpoint, &flush.body()?),
            Content::Commit { .. } => bail!("it should be a flush"),
        };
        restore().with_context(|| self.damaged(flush.header.record.snapshot_id))
    }

    fn load(&self, number: u64) -> Result<Snapshot> {
        let flush = self.entry(self.entry(number)?.header.flush)?;
        self.advance(self.flushed(&flush)?, number)
    }

    /// Replays the log from after the snapshot up to `number`.
    pub(crate) fn advance(&self, mut snapshot: Snapshot, number: u64) -> Result<Snapshot> {
        let numbers: Vec<u64> = (snapshot.number + 1..=number).collect();
        for wave in numbers.chunks(REPLAY_WAVE) {
            let entries = wave.par_iter().map(|number| self.entry(*number));
            for entry in entries.collect::<Result<Vec<_>>>()? {
                let record = &entry.header.record;
                (snapshot.number, snapshot.created_at) = (record.snapshot_id, record.created_at);
                let Content::Commit { tables, dropped, state } = &entry.header.content else {
                    continue;
                };
                snapshot.tables.retain(|name, _| !dropped.iter().any(|gone| **name == *gone));
                snapshot.change_state(state);
                entry
                    .body()
                    .and_then(|body| {
                        tables.iter().try_for_each(|t| snapshot.replay(self, t, &body))
                    })
                    .with_context(|| self.damaged(record.snapshot_id))?;
            }
        }
        Ok(snapshot)
    }
}

impl std::fmt::Debug for Lake {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.location().url)
    }
}
