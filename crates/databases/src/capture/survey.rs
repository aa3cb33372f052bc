//! Looks at the catalog for what the log does not tell: new, dropped, swapped and altered tables.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio::time::Instant;

use super::{Capture, Event, Goal, Member, Phase, TableId, Target};
use crate::copy;
use crate::driver::{Driver, Position, Snapshot};
use crate::mapping::Mapping;
use crate::rows::Rows;
use crate::selection::{Selected, Selection};
use crate::stored::Stored;
use crate::table::{Alteration, Shape, Table, TableName};

const SURVEY_INTERVAL: Duration = Duration::from_secs(3);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(300);

/// Live tables as the log has left them, each with its revision.
pub type Known = HashMap<TableName, (Table, u64)>;

pub struct Survey<P> {
    pub selected: Vec<Selected>,
    /// They take effect at this position, unless the log has accounted for them by then.
    differences: Option<(P, Vec<Difference>)>,
}

struct Difference {
    table: Table,
    revision: u64,
    alteration: Alteration,
}

/// The part of a driver that is used beside the log.
#[async_trait]
pub trait Catalog<P>: Send + Sync {
    async fn survey(&self, known: Known) -> Result<Survey<P>>;
    async fn snapshot(&self, tables: Vec<TableName>) -> Result<(Box<dyn Snapshot>, P)>;
}

#[async_trait]
impl<D: Driver> Catalog<D::Position> for Selection<D> {
    async fn survey(&self, known: Known) -> Result<Survey<D::Position>> {
        let selected = self.publish().await?;
        let mut differences = Vec::new();
        let readable = selected.iter().filter(|target| target.obstacle.is_none());
        for table in readable.flat_map(|target| &target.tables) {
            let Some((old, revision)) = known.get(&table.name) else { continue };
            if old.identity != table.identity
                || (old.shape == table.shape && old.storage == table.storage)
            {
                continue;
            }
            let alteration = match old.shape == table.shape {
                true => Alteration::default(),
                false => self.driver.explain(&old.shape, table).await?,
            };
            differences.push(Difference { table: table.clone(), revision: *revision, alteration });
        }
        let differences = match differences.is_empty() {
            true => None,
            false => Some((self.driver.log_end().await?, differences)),
        };
        Ok(Survey { selected, differences })
    }

    async fn snapshot(&self, tables: Vec<TableName>) -> Result<(Box<dyn Snapshot>, D::Position)> {
        self.driver.snapshot_at_position(&tables, copy::readers()).await
    }
}

pub struct Surveyor<P> {
    /// `None` while a survey runs.
    due: Option<Instant>,
    /// Something happened that the last survey to start cannot have seen.
    hurried: bool,
    /// The running survey was started in a hurry.
    urgent: bool,
    differences: Option<(P, Vec<Difference>)>,
    /// Targets whose last copy failed.
    pub suspects: HashSet<usize>,
}

impl<P> Surveyor<P> {
    pub fn new() -> Self {
        Self {
            due: None,
            hurried: false,
            urgent: false,
            differences: None,
            suspects: HashSet::new(),
        }
    }

    pub fn hurry(&mut self) {
        self.hurried = true;
    }

    pub fn is_hurried(&self) -> bool {
        self.hurried || self.urgent
    }

    pub fn is_settled(&self) -> bool {
        !self.is_hurried() && self.differences.is_none()
    }
}

impl<P: Position> Capture<P> {
    pub(super) fn move_survey_on(&mut self) -> Result<()> {
        let reached = |(position, _): &mut (P, _)| self.position.reached(position);
        if let Some((_, differences)) = self.surveyor.differences.take_if(reached) {
            differences.into_iter().try_for_each(|difference| self.apply(difference))?;
            self.in_transaction = false;
        }
        let Surveyor { due, hurried, urgent, .. } = &mut self.surveyor;
        let exact = matches!(self.goal, Goal::Exactly(_));
        if exact || due.take_if(|due| *hurried || *due <= Instant::now()).is_none() {
            return Ok(());
        }
        *urgent = std::mem::take(hurried);
        let live = self.targets.iter().filter(|target| target.phase == Phase::Live);
        let known = live.flat_map(|target| &target.members).map(|id| {
            let Member { table, revision, .. } = &self.members[id.0];
            (table.name.clone(), (table.clone(), *revision))
        });
        let (catalog, known) = (self.catalog.clone(), known.collect());
        self.tasks.spawn(async move {
            let survey = tokio::time::timeout(SURVEY_TIMEOUT, catalog.survey(known)).await;
            Ok(Event::Surveyed(survey.context("the database does not answer")??))
        });
        Ok(())
    }

    fn apply(&mut self, Difference { table, revision, alteration }: Difference) -> Result<()> {
        let Some(id) = self.find(&table.name) else { return Ok(()) };
        let member = &mut self.members[id.0];
        let target = &mut self.targets[member.target];
        if target.phase != Phase::Live {
            return Ok(());
        }
        if member.revision != revision {
            self.surveyor.hurry();
            return Ok(());
        }
        member.wanted = true;
        if member.table.storage.is_some() && member.table.storage != table.storage {
            return self.copy_again(id, "it was rewritten, or a partition was truncated");
        }
        member.table.storage = table.storage;
        target.unsaved = true;
        self.generation += 1;
        self.alter(id, Shape::clone(&table.shape), alteration)
    }

    pub(super) fn adopt(&mut self, survey: Survey<P>) -> Result<()> {
        self.surveyor.due = Some(Instant::now() + SURVEY_INTERVAL);
        self.surveyor.urgent = false;
        if self.surveyor.differences.is_none() {
            self.surveyor.differences = survey.differences;
        }
        let names: HashSet<_> = survey.selected.iter().map(|target| target.name.clone()).collect();
        for index in 0..self.targets.len() {
            let target = &self.targets[index];
            if !names.contains(&target.selected.name) && target.phase != Phase::Copying {
                self.cut_target(index)?;
                self.set_phase(index, Phase::Unselected);
            }
        }
        for selected in survey.selected {
            let known =
                self.targets.iter().position(|target| target.selected.name == selected.name);
            let index =
                known.unwrap_or_else(|| self.add_target(selected.clone(), Stored::default()));
            self.adopt_target(index, selected)?;
        }
        Ok(())
    }

    fn adopt_target(&mut self, index: usize, selected: Selected) -> Result<()> {
        let target = &mut self.targets[index];
        let outdated = target.stored.outdated_by(&selected);
        match target.phase {
            Phase::Copying => return Ok(()),
            Phase::Stopped { retry: Some(retry), .. } if retry > Instant::now() => return Ok(()),
            Phase::Live if outdated.is_none() && selected.obstacle.is_none() => {
                target.selected = selected;
                return Ok(());
            }
            _ => {}
        }
        self.cut_target(index)?;
        let target = &mut self.targets[index];
        let (tables, obstacle) = (selected.tables.clone(), selected.obstacle.clone());
        target.selected = selected;
        match (obstacle, outdated) {
            (Some(obstacle), _) => self.set_stopped(index, obstacle.to_string(), None),
            _ if target.stored.stopped.is_some() => self.await_resync(index),
            (None, Some(reason)) if target.phase == Phase::Live => self.request_copy(index, reason),
            _ => self.set_phase(index, Phase::AwaitingCopy),
        }
        self.set_members(index, tables);
        Ok(())
    }

    /// A table that is stored and current goes on in the form that the log left it in.
    pub(super) fn add_target(&mut self, selected: Selected, stored: Stored) -> usize {
        let index = self.targets.len();
        let (phase, tables) = match stored.current {
            true => (Phase::Live, stored.tables.clone()),
            false => (Phase::AwaitingCopy, Vec::new()),
        };
        self.targets.push(Target { selected, members: Vec::new(), stored, unsaved: false, phase });
        self.set_members(index, tables);
        index
    }

    fn set_members(&mut self, index: usize, tables: Vec<Table>) {
        self.generation += 1;
        let wanted = self.targets[index].phase == Phase::Live;
        let options = Arc::clone(&self.targets[index].selected.options);
        let members = tables.into_iter().map(|table| {
            let id = *self.by_name.entry(table.name.clone()).or_insert(TableId(self.members.len()));
            let member = Member {
                target: index,
                mapping: Mapping::new(&table, &options),
                rows: Rows::new(table.shape.clone()),
                wanted,
                counted_bytes: 0,
                revision: self.members.get(id.0).map_or(0, |member| member.revision + 1),
                table,
            };
            match self.members.get_mut(id.0) {
                Some(known) => *known = member,
                None => self.members.push(member),
            }
            id
        });
        self.targets[index].members = members.collect();
    }
}
