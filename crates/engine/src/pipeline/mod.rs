//! The loop. It runs on one thread, which alone commits, and sleeps until an event or a timer.

mod alerts;
mod control;
mod flush;
mod supervise;
mod tick;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use lakefeed_lake::{Commit, Draft, Writer};
use uuid::Uuid;

use self::alerts::Alerter;
pub(crate) use self::control::Control;
use self::flush::Flusher;
use self::supervise::Signal;
pub(crate) use self::supervise::{Comparison, Supervised, start};
use crate::live::Live;
use crate::model::{Finished, Models, Outlook, World};
use crate::report::counted;
use crate::setup::Context;
use crate::sinks::Sinks;
use crate::upkeep::Upkeeper;
use crate::{Report, Run, selection, summary};

const PROGRESS_PERIOD: Duration = Duration::from_secs(5);

pub(crate) enum Event {
    Source { index: usize, signal: Signal },
    Finished(Box<Finished>),
    Flushed(Result<()>),
    Task(Task),
    Stop,
}

/// Called between ticks until it gives `true`.
type Task = Box<dyn FnMut(&mut Pipeline) -> bool + Send>;

pub(crate) struct Pipeline {
    pub context: Arc<Context>,
    pub live: Arc<Live>,
    pub writer: Arc<Writer>,
    pub world: World,
    pub sources: Vec<Supervised>,
    pub models: Models,
    pub sinks: Sinks,
    /// What commands add to the next tick.
    pub pending: Commit,
    /// `None` when the loop serves one command, and runs no source or model unless that asks.
    run: Option<Run>,
    run_id: Uuid,
    events: Receiver<Event>,
    sender: Sender<Event>,
    tasks: Vec<Task>,
    flusher: Flusher,
    upkeeper: Option<Upkeeper>,
    alerter: Alerter,
    wants_tick: bool,
    is_stopping: bool,
    /// When progress was last reported, or there was none to report.
    reported_at: Instant,
}

impl Pipeline {
    pub fn new(context: Arc<Context>, writer: Writer, run: Option<Run>) -> Result<(Self, Control)> {
        let (writer, (sender, events)) = (Arc::new(writer), std::sync::mpsc::channel());
        let (head, once) = (writer.head(), run.as_ref().map(|run| run.once));
        let live = Live::new(head.clone());
        let patience = (once == Some(false)).then_some(context.patience);
        let mut models = Models::load(&context, &sender, &head, patience)?;
        match &run {
            Some(run) => {
                models.apply(&context.project);
                models.selection = selection::select(&models.graph, &run.select)?;
            }
            None => models.selection = Some(Default::default()),
        }
        if once == Some(false) {
            models.refusals().into_values().for_each(|problem| tracing::error!("{problem}"));
        }
        let control = Control::new(sender.clone(), &writer);
        let mut sinks = Sinks::new(&context, &live, &control);
        if run.is_some() {
            sinks.forget_removed(&writer)?;
        }
        if once == Some(false) {
            sinks.start()?;
        }
        let mut pipeline = Self {
            sources: Supervised::all(&context, &live, once),
            world: World::of(head)?,
            pending: Commit::default(),
            run_id: Uuid::new_v4(),
            tasks: Vec::new(),
            flusher: Flusher::default(),
            upkeeper: once.map(|once| Upkeeper::new(&context, &control, &writer, once)),
            alerter: Alerter::default(),
            wants_tick: run.is_some(),
            is_stopping: false,
            reported_at: Instant::now(),
            context,
            live,
            writer,
            models,
            sinks,
            run,
            events,
            sender,
        };
        pipeline.share_readers();
        Ok((pipeline, control))
    }

    /// Runs until it is stopped or, with `--once`, done.
    pub fn run(mut self) -> Report {
        let result = self.turn_until_done().and_then(|()| self.flush_at_end());
        self.sinks.stop();
        let result = result.and_then(|()| self.finish_sinks());
        self.live.is_ready.store(false, Ordering::Relaxed);
        self.context.lake.interrupt();
        self.upkeeper.iter_mut().for_each(Upkeeper::join);
        self.flusher.join();
        let report = result.and_then(|()| match &self.run {
            Some(Run { once: true, .. }) if self.is_stopping => {
                anyhow::bail!("stopped before the end; the next run goes on from here")
            }
            Some(Run { once: true, .. }) => summary::of_run(&self),
            _ => Ok(Report::default()),
        });
        report.unwrap_or_else(Report::from)
    }

    fn turn_until_done(&mut self) -> Result<()> {
        loop {
            while let Ok(event) = self.events.try_recv() {
                self.handle(event)?;
            }
            self.follow_head()?;
            let mut waits = Vec::new();
            self.tend_sources(&mut waits)?;
            self.run_tasks();
            self.tend_sources(&mut waits)?;
            waits.extend(self.flush_when_due()?);
            if let Some(upkeeper) = self.upkeeper.as_mut().filter(|_| !self.is_stopping) {
                waits.extend(upkeeper.tend(&self.writer)?);
            }
            waits.extend(self.report_progress());
            waits.extend(self.alert()?);
            let has_started = !self.wants_tick && self.sources.iter().all(Supervised::has_started);
            self.live.is_ready.store(
                !self.is_stopping && (has_started || self.live.is_ready.load(Ordering::Relaxed)),
                Ordering::Relaxed,
            );

            let outlook = self.outlook();
            let takes = self.has_room();
            let has_records =
                |source: &Supervised| (takes && source.has_queued()) || self.is_ingesting(source);
            let has_models = self.models.has_results() || (outlook.has_work() && !self.is_stopping);
            if self.wants_tick || has_models || self.sources.iter().any(has_records) {
                self.tick()?;
                continue;
            }

            let is_done = self.run.as_ref().is_some_and(|run| run.once)
                && self.upkeeper.as_ref().is_none_or(Upkeeper::is_idle)
                && self.models.is_idle()
                && outlook.is_all_settled();
            if (is_done || self.is_stopping)
                && self.sources.iter().all(Supervised::is_at_rest)
                && !self.alerter.is_sending
            {
                return Ok(());
            }
            self.wait(waits.into_iter().chain(outlook.wake).min().unwrap_or(Duration::MAX))?;
        }
    }

    fn finish_sinks(&mut self) -> Result<()> {
        match &self.run {
            Some(Run { once: true, .. }) if !self.is_stopping => self.sinks.drain(),
            _ => self.sinks.tell_catalogs(),
        }
        self.alert_at_end()?;
        self.flush_at_end()
    }

    fn run_tasks(&mut self) {
        let mut tasks = std::mem::take(&mut self.tasks);
        tasks.retain_mut(|task| !task(self));
        self.tasks = tasks;
    }

    fn tend_sources(&mut self, waits: &mut Vec<Duration>) -> Result<()> {
        // A request to resync must be committed before the source starts.
        for source in self.sources.iter_mut().filter(|_| self.pending.state.is_empty()) {
            waits.extend(source.tend(&self.world.head, &self.sender)?);
        }
        Ok(())
    }

    fn is_ingesting(&self, source: &Supervised) -> bool {
        source.ingest.has_work() && (self.run.is_some() || source.is_asked())
    }

    /// Handles the next event, unless none comes in time.
    fn wait(&mut self, time: Duration) -> Result<bool> {
        let Ok(event) = self.events.recv_timeout(time) else { return Ok(false) };
        self.handle(event).map(|()| true)
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Source { index, signal } => self.sources[index].receive(signal),
            Event::Finished(finished) => self.models.finish(finished)?,
            Event::Flushed(result) => self.flush_ended(result)?,
            Event::Task(task) => self.tasks.push(task),
            Event::Stop => {
                self.is_stopping = true;
                for source in &mut self.sources {
                    source.once = None;
                    source.restart();
                }
            }
        }
        Ok(())
    }

    /// Takes up a snapshot that a commit or a flush has made.
    pub fn follow_head(&mut self) -> Result<()> {
        let head = self.writer.head();
        if !Arc::ptr_eq(&head, &self.world.head) {
            self.live.publish(head.clone());
            self.models.follow(&head);
            self.world = World::of(head)?;
            self.sinks.wake();
        }
        Ok(())
    }

    pub fn outlook(&self) -> Outlook {
        let source = |table: &str| {
            let (name, _) = self
                .context
                .source_of(table)
                .filter(|_| !self.models.graph.nodes.contains_key(table))?;
            self.sources.iter().find(|source| source.name == name)
        };
        self.models.outlook(&self.world, &|table| {
            source(table).is_some_and(|source| source.is_catching_up(table))
        })
    }

    /// The models, for a command that is about to give them work.
    pub fn wake_models(&mut self) -> &mut Models {
        if self.run.is_none() {
            self.models.selection = None;
        }
        &mut self.models
    }

    /// Whether the sources have applied what commands gave them.
    pub fn has_applied_commands(&self) -> bool {
        !self.sources.iter().any(|source| source.is_asked() && source.ingest.has_work())
    }

    /// Says in the next snapshot's record which command made it.
    pub fn record(&mut self, operation: &str) {
        self.pending.note["operation"] = operation.into();
    }

    /// Adds changes of source tables to the next tick, unless one of them is being changed.
    pub fn offer(&mut self, operation: &str, mut commit: Commit) -> bool {
        let is_taken = |draft: &Draft| {
            self.sources.iter().any(|source| source.ingest.stager_of(draft.name()).is_some())
                || self.pending.drafts.iter().any(|other| other.name() == draft.name())
        };
        if commit.drafts.iter().any(is_taken) {
            return false;
        }
        self.pending.drafts.append(&mut commit.drafts);
        self.pending.state.append(&mut commit.state);
        self.record(operation);
        self.wants_tick = true;
        true
    }

    /// The source, for a command that is about to give it work.
    pub fn source(&mut self, name: &str) -> Result<&mut Supervised> {
        anyhow::ensure!(!self.is_stopping, "the pipeline is stopping");
        self.wake_models();
        let source = self.sources.iter_mut().find(|source| source.name == name);
        let source = source.ok_or_else(|| anyhow::anyhow!("the source {name} is not set up"))?;
        source.ask();
        Ok(source)
    }

    /// Says what takes long, and gives the time until it may next do so.
    fn report_progress(&mut self) -> Option<Duration> {
        let loading = self.sources.iter().filter(|source| source.is_loading());
        let (loading, running) = (loading.collect_vec(), self.models.running_long(PROGRESS_PERIOD));
        if loading.is_empty() && self.models.is_idle() {
            self.reported_at = Instant::now();
            return None;
        }
        if self.reported_at.elapsed() >= PROGRESS_PERIOD {
            self.reported_at = Instant::now();
            for source in loading {
                let activity = self.live.source(&source.name).progress().activity;
                let activity = activity.map(|text| format!(", {text}")).unwrap_or_default();
                tracing::info!(
                    "{}: {} so far{activity}",
                    source.name,
                    counted(source.records, "record")
                );
            }
            if !running.is_empty() {
                tracing::info!("still running: {}", running.iter().join(", "));
            }
        }
        Some(PROGRESS_PERIOD.saturating_sub(self.reported_at.elapsed()))
    }
}
