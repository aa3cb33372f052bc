//! How a command, on its own thread, reaches the loop.

use std::sync::mpsc::{Sender, sync_channel};
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use lakefeed_lake::Writer;
use parking_lot::{Mutex, MutexGuard};

use super::{Event, Pipeline};

const STOPPED: &str = "the pipeline stopped before the command was done";

#[derive(Clone)]
pub(crate) struct Control {
    events: Sender<Event>,
    /// The lake's lock goes with the loop, and not with the last handle on it.
    writer: Weak<Writer>,
    turn: Arc<Mutex<()>>,
}

impl Control {
    pub(super) fn new(events: Sender<Event>, writer: &Arc<Writer>) -> Self {
        Self { events, writer: Arc::downgrade(writer), turn: Arc::default() }
    }

    pub fn stop(&self) {
        self.events.send(Event::Stop).ok();
    }

    /// Calls `task` between two ticks, without waiting for that.
    pub fn post(&self, mut task: impl FnMut(&mut Pipeline) + Send + 'static) {
        let once = move |pipeline: &mut Pipeline| {
            task(pipeline);
            true
        };
        self.events.send(Event::Task(Box::new(once))).ok();
    }

    pub fn try_turn(&self) -> Option<MutexGuard<'_, ()>> {
        self.turn.try_lock()
    }

    pub fn writer(&self) -> Result<Arc<Writer>> {
        self.writer.upgrade().context(STOPPED)
    }

    /// Keeps out other commands that would change the same tables or stop the same source.
    pub fn take_turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock()
    }

    /// Asks `poll` between ticks until it has an answer.
    pub fn until<T: Send + 'static>(
        &self,
        mut poll: impl FnMut(&mut Pipeline) -> Result<Option<T>> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = sync_channel(1);
        let task = move |pipeline: &mut Pipeline| {
            poll(pipeline).transpose().map(|result| reply.send(result)).is_some()
        };
        self.events.send(Event::Task(Box::new(task))).ok().context(STOPPED)?;
        answer.recv().ok().context(STOPPED)?
    }

    /// Calls `change` between two ticks, and returns once the second has committed.
    pub fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Pipeline) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (mut change, mut result) = (Some(change), None);
        self.until(move |pipeline| {
            let Some(change) = change.take() else { return Ok(result.take()) };
            pipeline.wants_tick = true;
            result = Some(change(pipeline)?);
            Ok(None)
        })
    }

    /// Waits until each of these units has answered what was asked of it, or cannot.
    pub fn settle(&self, names: &[String]) -> Result<()> {
        let names = names.to_vec();
        self.until(move |pipeline| Ok(pipeline.outlook().is_settled(&names).then_some(())))
    }

    /// Waits until no model runs or is about to.
    pub fn settle_all(&self) -> Result<()> {
        self.until(|pipeline| {
            Ok((pipeline.models.is_idle() && pipeline.outlook().is_all_settled()).then_some(()))
        })
    }
}
