//! Removing old rows from source tables, and from the system's.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use arrow::datatypes::DataType;
use chrono::{DurationRound, TimeDelta};
use lakefeed_ingest::{DEAD_LETTERS, INGESTED_AT};
use lakefeed_lake::{Commit, IdSet, Snapshot, Table};
use lakefeed_project::{Dependants, Retain, TableOptions, Transform};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::calendar::Time;
use crate::columns::quoted;
use crate::model::{RUNS_TABLE, next_interval};
use crate::pipeline::{Control, Pipeline};
use crate::report::counted;
use crate::setup::Context;
use crate::stored::{Built, DEFINITIONS, STANDINGS, Shelf};

/// By table, the last removal that dependants are not to follow.
const AGED: Shelf<Aged> = Shelf::named("aged");
/// The newest dead letters stay however old they are.
const KEPT_LETTERS: u64 = 100_000;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Aged {
    /// True for the rows that went.
    pub condition: String,
    pub cutoff: Time,
    /// The last snapshot that had them.
    snapshot: u64,
}

/// Rows that are due to go.
struct Removal {
    rows: Table,
    /// `None` if dependants follow.
    aged: Option<Aged>,
}

/// By name in the model's SQL, its inputs that have lost rows since it last ran in full.
pub(crate) fn outlived_inputs(head: &Snapshot, built: &Built) -> Result<BTreeMap<String, Aged>> {
    let mut aged = AGED.all(head)?;
    aged.retain(|table, aged| built.columns.contains_key(table) && aged.snapshot >= built.whole_at);
    Ok(aged)
}

impl Context {
    /// The options of a source table whose dependants keep what they derive from it.
    pub(crate) fn outlived_options(&self, table: &str) -> Option<TableOptions> {
        let options = self.source_of(table)?.1.table_options(table);
        options
            .retain
            .as_ref()
            .is_some_and(|retain| retain.dependants == Dependants::Keep)
            .then_some(options)
    }
}

/// Hands the loop the rows that are due to go, and says for which tables that has to wait.
pub(super) fn remove_old_rows(
    context: &Context,
    control: &Control,
    head: &Snapshot,
) -> Vec<String> {
    let mut waits = Vec::new();
    for (name, removal) in due(context, head) {
        match removal {
            Ok(removal) => control.post(move |pipeline| {
                removal.offer(pipeline).unwrap_or_else(|error| tracing::error!("{error:#}"));
            }),
            Err(error) => waits.push(format!("the old rows of {name} stay: {error:#}")),
        }
    }
    waits
}

fn due(context: &Context, head: &Snapshot) -> Vec<(String, Result<Removal>)> {
    let history = context.project.settings.history.0;
    let removals = head.tables().filter_map(|table| {
        let removal = match table.name() {
            RUNS_TABLE => {
                older_than(context, table, "started_at", history.max(Duration::from_secs(86_400)))
            }
            DEAD_LETTERS => {
                let surplus =
                    table.ids().iter().take(table.rows().saturating_sub(KEPT_LETTERS) as usize);
                older_than(context, &table.only(&surplus.collect()), "rejected_at", history)
            }
            name => {
                let options = context.source_of(name)?.1.table_options(name);
                aged_rows(context, head, table, options.retain.as_ref()?, &options)
            }
        };
        let is_empty = removal.as_ref().is_ok_and(|removal| removal.rows.rows() == 0);
        (!is_empty).then(|| (table.name().to_owned(), removal))
    });
    removals.collect()
}

fn older_than(context: &Context, table: &Table, column: &str, period: Duration) -> Result<Removal> {
    // Cut where time partitions are, so that whole files go.
    let step = if period >= Duration::from_secs(2 * 86_400) {
        TimeDelta::days(1)
    } else {
        TimeDelta::hours(1)
    };
    let age = TimeDelta::from_std(period)?;
    let cutoff = context
        .now()
        .checked_sub_signed(age)
        .unwrap_or_default()
        .max(Time::default())
        .duration_trunc(step)?;
    let kind = match table.schema().field_with_name(column)?.data_type() {
        DataType::Timestamp(_, Some(_)) => format!("timestamptz '{}'", cutoff.to_rfc3339()),
        DataType::Timestamp(_, None) => format!("timestamp '{}'", cutoff.naive_utc()),
        DataType::Date32 => format!("date '{}'", cutoff.date_naive()),
        other => bail!("`retain` goes by {column}, which is {other} and no date or time"),
    };
    let condition = format!("{} < {kind}", quoted(column));
    let ids: IdSet = context.session.condition(table.schema(), &condition)?.matching(table)?;
    Ok(Removal { rows: table.only(&ids), aged: Some(Aged { condition, cutoff, snapshot: 0 }) })
}

fn aged_rows(
    context: &Context,
    head: &Snapshot,
    table: &Table,
    retain: &Retain,
    options: &TableOptions,
) -> Result<Removal> {
    let by_time = options.partition_by.iter().find(|field| {
        matches!(
            field.transform,
            Transform::Hour | Transform::Day | Transform::Month | Transform::Year
        )
    });
    let column =
        retain.by.as_deref().or(by_time.map(|field| field.column.as_str())).unwrap_or(INGESTED_AT);
    let mut removal = older_than(context, table, column, retain.period.0)?;
    removal.aged = removal.aged.filter(|_| retain.dependants == Dependants::Keep);
    ensure_dependants_can_keep(context, head, &removal).map(|()| removal)
}

fn ensure_dependants_can_keep(context: &Context, head: &Snapshot, removal: &Removal) -> Result<()> {
    let table = &removal.rows;
    let Some(aged) = removal.aged.as_ref().filter(|_| table.rows() > 0) else { return Ok(()) };
    for (name, standing) in STANDINGS.all(head)? {
        let Some(built) = standing.built.filter(|built| built.columns.contains_key(table.name()))
        else {
            continue;
        };
        let Some(model) = DEFINITIONS.get(head, &name)?.filter(|model| !model.header.view) else {
            continue;
        };
        if let Some((next, _)) = next_interval(context.calendar, &model.header, &built) {
            ensure!(next.start >= aged.cutoff, "{name} has yet to run for those times");
        } else if !built.outlasts.contains(table.name()) {
            bail!(
                "{name} would lose what it derived from them, since it goes back to old rows\n\
                 hint: let it read a model that summarizes the table, or set `retain.dependants: follow`"
            );
        } else if let Some(number) = standing.inputs_at.get(table.name()) {
            let seen = context.lake.at(*number)?.table(table.name()).map(|seen| seen.ids().clone());
            ensure!(
                removal.rows.ids().minus(&seen.unwrap_or_default()).is_empty(),
                "{name} has not read them yet"
            );
        }
    }
    Ok(())
}

impl Removal {
    /// If the table is busy, a later round tries again.
    fn offer(&self, pipeline: &mut Pipeline) -> Result<()> {
        let (name, head) = (self.rows.name(), pipeline.world.head.clone());
        let table = head.table(name).filter(|table| table.uuid() == self.rows.uuid());
        let Some(mut draft) = table.map(Table::draft) else { return Ok(()) };
        draft.remove(self.rows.ids());
        let commit = Commit { drafts: vec![draft], ..Commit::default() };
        let note = json!({"operation": "retain"});
        if name == RUNS_TABLE {
            // Any tick may draft this table itself.
            pipeline.writer.commit(Commit { note, ..commit })?;
            return pipeline.follow_head();
        }
        // A model that is still running may be one that the first look could not know of.
        if !pipeline.models.is_idle() {
            return Ok(());
        }
        ensure_dependants_can_keep(&pipeline.context, &head, self)?;
        // Committed ahead, since the models of the tick that removes the rows must know of it.
        let aged = self.aged.clone().filter(|_| name != DEAD_LETTERS);
        let state = match aged {
            Some(aged) => Some(AGED.set(name, &Aged { snapshot: head.number() + 1, ..aged })),
            None => AGED.has(&head, name).then(|| AGED.remove(name)),
        };
        pipeline.writer.commit(Commit {
            state: state.into_iter().collect(),
            note,
            ..Commit::default()
        })?;
        pipeline.follow_head()?;
        if pipeline.offer("retain", commit) {
            tracing::info!("{name}: removing {} for their age", counted(self.rows.rows(), "row"));
            pipeline.wake_models().request(name, |_| ());
        }
        Ok(())
    }
}
