//! The reading half of the Iceberg REST catalog. A schema is a namespace.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use lakefeed_engine::Engine;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Api, Caller, Refusal};
use crate::access::Rights;

pub(super) fn router() -> Router<Arc<Api>> {
    let read_only = async |_: Reader| {
        let refusal = Refusal::new(StatusCode::NOT_ACCEPTABLE, "this catalog is read-only");
        Error("UnsupportedOperationException", refusal)
    };
    Router::new()
        .route("/v1/config", get(config))
        .route("/v1/namespaces", get(namespaces))
        .route("/v1/namespaces/{schema}", get(namespace))
        .route("/v1/namespaces/{schema}/tables", get(tables))
        .route("/v1/namespaces/{schema}/tables/{name}", get(table))
        .method_not_allowed_fallback(read_only)
        .fallback(read_only)
}

/// A refusal with the name that Iceberg clients know it by.
struct Error(&'static str, Refusal);

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal.status {
            StatusCode::UNAUTHORIZED => "NotAuthorizedException",
            StatusCode::FORBIDDEN => "ForbiddenException",
            _ => "InternalServerError",
        };
        Self(kind, refusal)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let Self(kind, Refusal { status, message }) = self;
        let error = json!({"message": message, "type": kind, "code": status.as_u16()});
        (status, Json(json!({"error": error}))).into_response()
    }
}

/// The catalog as one token sees it.
struct Reader {
    engine: Engine,
    rights: Arc<Rights>,
    only_asks_existence: bool,
}

impl FromRequestParts<Arc<Api>> for Reader {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, api: &Arc<Api>) -> Result<Self, Error> {
        let Caller(rights) = Caller::from_request_parts(request, api).await?;
        if !rights.may_query() {
            return Err(Refusal::forbidden("read tables").into());
        }
        let engine = api.served.engine.clone();
        Ok(Self { engine, rights, only_asks_existence: request.method == Method::HEAD })
    }
}

impl Reader {
    fn tables(&self) -> Vec<(String, String)> {
        let snapshot = self.engine.snapshot();
        let visible =
            snapshot.tables().filter(|t| !t.is_hidden() && self.rights.may_read(t.name()));
        let names = visible.filter_map(|table| table.name().split_once('.'));
        names.map(|(schema, name)| (schema.into(), name.into())).collect()
    }

    fn tables_in(&self, schema: &str) -> Result<Vec<String>, Error> {
        let names = self.tables().into_iter().filter(|(of, _)| of == schema).map(|(_, name)| name);
        Some(Vec::from_iter(names)).filter(|names| !names.is_empty()).ok_or_else(|| {
            not_found("NoSuchNamespaceException", format!("there is no namespace `{schema}`"))
        })
    }

    fn found(&self, body: Value) -> Response {
        if self.only_asks_existence {
            StatusCode::NO_CONTENT.into_response()
        } else {
            Json(body).into_response()
        }
    }
}

fn not_found(kind: &'static str, message: String) -> Error {
    Error(kind, Refusal::new(StatusCode::NOT_FOUND, message))
}

async fn config(_: Reader) -> Json<Value> {
    let endpoints = [
        "GET /v1/{prefix}/namespaces",
        "GET /v1/{prefix}/namespaces/{namespace}",
        "HEAD /v1/{prefix}/namespaces/{namespace}",
        "GET /v1/{prefix}/namespaces/{namespace}/tables",
        "GET /v1/{prefix}/namespaces/{namespace}/tables/{table}",
        "HEAD /v1/{prefix}/namespaces/{namespace}/tables/{table}",
    ];
    Json(json!({"defaults": {}, "overrides": {}, "endpoints": endpoints}))
}

#[derive(Deserialize)]
struct Below {
    #[serde(default)]
    parent: String,
}

async fn namespaces(reader: Reader, Query(Below { parent }): Query<Below>) -> Json<Value> {
    let top_level = reader.tables().into_iter().filter(|_| parent.is_empty());
    Json(json!({"namespaces": BTreeSet::from_iter(top_level.map(|(schema, _)| [schema]))}))
}

async fn namespace(reader: Reader, Path(schema): Path<String>) -> Result<Response, Error> {
    reader.tables_in(&schema)?;
    Ok(reader.found(json!({"namespace": [schema], "properties": {}})))
}

async fn tables(reader: Reader, Path(schema): Path<String>) -> Result<Json<Value>, Error> {
    let names = reader.tables_in(&schema)?.into_iter();
    let identifiers = names.map(|name| json!({"namespace": [schema], "name": name}));
    Ok(Json(json!({"identifiers": Value::from_iter(identifiers)})))
}

async fn table(reader: Reader, Path(name): Path<(String, String)>) -> Result<Response, Error> {
    let full = format!("{}.{}", name.0, name.1);
    let missing = |why| not_found("NoSuchTableException", format!("the table `{full}` {why}"));
    let snapshot = reader.engine.snapshot();
    let table = snapshot.table(&full).filter(|_| reader.tables().contains(&name)).cloned();
    let table = table.ok_or_else(|| missing("does not exist"))?;
    let published =
        super::blocking(move || table.published_metadata()).await.map_err(Refusal::from)?;
    let (location, metadata) = published.ok_or_else(|| missing("awaits its first flush"))?;
    Ok(reader.found(json!({"metadata-location": location, "metadata": metadata, "config": {}})))
}
