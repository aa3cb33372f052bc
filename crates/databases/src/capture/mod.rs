//! Follows a database's log into the lake.
//!
//! The driver decodes events into [`Capture`], which batches whole transactions into deliveries
//! (`pump`). A table that needs a copy, at first or later, gets it beside the running log: its
//! changes wait in a `spool`, and those after the copy's position are added before it is published
//! (`handover`). What the log does not tell is found by looking at the catalog (`survey`).

mod handover;
mod pump;
mod spool;
mod start;
mod survey;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use lakefeed_sources::{Action, Change, Feed};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::handover::{Copied, Job};
use self::pump::Pump;
use self::spool::Spooled;
pub(crate) use self::start::{Goal, Setup};
use self::survey::{Catalog, Survey, Surveyor};
use crate::driver::{Position, Snapshot};
use crate::layout::Layout;
use crate::mapping::Mapping;
use crate::rows::Rows;
use crate::selection::{Options, Selected};
use crate::stored::Stored;
use crate::table::{Alteration, Shape, Table, TableName};

/// A table of the database, for as long as the log is followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TableId(usize);

/// A table of the database.
struct Member {
    table: Table,
    target: usize,
    mapping: Mapping,
    rows: Rows,
    /// The log's next change to it is to be kept.
    wanted: bool,
    /// The share of `rows` that the pump has counted.
    counted_bytes: usize,
    /// Rises with each change that the log makes to `table`, which outdates a survey.
    revision: u64,
}

/// A table of the lake.
struct Target {
    selected: Selected,
    members: Vec<TableId>,
    stored: Stored,
    /// `stored` differs from what was last delivered.
    unsaved: bool,
    phase: Phase,
}

#[derive(PartialEq)]
enum Phase {
    Live,
    AwaitingCopy,
    Copying,
    /// Without a time to try again, the next survey decides.
    Stopped {
        reason: String,
        retry: Option<Instant>,
    },
    /// The settings no longer select it.
    Unselected,
}

/// The outcome of work beside the log.
enum Event<P> {
    Surveyed(Survey<P>),
    SnapshotOpened(Result<(Box<dyn Snapshot>, P)>),
    Copied(Result<Vec<Copied>>),
}

/// Where a driver puts what it reads from the log.
pub struct Capture<P> {
    catalog: Arc<dyn Catalog<P>>,
    setup: Setup,
    goal: Goal<P>,
    position: P,
    /// Something was kept since the last boundary.
    in_transaction: bool,
    members: Vec<Member>,
    by_name: HashMap<TableName, TableId>,
    targets: Vec<Target>,
    generation: u64,
    tasks: JoinSet<Result<Event<P>>>,
    /// Events that wait for a boundary.
    events: Vec<Event<P>>,
    job: Option<Job<P>>,
    surveyor: Surveyor<P>,
    pump: Pump<P>,
}

impl<P: Position> Capture<P> {
    /// The last boundary.
    pub fn position(&self) -> &P {
        &self.position
    }

    /// Moves to the next place between transactions. Call it at each one, captured or not.
    #[inline]
    pub fn advance(&mut self, step: impl FnOnce(&mut P)) {
        if self.pump.halted {
            return;
        }
        self.spool_transaction();
        step(&mut self.position);
        self.in_transaction = false;
        self.pass_copy_position();
        self.halt_at_goal();
    }

    /// Has the position stored without the usual wait, even if no table changed.
    pub fn checkpoint_soon(&mut self) {
        self.pump.checkpoint_wanted = true;
    }

    /// When the source committed the transaction at hand, in microseconds since 1970.
    #[inline]
    pub fn committed_at(&mut self, micros: i64) {
        self.pump.committed_at = Some(micros);
    }

    pub fn find(&self, name: &TableName) -> Option<TableId> {
        self.by_name.get(name).copied()
    }

    pub fn tables(&self) -> impl Iterator<Item = (TableId, &TableName)> {
        self.by_name.iter().map(|(name, id)| (*id, name))
    }

    pub fn table(&self, id: TableId) -> &Table {
        &self.members[id.0].table
    }

    /// Whether it is among the tables that the last survey found.
    pub fn is_selected(&self, id: TableId) -> bool {
        let target = &self.targets[self.members[id.0].target];
        target.phase != Phase::Unselected && target.members.contains(&id)
    }

    /// Changes whenever a table is added, or takes a form that the log did not give it.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// If not, the table's events can be skipped.
    #[inline]
    pub fn wants(&self, id: TableId) -> bool {
        self.members[id.0].wanted
    }

    /// Without excluded columns.
    #[inline]
    pub fn shape(&self, id: TableId) -> &Arc<Shape> {
        &self.members[id.0].table.shape
    }

    pub fn without_excluded(&self, id: TableId, shape: Shape) -> Shape {
        self.options(id).without_excluded(shape)
    }

    /// Takes inserts, and both halves of updates.
    #[inline]
    pub fn rows(&mut self, id: TableId) -> Option<&mut Rows> {
        if !self.wants(id) {
            return None;
        }
        self.in_transaction = true;
        if self.pump.writing != Some(id) {
            self.count_written();
            self.pump.writing = Some(id);
        }
        Some(&mut self.members[id.0].rows)
    }

    /// Takes deletes.
    #[inline]
    pub fn deletes(&mut self, id: TableId) -> Option<&mut Rows> {
        if self.options(id).ignores_deletes() { None } else { self.rows(id) }
    }

    pub fn truncate(&mut self, id: TableId) -> Result<()> {
        if !self.begin_change(id)? {
            return Ok(());
        }
        let member = &mut self.members[id.0];
        member.table.storage = None;
        if self.is_copying(id) {
            return self.spool(id, Spooled::Truncate);
        }
        if !self.options(id).ignores_deletes() {
            self.emit(id, self.members[id.0].mapping.truncate());
        }
        Ok(())
    }

    /// Gives the table the shape that its next events have. Stored rows follow where `alteration`
    /// explains the difference, and otherwise the table is copied again.
    pub fn reshape(&mut self, id: TableId, shape: Shape, alteration: Alteration) -> Result<()> {
        if self.options(id).may_reveal(self.shape(id), &shape) {
            self.copy_again(id, "an excluded column may have been renamed")?;
        }
        self.alter(id, self.without_excluded(id, shape), alteration)
    }

    fn alter(&mut self, id: TableId, shape: Shape, alteration: Alteration) -> Result<()> {
        if shape == **self.shape(id) {
            return Ok(());
        }
        let wanted = self.begin_change(id)?;
        let table = Table { shape: Arc::new(shape), ..self.table(id).clone() };
        let before = self.set_table(id, table);
        if !wanted {
            return Ok(());
        }
        if self.is_copying(id) {
            return self.spool(id, Spooled::Break);
        }
        let member = &self.members[id.0];
        let target = &mut self.targets[member.target];
        let tables = target.members.iter().map(|id| &self.members[id.0].table);
        let followed = Layout::of(tables, &target.selected.options).ok().and_then(|new| {
            let old = target.stored.layout.as_ref()?;
            Some((old.steps_for_alteration(&new, (&before, &member.mapping), &alteration)?, new))
        });
        let Some((steps, layout)) = followed else {
            return self
                .copy_again(id, "its columns changed in a way that stored rows cannot follow");
        };
        target.stored.layout = Some(layout);
        steps.into_iter().for_each(|step| self.emit(id, step));
        Ok(())
    }

    /// For a change that the log tells of but does not carry.
    pub fn copy_again(&mut self, id: TableId, reason: &str) -> Result<()> {
        if !self.begin_change(id)? {
            return Ok(());
        }
        if self.is_copying(id) {
            return self.spool(id, Spooled::Break);
        }
        self.request_copy(self.members[id.0].target, reason);
        self.surveyor.hurry();
        Ok(())
    }

    pub fn feed(&self) -> &Arc<Feed> {
        &self.setup.feed
    }

    /// The position up to which the lake has everything, so the server may forget it.
    pub fn durable(&self) -> watch::Receiver<P> {
        self.pump.durable.subscribe()
    }

    fn options(&self, id: TableId) -> &Options {
        self.members[id.0].mapping.options()
    }

    fn is_copying(&self, id: TableId) -> bool {
        self.targets[self.members[id.0].target].phase == Phase::Copying
    }

    /// Prepares for a change that must follow the rows so far, and says whether it is wanted.
    fn begin_change(&mut self, id: TableId) -> Result<bool> {
        if self.wants(id) {
            self.cut_target(self.members[id.0].target)?;
        }
        let member = &mut self.members[id.0];
        if member.wanted {
            member.revision += 1;
            self.targets[member.target].unsaved = true;
            self.in_transaction = true;
        }
        Ok(member.wanted)
    }

    fn emit(&mut self, id: TableId, action: Action) {
        let table = self.targets[self.members[id.0].target].selected.name.clone();
        self.pump.changes.push(Change { table, action });
    }

    /// Returns the mapping that it had. Rows that were not cut are lost.
    fn set_table(&mut self, id: TableId, table: Table) -> Mapping {
        let member = &mut self.members[id.0];
        let mapping = Mapping::new(&table, &self.targets[member.target].selected.options);
        member.rows = Rows::new(table.shape.clone());
        member.table = table;
        member.counted_bytes = 0;
        member.revision += 1;
        std::mem::replace(&mut member.mapping, mapping)
    }

    fn set_phase(&mut self, target: usize, phase: Phase) {
        let target = &mut self.targets[target];
        for id in &target.members {
            self.members[id.0].wanted = matches!(phase, Phase::Live | Phase::Copying);
        }
        let standing = (phase == Phase::Live, phase == Phase::Unselected);
        target.unsaved |= (target.stored.current, target.stored.unselected) != standing;
        (target.stored.current, target.stored.unselected) = standing;
        target.phase = phase;
    }

    fn request_copy(&mut self, target: usize, reason: &str) {
        tracing::info!("{} will be copied again: {reason}", self.targets[target].selected.name);
        self.set_phase(target, Phase::AwaitingCopy);
    }

    fn set_stopped(&mut self, target: usize, reason: String, retry: Option<Instant>) {
        let Target { phase, selected, .. } = &self.targets[target];
        if !matches!(phase, Phase::Stopped { reason: known, .. } if *known == reason) {
            tracing::warn!("{} is stopped: {reason}", selected.name);
        }
        self.set_phase(target, Phase::Stopped { reason, retry });
    }

    fn await_resync(&mut self, target: usize) {
        let Target { stored, selected, .. } = &self.targets[target];
        let reason = stored.stopped.as_deref().unwrap_or_default();
        self.set_stopped(
            target,
            format!("{reason} (hint: `lakefeed resync {}`)", selected.name),
            None,
        );
    }
}
