//! Starts flushes beside the loop, by time and by the size of the tail.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use lakefeed_lake::LakeError;

use super::{Event, Pipeline};
use crate::calendar::Time;
use crate::threads;
use crate::upkeep::Upkeeper;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Flusher {
    running: Option<(Instant, JoinHandle<()>)>,
    /// When the oldest commit that no flush has taken was seen.
    unflushed_since: Option<Time>,
    /// How long the last flush took.
    took: Duration,
    failed_at: Option<Instant>,
}

impl Flusher {
    pub fn join(&mut self) {
        if let Some((started, thread)) = self.running.take() {
            thread.join().ok();
            self.took = started.elapsed();
        }
    }
}

impl Pipeline {
    /// Whether the tail can take more. If not, sources wait for a flush.
    pub(super) fn has_room(&self) -> bool {
        self.is_stopping || self.world.head.tail_bytes() < 2 * self.context.tail_bytes()
    }

    /// Starts a flush if one is due, and otherwise says how long until one is.
    pub(super) fn flush_when_due(&mut self) -> Result<Option<Duration>> {
        let (flusher, now) = (&mut self.flusher, self.context.now());
        if !self.writer.needs_flush() && flusher.failed_at.is_none() {
            flusher.unflushed_since = None;
            return Ok(None);
        }
        let since = *flusher.unflushed_since.get_or_insert(now);
        if flusher.running.is_some() {
            return Ok(None);
        }
        let period = self.context.project.settings.flush.0;
        let wait = match flusher.failed_at {
            Some(time) => PAUSE_AFTER_FAILURE.saturating_sub(time.elapsed()),
            None if self.world.head.tail_bytes() >= self.context.tail_bytes() => Duration::ZERO,
            // The setting bounds the time until a change is published, not until a flush starts.
            None => {
                (since + (period - flusher.took.min(period / 2)) - now).to_std().unwrap_or_default()
            }
        };
        if !wait.is_zero() {
            return Ok(Some(wait));
        }
        let (writer, events) = (self.writer.clone(), self.sender.clone());
        let thread = threads::spawn("flush", move || {
            events
                .send(Event::Flushed(threads::catching(|| writer.flush().map(drop)).flatten()))
                .ok();
        })?;
        (flusher.running, flusher.unflushed_since) = (Some((Instant::now(), thread)), None);
        Ok(None)
    }

    pub(super) fn flush_ended(&mut self, result: Result<()>) -> Result<()> {
        self.flusher.join();
        self.flusher.failed_at = result.is_err().then(Instant::now);
        let mut totals = self.live.totals.lock();
        totals.flushes += u64::from(result.is_ok());
        totals.spend("flush", self.flusher.took);
        match result {
            Err(error) if matches!(error.downcast_ref(), Some(LakeError::Stopped(_))) => Err(error),
            Err(error) if self.run.as_ref().is_some_and(|run| run.once) => Err(error),
            Err(error) => {
                tracing::error!("cannot flush, so other engines see older data: {error:#}");
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    pub(super) fn flush_at_end(&mut self) -> Result<()> {
        self.upkeeper.iter_mut().for_each(Upkeeper::join);
        self.flusher.join();
        self.writer.flush()?;
        self.follow_head()
    }
}
