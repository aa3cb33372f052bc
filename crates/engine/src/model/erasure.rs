//! What a past snapshot's models would have been without some erased rows.

use std::sync::Arc;

use anyhow::Result;
use lakefeed_lake::{Commit, Draft, Snapshot};

use super::job::{Job, Orders};
use super::unit::Unit;
use super::{World, base_tables};
use crate::graph::{Definitions, Graph};
use crate::setup::Context;
use crate::stored::{DEFINITIONS, STANDINGS, Standing, State};

/// `world` is the past snapshot with the rows gone from `table`.
pub(crate) fn carry_erasure(
    context: &Arc<Context>,
    table: &str,
    mut world: World,
    present: &Snapshot,
    commit: &mut Commit,
) -> Result<()> {
    let (past, before) = (world.head.clone(), World::of(world.head.clone())?.tables);
    let stored = DEFINITIONS.all(&past)?;
    let bases = base_tables(&past, &stored);
    let graph = Graph::new(&context.project, &Definitions::new(), &stored, &bases);
    let below = graph.downstream(table);
    for unit in Unit::all(context, &graph, bases.iter()) {
        let is_reached = unit.name() == table || below.contains(&unit.name());
        let Some(mut standing) = STANDINGS.get(&past, unit.name())?.filter(|_| is_reached) else {
            continue;
        };
        let mut job = Job {
            head: past.clone(),
            previous: standing.clone(),
            orders: Orders { rebuild: !unit.header().lookup.is_empty(), ..Orders::default() },
            before: unit.inputs_among(&before),
            now: past.created_at(),
            ..Job::apart(context, &unit, &world.tables, &world.keys)?
        };
        let was_current =
            unit.is_live() && standing.state == State::Current && standing.inputs_at.is_empty();
        let drafts = if was_current && job.run().is_ok() {
            standing.built = Some(job.made.built);
            job.made.drafts
        } else {
            surviving_rows(&unit, &mut standing, &past, present)
        };
        let failures = standing.checks.iter_mut().filter_map(|check| check.failure.as_mut());
        failures.for_each(|failure| failure.sample.clear());
        commit.state.push(STANDINGS.set(unit.name(), &standing));
        world
            .tables
            .extend(drafts.iter().map(|draft| (draft.name().into(), draft.table().clone())));
        commit.drafts.extend(drafts);
    }
    Ok(())
}

/// For a model that cannot be run as of that snapshot: the rows that it has to this day.
fn surviving_rows(
    unit: &Unit,
    standing: &mut Standing,
    past: &Snapshot,
    present: &Snapshot,
) -> Vec<Draft> {
    let Some(built) = &mut standing.built else { return Vec::new() };
    // Its state no longer fits its rows, so after a rollback it must run in full.
    built.plans.clear();
    let own =
        built.hidden.iter().map(String::as_str).chain((!unit.is_source).then_some(unit.name()));
    let drafts = own.filter_map(|name| past.table(name)).map(|table| {
        let today = present.table(table.name()).filter(|today| today.uuid() == table.uuid());
        let mut draft = table.draft();
        draft.remove(&today.map_or(table.ids().clone(), |today| table.ids().minus(today.ids())));
        draft
    });
    drafts.collect()
}
