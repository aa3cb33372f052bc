//! The HTTP routes. A handler that takes a [`Caller`] or an [`Owner`] needs a token.

mod caller;
mod changes;
mod console;
mod iceberg;
mod ingest;
mod metrics;
mod refusal;
mod sql;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use lakefeed_engine::{Command, Report};
use tokio_util::sync::CancellationToken;

pub use sql::{ARROW_STREAM, SNAPSHOT_HEADER};

use self::caller::{Caller, Owner};
use self::refusal::{Refusal, read_json};
use crate::Served;
use crate::access::Tokens;
use crate::queries::Queries;

/// What the handlers of one port share.
pub(crate) struct Api {
    pub served: Arc<Served>,
    pub tokens: Arc<Tokens>,
    pub queries: Queries,
    pub closing: CancellationToken,
}

type Shared = State<Arc<Api>>;

pub(crate) fn router(api: Api) -> Router {
    Router::new()
        .route("/healthz", get(health))
        .route("/metrics", get(metrics::metrics))
        .route("/v1/ingest/{source}", post(ingest::ingest))
        .route("/v1/sql", post(sql::sql))
        .route("/v1/command", post(command))
        .route("/v1/changes/{table}", get(changes::changes))
        .route("/v1/openapi.yaml", get(async |_: Caller| include_str!("openapi.yaml")))
        .nest("/iceberg", iceberg::router())
        .merge(console::router())
        .fallback(async || Refusal::new(StatusCode::NOT_FOUND, "there is no such route"))
        .with_state(Arc::new(api))
}

/// Runs a call to the lake, which blocks.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

async fn health(State(api): Shared) -> (StatusCode, &'static str) {
    if api.served.engine.is_ready() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
    }
}

async fn command(State(api): Shared, _: Owner, request: Request) -> Result<Json<Report>, Refusal> {
    let command: Command = read_json(request).await?;
    Ok(Json(api.queries.execute(command).await))
}
