//! Decides where the log is followed from, and proves that nothing lies between.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use lakefeed_sources::{Checkpoint, Feed, SourceError, Start};
use tokio::task::JoinSet;

use super::pump::Pump;
use super::survey::{Catalog, Surveyor};
use super::{Capture, Phase};
use crate::copy;
use crate::driver::{Driver, Position};
use crate::selection::{Selected, Selection};
use crate::stored::{POSITION, Stored};

pub struct Setup {
    pub feed: Arc<Feed>,
    pub delivery_bytes: usize,
    /// Where changes wait that do not fit in memory.
    pub scratch: PathBuf,
}

/// How far the log is followed.
pub enum Goal<P> {
    Forever,
    /// And until no copy is left to do.
    AtLeast(P),
    /// And no copy is begun.
    Exactly(P),
}

impl<P: Position> Capture<P> {
    /// Returns a capture whose goal is [`Goal::Forever`].
    pub(crate) async fn start<D: Driver<Position = P>>(
        selection: &Arc<Selection<D>>,
        start: &Start,
        setup: Setup,
    ) -> Result<Self, SourceError> {
        let mut stored = Stored::load(start)?;
        let position = start.state.get(POSITION).map(P::deserialize).transpose();
        let mut position = position.context("the stored position is of another kind of source")?;
        if let Some(stored_position) = &position
            && let Some(gap) = selection.driver.find_gap(&selection.reader, stored_position).await?
        {
            accept_gap(&gap, &mut stored)?;
            position = None;
        }

        let current = stored.values().filter(|stored| stored.current);
        let known = current.flat_map(|stored| &stored.tables);
        let known = known.map(|table| (table.name.clone(), (table.clone(), 0))).collect();
        let survey = selection.survey(known).await?;
        let mut checkpoint = Checkpoint::default();
        for (name, stored) in &mut stored {
            let selected = survey.selected.iter().find(|selected| selected.name == *name);
            let reason = selected.and_then(|selected| stored.outdated_by(selected));
            if let Some(reason) = reason.filter(|_| stored.current) {
                tracing::info!("{name} will be copied again: {reason}");
            }
            stored.current &= position.is_some() && selected.is_some() && reason.is_none();
            stored.unselected = selected.is_none();
            if !stored.current {
                stored.save(name, &mut checkpoint)?;
            }
        }
        // With no table to continue, the log so far is of no use.
        let position = position.filter(|_| stored.values().any(|stored| stored.current));
        if position.is_none() && start.state.contains_key(POSITION) {
            checkpoint.state.insert(POSITION.into(), None);
        }
        if !checkpoint.state.is_empty() {
            copy::commit(&setup.feed, checkpoint).await?;
        }
        let position = match position {
            Some(position) => position,
            None => selection.driver.open_log(&selection.reader).await?,
        };

        let mut capture = Self::new(selection.clone(), setup, position);
        for selected in &survey.selected {
            capture.add_target(selected.clone(), stored.remove(&selected.name).unwrap_or_default());
        }
        capture.adopt(survey)?;
        let loaded = capture.targets.iter().filter(|target| target.stored.layout.is_some());
        capture.feed().loaded(loaded.map(|target| target.selected.name.clone()).collect());
        Ok(capture)
    }

    fn new(catalog: Arc<dyn Catalog<P>>, setup: Setup, position: P) -> Self {
        Self {
            catalog,
            setup,
            goal: Goal::Forever,
            pump: Pump::new(position.clone()),
            position,
            in_transaction: false,
            members: Vec::new(),
            by_name: HashMap::new(),
            targets: Vec::new(),
            generation: 0,
            tasks: JoinSet::new(),
            events: Vec::new(),
            job: None,
            surveyor: Surveyor::new(),
        }
    }

    pub(crate) fn set_goal(&mut self, goal: Goal<P>) {
        self.goal = goal;
        self.halt_at_goal();
    }

    /// The tables that are not stopped.
    pub(crate) fn readable(&self) -> Vec<Selected> {
        let readable = |phase: &Phase| matches!(phase, Phase::Live | Phase::AwaitingCopy);
        let targets = self.targets.iter().filter(|target| readable(&target.phase));
        targets.map(|target| target.selected.clone()).collect()
    }
}

/// Only a person's resync gets past a gap, and only for the tables that it names.
fn accept_gap(gap: &str, stored: &mut BTreeMap<String, Stored>) -> Result<(), SourceError> {
    let asked = stored.values().any(|stored| stored.resync);
    let mut unasked: Vec<_> =
        stored.iter_mut().filter(|(_, stored)| stored.layout.is_some() && !stored.resync).collect();
    if !asked && !unasked.is_empty() {
        let commands = unasked.iter().map(|(name, _)| format!("`lakefeed resync {name}`"));
        return Err(SourceError::NeedsPerson {
            message: format!("changes may be missing from the log: {gap}"),
            hint: format!("copy the tables again: {}", commands.collect::<Vec<_>>().join(", ")),
        });
    }
    for (_, stored) in &mut unasked {
        stored.stopped = Some(format!("changes may be missing from the log: {gap}"));
    }
    Ok(())
}
