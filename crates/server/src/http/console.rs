//! The web console: its files, which hold no data, and what it needs beyond `/v1/sql`.

use std::sync::Arc;

use anyhow::Result;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use futures::TryStreamExt;
use lakefeed_engine::{Invalid, Query};
use lakefeed_lake::{IdSet, RecordKind, Table};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Api, Caller, Refusal, Shared, blocking};
use crate::access::Rights;
use crate::encode::json_objects;

/// How many of the newest snapshots a table's history is taken from.
const HISTORY_SNAPSHOTS: usize = 500;
const DIFF_ROWS: usize = 50;

macro_rules! files {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../console/", $name)))),+] };
}

const FILES: &[(&str, &str)] = &files![
    "index.html",
    "icon.svg",
    "style.css",
    "api.js",
    "app.js",
    "chart.js",
    "dom.js",
    "graph.js",
    "lineage.js",
    "pages/letters.js",
    "pages/overview.js",
    "pages/query.js",
    "pages/runs.js",
    "pages/table.js"
];

pub(super) fn router() -> Router<Arc<Api>> {
    let data = Router::new()
        .route("/v1/console/project", get(project))
        .route("/v1/console/tables", get(tables))
        .route("/v1/console/history/{table}", get(history))
        .route("/v1/console/history/{table}/{snapshot}", get(difference));
    FILES.iter().fold(data, |router, &(name, text)| {
        let path = if name == "index.html" { "/".into() } else { format!("/console/{name}") };
        router.route(&path, get(async move || file(name, text)))
    })
}

fn file(name: &str, text: &'static str) -> impl IntoResponse + use<> {
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, "default-src 'self'; frame-ancestors 'none'"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, text)
}

/// The project's name, and what this token can do in the console.
async fn project(State(api): Shared, Caller(rights): Caller) -> Result<Json<Value>, Refusal> {
    if !rights.may_query() {
        return Err(Refusal::forbidden("read tables"));
    }
    let buttons = api.served.buttons.iter().filter(|button| rights.may_ingest(button.source));
    Ok(Json(json!({
        "name": api.served.engine.project().settings.name,
        "buttons": Vec::from_iter(buttons),
        "readable": rights.readable(),
    })))
}

/// The rows of `system.tables`. A token that may not read it gets those of its own tables, without
/// the columns that may tell of others.
async fn tables(State(api): Shared, Caller(rights): Caller) -> Result<Json<Vec<Value>>, Refusal> {
    if !rights.may_query() {
        return Err(Refusal::forbidden("read tables"));
    }
    let sees_all = rights.may_read("system.tables");
    let columns = if sees_all { "*" } else { "* except (source, detail)" };
    let query = Query { sql: format!("select {columns} from system.tables"), ..Query::default() };
    let (mut batches, mut rows) = (api.queries.run(query).await?.batches, Vec::new());
    while let Some(batch) = batches.try_next().await? {
        let objects = serde_json::from_slice::<Vec<Value>>(&json_objects(&batch)?);
        rows.extend(objects.map_err(anyhow::Error::from)?);
    }
    rows.retain(|row| sees_all || row["name"].as_str().is_some_and(|name| rights.may_read(name)));
    Ok(Json(rows))
}

/// Hidden tables hold models' state, which may be rows of any table.
fn check_readable(rights: &Rights, name: &str) -> Result<(), Refusal> {
    let is_readable = rights.may_read(name) && !name.starts_with('_');
    is_readable.then_some(()).ok_or_else(|| Refusal::forbidden(format!("read `{name}`")))
}

/// The recent snapshots that changed the table, oldest first.
async fn history(
    State(api): Shared,
    Caller(rights): Caller,
    Path(name): Path<String>,
) -> Result<Json<Value>, Refusal> {
    check_readable(&rights, &name)?;
    let lake = api.served.engine.lake().clone();
    let records = blocking(move || {
        let numbers = lake.numbers()?;
        lake.records(&numbers[numbers.len().saturating_sub(HISTORY_SNAPSHOTS)..])
    });
    let commits = records.await?.into_iter().filter(|record| record.kind == RecordKind::Commit);
    let changes = commits.filter_map(|record| {
        let table = record.tables.get(&name)?;
        Some(json!({
            "snapshot": record.snapshot_id, "time": record.created_at,
            "added": table.added, "removed": table.removed, "rows": table.rows,
        }))
    });
    Ok(Json(changes.collect()))
}

#[derive(serde::Serialize)]
struct Difference {
    removed: Box<RawValue>,
    added: Box<RawValue>,
}

/// The first rows that one snapshot removed from the table and added to it.
async fn difference(
    State(api): Shared,
    Caller(rights): Caller,
    Path((name, number)): Path<(String, u64)>,
) -> Result<Json<Difference>, Refusal> {
    check_readable(&rights, &name)?;
    let lake = api.served.engine.lake().clone();
    let compare = move || {
        let at = |number| anyhow::Ok(lake.at(number)?.table(&name).cloned());
        let new =
            at(number)?.ok_or_else(|| Invalid(format!("snapshot {number} has no `{name}`")))?;
        let earlier = lake.numbers()?.into_iter().rfind(|earlier| *earlier < number);
        let old = earlier.map(at).transpose()?.flatten().filter(|old| old.uuid() == new.uuid());
        let old = old.unwrap_or_else(|| new.only(&IdSet::default()));
        let changes = new.changes_since(&old);
        let (removed, added) =
            (first_rows(&old, &changes.removed)?, first_rows(&new, &changes.added)?);
        Ok(Json(Difference { removed, added }))
    };
    Ok(blocking(compare).await?)
}

fn first_rows(table: &Table, ids: &IdSet) -> Result<Box<RawValue>> {
    let rows = table.take(&Vec::from_iter(ids.iter().take(DIFF_ROWS)), &table.all_columns())?;
    Ok(RawValue::from_string(String::from_utf8(json_objects(&rows)?)?)?)
}
