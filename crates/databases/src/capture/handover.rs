//! Copies tables beside the log, and publishes them at the log's position.

use std::sync::Arc;

use anyhow::{Context, Result};
use lakefeed_sources::{Checkpoint, Feed};
use tokio::time::Instant;

use super::pump::RETRY_DELAY;
use super::spool::{Spool, Spooled};
use super::{Capture, Event, Goal, Phase, TableId};
use crate::copy;
use crate::driver::{Position, Snapshot};
use crate::selection::Selected;
use crate::stored::{POSITION, Stored};

/// The copy of some tables from one snapshot. One runs at a time.
pub struct Job<P> {
    targets: Vec<usize>,
    lane: Arc<Feed>,
    spool: Spool<P>,
    /// The snapshot's, once it is open.
    position: Option<P>,
    /// The log has reached that position.
    passed: bool,
    copied: Option<Vec<Copied>>,
}

/// A table whose copy is staged.
pub struct Copied {
    selected: Selected,
    stored: Stored,
}

impl<P: Position> Capture<P> {
    pub(super) fn handle(&mut self, event: Event<P>) -> Result<()> {
        match event {
            Event::Surveyed(survey) => self.adopt(survey),
            Event::SnapshotOpened(Ok((snapshot, position))) => {
                self.start_reading(snapshot, position)
            }
            Event::Copied(Ok(copied)) => {
                self.job.as_mut().context("no copy is running")?.copied = Some(copied);
                Ok(())
            }
            Event::SnapshotOpened(Err(error)) | Event::Copied(Err(error)) => {
                self.abandon_job(error)
            }
        }
    }

    pub(super) async fn move_copies_on(&mut self) -> Result<()> {
        if self.job.as_ref().is_some_and(|job| job.passed && job.copied.is_some()) {
            self.hand_over().await?;
        }
        let may_start = self.job.is_none()
            && !matches!(self.goal, Goal::Exactly(_))
            && !self.surveyor.is_hurried();
        if may_start && self.targets.iter().any(|target| target.phase == Phase::AwaitingCopy) {
            self.start_job().await?;
        }
        Ok(())
    }

    async fn start_job(&mut self) -> Result<()> {
        // A table takes changes from one lane at a time.
        self.settle().await?;
        let waiting = |index: &usize| self.targets[*index].phase == Phase::AwaitingCopy;
        let mut targets: Vec<_> = (0..self.targets.len()).filter(waiting).collect();
        // A table whose copy has failed goes last and alone, so that it cannot fail the others.
        if let Some(&suspect) = targets.iter().find(|index| self.surveyor.suspects.contains(index))
        {
            targets.retain(|index| !self.surveyor.suspects.contains(index));
            if targets.is_empty() {
                targets.push(suspect);
            }
        }
        for &target in &targets {
            tracing::info!("copying {}", self.targets[target].selected.name);
            self.set_phase(target, Phase::Copying);
        }
        let names = copy::table_names(targets.iter().map(|index| &self.targets[*index].selected));
        let catalog = self.catalog.clone();
        self.tasks.spawn(async move { Ok(Event::SnapshotOpened(catalog.snapshot(names).await)) });
        self.job = Some(Job {
            targets,
            lane: Arc::new(self.setup.feed.lane()),
            spool: Spool::new(self.setup.scratch.clone(), self.setup.delivery_bytes),
            position: None,
            passed: false,
            copied: None,
        });
        Ok(())
    }

    fn start_reading(&mut self, snapshot: Box<dyn Snapshot>, position: P) -> Result<()> {
        let job = self.job.as_mut().context("no copy is running")?;
        job.spool.drop_before(&position);
        job.position = Some(position);
        let mut tables = Vec::new();
        for target in job.targets.iter().map(|index| &self.targets[*index]) {
            target.members.iter().for_each(|id| self.members[id.0].wanted = false);
            tables
                .push(Copied { selected: target.selected.clone(), stored: target.stored.clone() });
        }
        let (lane, delivery_bytes) = (job.lane.clone(), self.setup.delivery_bytes);
        let snapshot = Arc::<dyn Snapshot>::from(snapshot);
        let copying = async move {
            for Copied { selected, stored } in &mut tables {
                copy::align(selected, &*snapshot)?;
                let context = Failed(selected.name.clone());
                let copied = copy::replace(
                    &snapshot,
                    (selected, stored),
                    (&lane, delivery_bytes),
                    |_, _| (),
                );
                copied.await.context(context)?;
            }
            Ok(tables)
        };
        self.tasks.spawn(async move { Ok(Event::Copied(copying.await)) });
        self.pass_copy_position();
        Ok(())
    }

    /// A fault of one table stops that table. Any other restarts the source.
    fn abandon_job(&mut self, error: anyhow::Error) -> Result<()> {
        let lost_connection = error.chain().any(|cause| cause.is::<std::io::Error>());
        let Some(Failed(name)) = error.downcast_ref().filter(|_| !lost_connection) else {
            return Err(error);
        };
        self.cut_where(Self::is_copying)?;
        for index in self.job.take().map(|job| job.targets).unwrap_or_default() {
            if self.targets[index].selected.name == *name {
                self.surveyor.suspects.insert(index);
                let causes: Vec<_> = error.chain().skip(1).map(ToString::to_string).collect();
                self.set_stopped(index, causes.join(": "), Some(Instant::now() + RETRY_DELAY));
            } else {
                self.set_phase(index, Phase::AwaitingCopy);
            }
        }
        Ok(())
    }

    pub(super) fn spool(&mut self, id: TableId, change: Spooled) -> Result<()> {
        let job = self.job.as_mut().context("no copy is running")?;
        job.spool.push(id, change, job.position.is_none().then(|| self.position.clone()))
    }

    /// Until the snapshot's position is known, each transaction is kept apart from the next.
    #[inline]
    pub(super) fn spool_transaction(&mut self) {
        if self.job.as_ref().is_some_and(|job| job.position.is_none())
            && let Err(error) = self.cut_where(Self::is_copying)
        {
            self.pump.failure = Some(error);
        }
    }

    /// From the snapshot's position on, the log's changes are not in the copy.
    #[inline]
    pub(super) fn pass_copy_position(&mut self) {
        let Some(job) = self.job.as_mut().filter(|job| !job.passed) else { return };
        if job.position.as_ref().is_some_and(|position| self.position.reached(position)) {
            job.passed = true;
            let members = job.targets.iter().flat_map(|index| &self.targets[*index].members);
            members.for_each(|id| self.members[id.0].wanted = true);
        }
    }

    async fn hand_over(&mut self) -> Result<()> {
        self.settle().await?;
        let mut job = self.job.take().context("no copy is running")?;
        let mut checkpoint = Checkpoint::default();
        // A log that has not moved since it was opened has no stored position yet.
        checkpoint.state.insert(POSITION.into(), Some(serde_json::to_value(&self.position)?));
        let from = job.position.as_ref().map(ToString::to_string).unwrap_or_default();
        checkpoint.ranges.insert("copy".into(), (from, self.position.to_string()));
        let mut names = Vec::new();
        for (index, copied) in
            job.targets.clone().into_iter().zip(job.copied.take().unwrap_or_default())
        {
            names.push(copied.selected.name.clone());
            self.catch_up(index, copied, &mut job).await?;
            let target = &mut self.targets[index];
            target.stored.save(&target.selected.name, &mut checkpoint)?;
            target.unsaved = false;
        }
        copy::commit(&job.lane, checkpoint).await?;
        tracing::info!("copied {}", names.join(", "));
        self.setup.feed.loaded(names);
        self.generation += 1;
        self.surveyor.hurry();
        Ok(())
    }

    /// Stages the changes that a table had since its snapshot.
    async fn catch_up(&mut self, index: usize, copied: Copied, job: &mut Job<P>) -> Result<()> {
        let Copied { selected, mut stored } = copied;
        let members = self.targets[index].members.clone();
        let entries: Vec<_> = members.iter().map(|id| job.spool.take(*id)).collect();
        let follows = entries.iter().zip(&selected.tables).all(|(entries, table)| {
            entries.iter().all(|entry| match &entry.change {
                Spooled::Rows(batch) => batch.shape == table.shape,
                Spooled::Truncate => true,
                Spooled::Break => false,
            })
        });
        for (id, table) in members.iter().zip(&selected.tables) {
            self.set_table(*id, table.clone());
        }
        for (member, entries) in entries.into_iter().enumerate().filter(|_| follows) {
            let Self { members: all, .. } = self;
            let live = &mut all[members[member].0];
            for entry in entries {
                let action = match job.spool.load(entry)? {
                    Spooled::Rows(batch) => stored.rows(&live.mapping, batch)?,
                    _ => {
                        (live.table.storage, stored.tables[member].storage) = (None, None);
                        if selected.options.ignores_deletes() {
                            continue;
                        }
                        live.mapping.truncate()
                    }
                };
                copy::stage(&job.lane, &selected.name, [action]).await?;
            }
        }
        self.targets[index].stored = stored;
        self.surveyor.suspects.remove(&index);
        match follows {
            true => self.set_phase(index, Phase::Live),
            false => self.request_copy(index, "it was altered during its copy"),
        }
        Ok(())
    }
}

/// Marks an error as one that arose in the copy of this lake table.
#[derive(Debug)]
struct Failed(String);

impl std::fmt::Display for Failed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "while copying {}", self.0)
    }
}
