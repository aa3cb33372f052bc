//! What `status`, `check`, `system.sinks`, the metrics and the alerts say of sinks.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use arrow::array::RecordBatch;
use lakefeed_lake::Snapshot;
use lakefeed_project::SinkSettings;
use lakefeed_sinks::{Outlet, Step, TableVersion};

use super::position::{Mark, POSITIONS, Position, key};
use crate::columns::Columns;
use crate::graph::unknown;
use crate::live::Live;
use crate::model::Rehearsal;
use crate::stored::user_tables;
use crate::summary::Trouble;
use crate::{Engine, Outcome, Report};

/// What only a running process knows of a sink.
#[derive(Clone, Default)]
pub(crate) struct SinkStatus {
    /// It has had a round since the process started.
    pub has_tried: bool,
    /// By table, why the last attempt failed. Under the empty name, why the whole round did.
    pub errors: BTreeMap<String, String>,
    /// By table, the row versions added and removed since the process started.
    pub rows: BTreeMap<String, u64>,
}

/// One table of one sink.
pub(crate) struct SinkRow {
    pub name: String,
    kind: &'static str,
    pub table: String,
    pub target: String,
    pub state: &'static str,
    /// One at which the table was as the target has it.
    snapshot: Option<u64>,
    pub lag_seconds: Option<f64>,
    pub rows_written: u64,
    pub detail: Option<String>,
}

pub(crate) fn sink_rows(engine: &Engine, head: &Snapshot) -> Result<Vec<SinkRow>> {
    let mut rows = Vec::new();
    for (name, settings) in &engine.project().settings.sinks {
        let status = engine.live.sinks.lock().get(name).cloned().unwrap_or_default();
        let named = settings.tables().into_iter().filter(|table| !table.contains('*'));
        let taken =
            user_tables(head).map(|table| table.name()).filter(|table| settings.takes(table));
        for table in named.chain(taken).collect::<BTreeSet<_>>() {
            let Position { has, next, .. } = Position::of(head, name, settings, table)?;
            let newest = head.table(table).map(|table| Mark::of(head, table)).transpose()?;
            let error = status.errors.get(table).or(status.errors.get("")).cloned();
            let is_current = match (&has, &newest) {
                _ if settings.is_catalog() => POSITIONS.has(head, &key(name, table)),
                (Some(has), Some(newest)) => has.is_like(newest) && next.is_none(),
                _ => false,
            };
            let changed_at = || engine.time_of(newest.as_ref()?.version);
            let since = next.as_ref().map(|next| next.since).or_else(changed_at);
            rows.push(SinkRow {
                name: name.clone(),
                kind: settings.kind(),
                table: table.into(),
                target: settings.target(table),
                state: match () {
                    () if error.is_some() => "failing",
                    () if newest.is_none() => "waiting",
                    () if is_current => "current",
                    () if next.is_some_and(|next| next.is_copy || has.is_none()) => "copying",
                    () => "behind",
                },
                snapshot: has.map(|has| if is_current { head.number() } else { has.snapshot }),
                lag_seconds: match is_current {
                    true => Some(0.0),
                    false => since.map(|time| (engine.context.now() - time).as_seconds_f64()),
                },
                rows_written: status.rows.get(table).copied().unwrap_or_default(),
                detail: error.or(newest.is_none().then(|| format!("{table} is not stored yet"))),
            });
        }
    }
    Ok(rows)
}

pub(crate) fn sinks_batch(rows: &[SinkRow]) -> Result<RecordBatch> {
    Columns::of(rows)
        .text("name", |row| &row.name)
        .text("type", |row| row.kind)
        .text("table_name", |row| &row.table)
        .text("target", |row| &row.target)
        .text("state", |row| row.state)
        .count("snapshot", |row| row.snapshot)
        .number("lag_seconds", |row| row.lag_seconds)
        .count("rows_written", |row| row.rows_written)
        .maybe_text("detail", |row| row.detail.as_ref())
        .finish()
}

/// One for each sink that fails, since its tables mostly fail together.
pub(crate) fn sink_troubles(live: &Live) -> Vec<Trouble> {
    let trouble = |(name, status): (&String, &SinkStatus)| {
        let (_, error) = status.errors.first_key_value()?;
        let tables: Vec<_> =
            status.errors.keys().filter(|table| !table.is_empty()).cloned().collect();
        let with =
            if tables.is_empty() { String::new() } else { format!(" with {}", tables.join(", ")) };
        Some(Trouble {
            subject: name.clone(),
            kind: SinkStatus::TROUBLE.into(),
            message: format!("the sink {name} is failing{with}: {error}"),
            outcome: Outcome::Failed,
            next: "lakefeed check".into(),
            source: None,
        })
    };
    live.sinks.lock().iter().filter_map(trouble).collect()
}

impl SinkStatus {
    pub const TROUBLE: &str = "sink";
}

impl Engine {
    /// Adds what is wrong with the sinks' tables and with their prerequisites.
    pub(crate) fn check_sinks(&self, head: &Snapshot, rehearsal: &Rehearsal, report: &mut Report) {
        for (name, settings) in &self.project().settings.sinks {
            for problem in self.missing_tables(settings, rehearsal) {
                report.note(Outcome::Invalid, format!("error: the sink {name}: {problem}"));
            }
            let tables = rehearsal.tables.values().filter(|table| {
                !table.is_hidden()
                    && !table.name().starts_with("system.")
                    && settings.takes(table.name())
            });
            let copies = tables.map(|table| {
                let key = rehearsal.keys.get(table.name()).cloned().unwrap_or_default();
                let after = TableVersion::new(table.clone(), &key);
                let (lake_id, snapshot) = (head.lake_id(), head.number());
                Step { lake_id, snapshot, previous_snapshot: 0, before: None, after, is_copy: true }
            });
            let result =
                lakefeed_sinks::open(name, self.project()).and_then(|outlet| match outlet {
                    Outlet::Rows(mut sink) => sink.check(&copies.collect::<Vec<_>>()),
                    Outlet::Catalog(mut catalog) => catalog.check(),
                });
            if let Err(error) = result {
                report.note(Outcome::Failed, format!("error: the sink {name}: {error:#}"));
            }
        }
    }

    /// Why tables that the sink names will never reach it.
    fn missing_tables(&self, settings: &SinkSettings, rehearsal: &Rehearsal) -> Vec<String> {
        let named = settings.tables().into_iter().filter(|table| !table.contains('*'));
        let problems = named.filter_map(|table| match rehearsal.graph.nodes.get(table) {
            Some(node) if node.model.header.view => {
                Some(format!("{table} is a view, which stores nothing"))
            }
            Some(_) => None,
            None if rehearsal.tables.contains_key(table)
                || self.context.source_of(table).is_some() =>
            {
                None
            }
            None => {
                let stored = rehearsal.tables.keys().filter(|name| !name.starts_with('_'));
                Some(unknown("table", table, stored.chain(&rehearsal.graph.order)))
            }
        });
        problems.collect()
    }
}
