//! What a round does for one table.

use anyhow::{Context, Result, anyhow};
use lakefeed_lake::{Snapshot, Table};
use lakefeed_sinks::{Outlet, SinkError, Step, TableVersion};

use super::position::{Mark, POSITIONS, Position, key};
use super::runner::{Course, Runner};

pub(super) struct Turn<'a> {
    pub runner: &'a Runner,
    pub head: &'a Snapshot,
    /// The table's.
    pub name: &'a str,
    pub outlet: &'a mut Option<Outlet>,
    pub course: &'a mut Course,
}

impl Turn<'_> {
    /// Takes the intended step, and gives the position after it.
    pub fn write(&mut self, mut position: Position) -> Result<Position, SinkError> {
        let Some(next) = position.next.clone() else { return Ok(position) };
        // Before the versions are read, which an outage would waste.
        self.open()?;
        let before = position.has.as_ref().map(|mark| self.version(mark)).transpose()?;
        let after = self.version(&next.to)?;
        let is_copy = next.is_copy || before.as_ref().is_none_or(|before| !after.follows(before));
        let (lake_id, snapshot) = (self.head.lake_id(), next.to.snapshot);
        let previous_snapshot = position.written_at;
        let mut step = Step { lake_id, snapshot, previous_snapshot, before, after, is_copy };
        match self.send(&step) {
            Err(SinkError::NeedsCopy(reason)) if !is_copy => {
                tracing::info!("the sink {} copies {} anew: {reason}", self.runner.name, self.name);
                position.next.iter_mut().for_each(|next| next.is_copy = true);
                self.runner
                    .record(vec![POSITIONS.set(&key(&self.runner.name, self.name), &position)])?;
                step.is_copy = true;
                self.send(&step)?;
            }
            result => result?,
        }
        self.course.versions = vec![step.after.table().clone()];
        let (added, removed) = step.counts();
        self.runner
            .update(|status| *status.rows.entry(self.name.into()).or_default() += added + removed);
        Ok(Position { has: Some(next.to), written_at: snapshot, next: None, ..position })
    }

    /// Gives a catalog the table's newest Iceberg metadata, unless it has that. Says whether it
    /// now has any.
    pub fn register(&mut self, table: &Table) -> Result<bool, SinkError> {
        let published = self.runner.control.writer()?.published_version(self.name);
        let name = self.name;
        if published.is_some_and(|version| Some(version) != self.course.registered)
            && let Some((location, metadata)) = table.published_metadata()?
            && let Outlet::Catalog(catalog) = self.open()?
        {
            catalog.register(name, &location, &metadata)?;
            self.course.registered = published;
        }
        Ok(self.course.registered.is_some())
    }

    /// The table was dropped or is no longer taken. A copy stays, but an entry would go stale.
    pub fn leave(&mut self) -> Result<(), SinkError> {
        let name = self.name;
        let lake = &self.runner.context.lake.location().url;
        let folder = format!("{lake}/tables/{}", name.replacen('.', "/", 1));
        if self.runner.settings().is_catalog()
            && let Outlet::Catalog(catalog) = self.open()?
        {
            catalog.withdraw(name, &folder)?;
        }
        *self.course = Course::default();
        Ok(())
    }

    fn open(&mut self) -> Result<&mut Outlet> {
        let open = || lakefeed_sinks::open(&self.runner.name, &self.runner.context.project);
        let outlet = self.outlet.take().map_or_else(open, Ok)?;
        Ok(self.outlet.insert(outlet))
    }

    fn send(&mut self, step: &Step) -> Result<(), SinkError> {
        match self.open()? {
            Outlet::Rows(sink) => sink.write(step),
            Outlet::Catalog(_) => Err(anyhow!("a catalog takes no rows").into()),
        }
    }

    fn version(&mut self, mark: &Mark) -> Result<TableVersion> {
        let table = match self.course.versions.iter().find(|table| mark.is_of(table)) {
            Some(table) => table.clone(),
            None => {
                let snapshot = self.runner.context.lake.at(mark.snapshot)?;
                let missing = || format!("snapshot {} lacks {}", mark.snapshot, self.name);
                let table = snapshot.table(self.name).with_context(missing)?;
                self.course.versions.push(table.clone());
                table.clone()
            }
        };
        Ok(TableVersion::new(table, &mark.key))
    }
}
