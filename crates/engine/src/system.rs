//! The system tables that are worked out from a snapshot when a query reads them.

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use itertools::Itertools;
use lakefeed_lake::{FileInfo, Record, RecordKind, Snapshot};
use lakefeed_project::OnFail;
use lakefeed_sources::Progress;
use lakefeed_sql::Catalog;
use serde_json::{Map, Value};

use crate::Engine;
use crate::calendar::Time;
use crate::columns::{Columns, json_rows};
use crate::commands::lineage::{edges, edges_batch};
use crate::model::{RUNS_TABLE, runs_batch};
use crate::sinks::{sink_rows, sinks_batch};
use crate::stored::{
    CheckResult, DEFINITIONS, LOADED, PLAIN, REFUSED, RESYNCS, STANDINGS, TAGS, user_tables,
};
use crate::upkeep::health_batch;

/// Without a snapshot, it gives no rows.
type Builder = fn(Option<(&Engine, &Snapshot)>) -> Result<RecordBatch>;

static TABLES: LazyLock<Vec<(&str, SchemaRef, Builder)>> = LazyLock::new(|| {
    let builders: [(&str, Builder); 10] = [
        ("system.snapshots", |at| {
            snapshots(&rows(at, all_records)?, at.map(|(_, snapshot)| snapshot))
        }),
        ("system.tables", |at| tables(&rows(at, table_rows)?)),
        ("system.files", |at| files(&rows(at, file_rows)?)),
        ("system.health", |at| health_batch(&rows(at, Engine::health)?)),
        ("system.sources", |at| sources(&rows(at, source_rows)?)),
        ("system.sinks", |at| sinks_batch(&rows(at, sink_rows)?)),
        ("system.checks", |at| checks(&rows(at, check_rows)?)),
        ("system.quarantine", |at| quarantine(&rows(at, quarantined_rows)?)),
        ("system.lineage", |at| edges_batch(&rows(at, edges)?)),
        // Stands in until the first run creates the table.
        (RUNS_TABLE, |_| runs_batch(&[])),
    ];
    builders
        .into_iter()
        .filter_map(|(name, build)| Some((name, build(None).ok()?.schema(), build)))
        .collect()
});

fn rows<T>(
    at: Option<(&Engine, &Snapshot)>,
    list: fn(&Engine, &Snapshot) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    at.map_or(Ok(Vec::new()), |(engine, snapshot)| list(engine, snapshot))
}

pub(crate) fn schemas() -> impl Iterator<Item = (&'static str, SchemaRef)> {
    TABLES.iter().map(|(name, schema, _)| (*name, schema.clone()))
}

pub(crate) fn add_tables(
    catalog: &mut Catalog,
    engine: &Engine,
    snapshot: &Arc<Snapshot>,
    is_wanted: impl Fn(&str) -> bool,
) {
    for (name, schema, build) in TABLES.iter().filter(|(name, ..)| is_wanted(name)) {
        let (engine, snapshot) = (engine.clone(), snapshot.clone());
        catalog.add_computed(*name, schema.clone(), move || build(Some((&engine, &snapshot))));
    }
}

fn all_records(engine: &Engine, snapshot: &Snapshot) -> Result<Vec<Record>> {
    let mut numbers = engine.lake().numbers()?;
    numbers.retain(|number| *number <= snapshot.number());
    engine.lake().records(&numbers)
}

/// Each record, with the tags that it has in `tagging`.
pub(crate) fn snapshots(records: &[Record], tagging: Option<&Snapshot>) -> Result<RecordBatch> {
    let tags = tagging.map(|snapshot| TAGS.all(snapshot)).transpose()?.unwrap_or_default();
    let shown = |record: &'_ Record| {
        let changed = record.tables.clone().into_iter().filter(|(name, _)| !name.starts_with('_'));
        changed.filter(|_| record.kind == RecordKind::Commit).collect::<Vec<_>>()
    };
    let operation = |record: &Record| match record.note["operation"].as_str() {
        Some(operation) => operation.to_owned(),
        None if record.kind == RecordKind::Commit => "tick".into(),
        None => "flush".into(),
    };
    Columns::of(records)
        .count("snapshot_id", |record| record.snapshot_id)
        .time("created_at", |record| record.created_at)
        .text("operation", operation)
        .count("rows_added", |record| {
            shown(record).iter().map(|(_, table)| table.added).sum::<u64>()
        })
        .count("rows_removed", |record| {
            shown(record).iter().map(|(_, table)| table.removed).sum::<u64>()
        })
        .text("table_version", |record| {
            Value::Object(
                shown(record)
                    .into_iter()
                    .map(|(name, _)| (name, record.snapshot_id.into()))
                    .collect::<Map<_, _>>(),
            )
        })
        .maybe_text("source_range", |record| record.note.get("source_range"))
        .maybe_text("records", |record| record.note.get("records"))
        .maybe_text("definitions", |record| record.note.get("definitions"))
        .maybe_text("tags", |record| {
            let names = tags.iter().filter(|(_, number)| **number == record.snapshot_id);
            names.map(|(name, _)| name.clone()).reduce(|all, name| format!("{all}, {name}"))
        })
        .maybe_text("asked_by", |record| record.note["by"].as_str())
        .maybe_text("pipeline_run_id", |record| record.note["pipeline_run_id"].as_str())
        .text("checksum", |record| format!("{:016x}", record.checksum))
        .finish()
}

#[derive(Default)]
pub(crate) struct TableRow {
    pub name: String,
    pub kind: &'static str,
    pub state: &'static str,
    pub rows: Option<u64>,
    pub refresh: Option<&'static str>,
    pub refresh_seconds: Option<f64>,
    pub version: Option<u64>,
    pub updated_at: Option<Time>,
    /// A snapshot at which its inputs were as it read them, if they have moved on.
    pub as_of: Option<u64>,
    pub source: Option<String>,
    pub detail: Option<String>,
    pub description: Option<String>,
}

pub(crate) fn table_rows(engine: &Engine, snapshot: &Snapshot) -> Result<Vec<TableRow>> {
    let (definitions, mut standings) = (DEFINITIONS.all(snapshot)?, STANDINGS.all(snapshot)?);
    let (mut holds, mut refused) = (lakefeed_ingest::holds(snapshot), REFUSED.all(snapshot)?);
    let stored = user_tables(snapshot).map(|table| table.name().to_owned());
    let names: BTreeSet<String> =
        stored.chain(standings.keys().chain(refused.keys()).cloned()).collect();
    let row = |name: String| {
        let (table, standing) = (snapshot.table(&name), standings.remove(&name));
        let header = definitions.get(&name).map(|model| &model.header);
        let is_model = header.is_some() || table.is_none();
        let source =
            engine.context.source_of(&name).filter(|_| !is_model && !PLAIN.has(snapshot, &name));
        let source = source.map(|(source, _)| source.to_owned());
        let stop = source
            .as_ref()
            .and_then(|source| engine.live.source(source).progress().stopped_tables.remove(&name));
        let (state, detail) = match (holds.remove(&name), stop, &standing) {
            (_, Some(reason), _) => ("stopped", Some(reason)),
            (Some(reason), ..) => ("held", Some(format!("its dependants are held: {reason}"))),
            _ if source.is_some()
                && (!LOADED.has(snapshot, &name) || RESYNCS.has(snapshot, &name)) =>
            {
                ("loading", None)
            }
            (.., Some(standing)) => (standing.state.name(), standing.reason.clone()),
            _ => ("current", None),
        };
        let (state, detail) = match refused.remove(&name) {
            Some(problem) if standing.is_none() && table.is_none() => ("invalid", Some(problem)),
            Some(problem) => (
                state,
                Some(
                    detail
                        .into_iter()
                        .chain([format!("its file was not taken: {problem}")])
                        .join("; "),
                ),
            ),
            None => (state, detail),
        };
        let built = standing.as_ref().and_then(|standing| standing.built.as_ref());
        TableRow {
            kind: match header {
                Some(header) if header.view => "view",
                _ if is_model => "model",
                _ if PLAIN.has(snapshot, &name) => "plain",
                _ => "source table",
            },
            rows: table.map(|table| table.rows()),
            refresh: built
                .filter(|_| is_model && table.is_some())
                .map(|built| if built.incremental { "incremental" } else { "full" }),
            refresh_seconds: engine
                .live
                .totals
                .lock()
                .refreshes
                .get(&name)
                .map(std::time::Duration::as_secs_f64),
            version: table.map(|table| table.version()),
            updated_at: table.and_then(|table| engine.time_of(table.version())),
            as_of: standing.and_then(|standing| standing.inputs_at.into_values().max()),
            description: header.and_then(|header| header.description.clone()),
            name,
            state,
            source,
            detail,
        }
    };
    Ok(names.into_iter().map(row).collect())
}

fn tables(rows: &[TableRow]) -> Result<RecordBatch> {
    Columns::of(rows)
        .text("name", |row| &row.name)
        .text("kind", |row| row.kind)
        .text("state", |row| row.state)
        .count("rows", |row| row.rows)
        .maybe_text("refresh", |row| row.refresh)
        .number("refresh_seconds", |row| row.refresh_seconds)
        .count("table_version", |row| row.version)
        .time("updated_at", |row| row.updated_at)
        .count("as_of_snapshot", |row| row.as_of)
        .maybe_text("source", |row| row.source.as_ref())
        .maybe_text("detail", |row| row.detail.as_ref())
        .maybe_text("description", |row| row.description.as_ref())
        .finish()
}

fn file_rows(_: &Engine, snapshot: &Snapshot) -> Result<Vec<(String, FileInfo)>> {
    let tables = snapshot.tables().filter(|table| !table.is_hidden());
    Ok(tables
        .flat_map(|table| table.files().into_iter().map(|file| (table.name().into(), file)))
        .collect())
}

fn files(rows: &[(String, FileInfo)]) -> Result<RecordBatch> {
    Columns::of(rows)
        .text("table_name", |(table, _)| table)
        .text("path", |(_, file)| &file.path)
        .count("bytes", |(_, file)| file.bytes)
        .count("rows", |(_, file)| file.rows)
        .finish()
}

pub(crate) struct SourceRow {
    pub name: String,
    kind: &'static str,
    pub state: &'static str,
    pub progress: Progress,
    pub detail: Option<String>,
}

pub(crate) fn source_rows(engine: &Engine, _: &Snapshot) -> Result<Vec<SourceRow>> {
    let rows = engine.project().settings.sources.iter().map(|(name, settings)| {
        let status = engine.live.source(name);
        let progress = status.progress();
        let stops = progress
            .stopped_tables
            .iter()
            .map(|(table, reason)| format!("{table} has stopped: {reason}"));
        let notes = status
            .error
            .into_iter()
            .chain(progress.activity.clone())
            .chain(stops)
            .chain(progress.warnings.clone());
        let detail = notes.reduce(|all, note| format!("{all}; {note}"));
        SourceRow {
            name: name.clone(),
            kind: settings.kind(),
            state: status.state.name(),
            progress,
            detail,
        }
    });
    Ok(rows.collect())
}

fn sources(rows: &[SourceRow]) -> Result<RecordBatch> {
    Columns::of(rows)
        .text("name", |row| &row.name)
        .text("type", |row| row.kind)
        .text("state", |row| row.state)
        .number("lag_seconds", |row| row.progress.lag_seconds)
        .count("lag_records", |row| row.progress.lag_records)
        .count("lag_bytes", |row| row.progress.lag_bytes)
        .count("retained_bytes", |row| row.progress.retained_bytes)
        .time("last_contact", |row| row.progress.last_contact)
        .maybe_text("detail", |row| row.detail.as_ref())
        .finish()
}

pub(crate) fn check_rows(_: &Engine, snapshot: &Snapshot) -> Result<Vec<(String, CheckResult)>> {
    let standings = STANDINGS.all(snapshot)?.into_iter();
    Ok(standings
        .flat_map(|(name, standing)| {
            standing.checks.into_iter().map(move |check| (name.clone(), check))
        })
        .collect())
}

fn checks(rows: &[(String, CheckResult)]) -> Result<RecordBatch> {
    Columns::of(rows)
        .text("table_name", |(table, _)| table)
        .text("name", |(_, check)| &check.name)
        .text("on_fail", |(_, check)| format!("{:?}", check.on_fail).to_lowercase())
        .flag("passed", |(_, check)| check.failure.is_none())
        .flag("accepted", |(_, check)| {
            check.failure.as_ref().is_some_and(|failure| failure.accepted)
        })
        .count("failing_rows", |(_, check)| {
            check.failure.as_ref().map_or(Some(0), |failure| failure.rows)
        })
        .time("failing_since", |(_, check)| check.failure.as_ref().map(|failure| failure.since))
        .maybe_text("detail", |(_, check)| check.failure.as_ref().map(|failure| &failure.detail))
        .maybe_text("sample", |(_, check)| {
            check.failure.as_ref().map(|failure| format!("[{}]", failure.sample.join(",")))
        })
        .finish()
}

/// The table, the check, and the row as JSON.
fn quarantined_rows(engine: &Engine, snapshot: &Snapshot) -> Result<Vec<[String; 3]>> {
    let mut rows = Vec::new();
    for (name, check) in check_rows(engine, snapshot)? {
        let table = check.table.filter(|_| check.on_fail == OnFail::Quarantine);
        let Some(table) = table.and_then(|table| snapshot.table(&table)) else { continue };
        for batch in table.scan(&table.all_columns()) {
            rows.extend(
                json_rows(&batch?)?.into_iter().map(|row| [name.clone(), check.name.clone(), row]),
            );
        }
    }
    Ok(rows)
}

fn quarantine(rows: &[[String; 3]]) -> Result<RecordBatch> {
    Columns::of(rows)
        .text("table_name", |[table, ..]| table)
        .text("check_name", |[_, check, _]| check)
        .text("row", |[.., row]| row)
        .finish()
}

impl Engine {
    /// When a snapshot was made, if it is still kept.
    pub(crate) fn time_of(&self, number: u64) -> Option<Time> {
        let known = self.live.times.lock().get(&number).copied();
        known.or_else(|| {
            let time = self.lake().record(number).ok()?.created_at;
            self.live.remember_time(number, time);
            Some(time)
        })
    }
}
