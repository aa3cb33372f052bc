//! What keeps a lake level over months: compaction, expiry, and the figures that show it.

mod commands;
mod erase;
mod health;
mod pins;
mod retain;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use lakefeed_lake::{Compacted, Effort, Expired, Writer};
use lakefeed_sql::Unavailable;

pub use self::commands::UpkeepCommand;
pub(crate) use self::erase::keep_erased_out;
pub(crate) use self::health::{Latencies, health_batch};
pub(crate) use self::retain::{Aged, outlived_inputs};
use crate::calendar::Time;
use crate::pipeline::Control;
use crate::report::counted;
use crate::setup::Context;
use crate::threads;

/// The time between rounds while the lake changes, and while it does not.
const BUSY_PERIOD: Duration = Duration::from_secs(20);
const IDLE_PERIOD: Duration = Duration::from_secs(1800);
/// Expiry lists the whole lake, so it runs less often.
const EXPIRY_PERIOD: Duration = Duration::from_secs(120);

/// Starts rounds of upkeep beside the loop.
pub(crate) struct Upkeeper {
    context: Arc<Context>,
    control: Control,
    once: bool,
    running: Option<JoinHandle<()>>,
    /// Until the loop has taken all that the round handed it.
    is_busy: Arc<AtomicBool>,
    rounds: u64,
    /// The newest snapshot and the time when the last round started.
    last_round: (u64, Time),
    last_expiry: Option<Time>,
}

impl Upkeeper {
    pub fn new(context: &Arc<Context>, control: &Control, writer: &Writer, once: bool) -> Self {
        Self {
            context: context.clone(),
            control: control.clone(),
            once,
            running: None,
            is_busy: Arc::default(),
            rounds: 0,
            last_round: (writer.head().number(), context.now()),
            last_expiry: None,
        }
    }

    /// Starts a round if one is due, and says when to ask again.
    pub fn tend(&mut self, writer: &Arc<Writer>) -> Result<Option<Duration>> {
        let (now, number) = (self.context.now(), writer.head().number());
        let has_changed = number != self.last_round.0;
        let period = if has_changed { BUSY_PERIOD } else { IDLE_PERIOD };
        let wait = (self.last_round.1 + period - now).to_std().unwrap_or_default();
        // A single run tidies what the runs before it left, and only if it changes the lake anyway.
        let is_due = if self.once { has_changed && self.rounds == 0 } else { wait.is_zero() };
        if !is_due || !self.is_idle() {
            return Ok((!self.once).then_some(if is_due { BUSY_PERIOD } else { wait }));
        }

        let expires = self.last_expiry.is_none_or(|time| time + EXPIRY_PERIOD <= now);
        self.last_expiry = if expires { Some(now) } else { self.last_expiry };
        (self.rounds, self.last_round) = (self.rounds + 1, (number, now));
        let (context, control, writer) =
            (self.context.clone(), self.control.clone(), writer.clone());
        let is_busy = self.is_busy.clone();
        is_busy.store(true, Ordering::Relaxed);
        self.running = Some(threads::spawn("upkeep", move || {
            if let Err(error) =
                threads::catching(|| round(&context, &control, &writer, expires)).flatten()
                && !writer.lake().is_interrupted()
            {
                tracing::error!("upkeep failed, and will be tried again: {error:#}");
            }
            control.post(move |_| is_busy.store(false, Ordering::Relaxed));
        })?);
        Ok((!self.once).then_some(BUSY_PERIOD))
    }

    pub fn is_idle(&self) -> bool {
        !self.is_busy.load(Ordering::Relaxed)
    }

    /// Waits for the present round.
    pub fn join(&mut self) {
        if let Some(thread) = self.running.take() {
            thread.join().ok();
        }
    }
}

fn round(context: &Context, control: &Control, writer: &Writer, expires: bool) -> Result<()> {
    for table in writer.head().tables() {
        let hour = context.now().with_timezone(&context.calendar.0).time();
        let effort = match &context.project.settings.upkeep.heavy_work {
            Some(hours) if !hours.contains(hour) => Effort::Light,
            _ => Effort::Due,
        };
        let compacted = match compact(context, writer, table.name(), effort) {
            // The next round tries again, and the other tables need not wait for that.
            Err(reason) if reason.is::<Unavailable>() => {
                tracing::warn!("the compaction of {} waits: {reason}", table.name());
                continue;
            }
            other => other?,
        };
        if let Some(Compacted { files_before, files_after, bytes_after, .. }) = compacted {
            let (files, size) =
                (counted(files_before as u64, "file"), ByteSize(bytes_after).display().si());
            tracing::debug!("compacted {files} of {} into {files_after}, of {size}", table.name());
        }
    }
    // A command that is under way may be about to name a snapshot.
    if let Some(_turn) = expires.then(|| control.try_turn()).flatten() {
        retain::remove_old_rows(context, control, &writer.head())
            .iter()
            .for_each(|wait| tracing::warn!("{wait}"));
        expire(context, writer)?;
    }
    Ok(())
}

fn compact(
    context: &Context,
    writer: &Writer,
    table: &str,
    effort: Effort,
) -> Result<Option<Compacted>> {
    writer.compact_through(table, effort, context.cluster.as_ref().map(|cluster| cluster as _))
}

fn expire(context: &Context, writer: &Writer) -> Result<Expired> {
    writer.expire(context.project.settings.history.0, &pins::pinned(context, &writer.head())?)
}
