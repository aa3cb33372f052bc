//! The web console: its files, which hold no data, and what it needs beyond `/v1/sql`.

use std::sync::Arc;

use anyhow::Result;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router};
use lakefeed_engine::Invalid;
use lakefeed_lake::{IdSet, RecordKind, Table};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Api, Owner, Refusal, Shared, blocking};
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

async fn project(State(api): Shared, _: Owner) -> Json<Value> {
    Json(json!({"name": api.served.engine.project().settings.name, "buttons": api.served.buttons}))
}

/// The recent snapshots that changed the table, oldest first.
async fn history(
    State(api): Shared,
    _: Owner,
    Path(name): Path<String>,
) -> Result<Json<Value>, Refusal> {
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
    _: Owner,
    Path((name, number)): Path<(String, u64)>,
) -> Result<Json<Difference>, Refusal> {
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
