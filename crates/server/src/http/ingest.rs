use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use lakefeed_sources::{Post, PostError, Receipt};
use tokio::sync::Semaphore;

use super::refusal::{declared_length, read_body};
use super::{Caller, Refusal, Shared};

/// Bounds the bodies in memory, however many clients post at once.
const BODIES_BYTES: usize = 256 << 20;
static ROOM: Semaphore = Semaphore::const_new(BODIES_BYTES);

pub(super) async fn ingest(
    State(api): Shared,
    Caller(rights): Caller,
    Path(name): Path<String>,
    request: Request,
) -> Result<Json<Receipt>, Refusal> {
    if !rights.may_ingest(&name) {
        return Err(Refusal::forbidden(format!("post to `{name}`")));
    }
    let source = api.served.http_sources.get(&name).ok_or_else(|| {
        Refusal::new(
            StatusCode::NOT_FOUND,
            format!("`{name}` is not a source of type http, or this process only reads"),
        )
    })?;
    let encoding = header(&request, "content-encoding")?.map(|text| text.to_ascii_lowercase());
    let gzip = match encoding.as_deref() {
        None | Some("identity") => false,
        Some("gzip" | "x-gzip") => true,
        Some(other) => {
            let message = format!("the encoding `{other}` is not supported; use gzip or none");
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
    };
    let idempotency_key = header(&request, "idempotency-key")?;

    let limit_bytes = source.max_body_bytes();
    let share = declared_length(&request).unwrap_or(limit_bytes).min(limit_bytes).min(BODIES_BYTES);
    let mut room = ROOM.acquire_many(share as u32).await.map_err(anyhow::Error::from)?;
    let body = read_body(request, limit_bytes).await?;
    drop(room.split(share.saturating_sub(body.len())));
    source.ingest(Post { body, gzip, idempotency_key }).await.map(Json).map_err(|error| {
        let status = match error {
            PostError::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            PostError::Full => StatusCode::TOO_MANY_REQUESTS,
            PostError::Invalid(_) => StatusCode::BAD_REQUEST,
            PostError::KeyReused => StatusCode::UNPROCESSABLE_ENTITY,
            PostError::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Refusal::new(status, error)
    })
}

fn header(request: &Request, name: &str) -> Result<Option<String>, Refusal> {
    let text = request.headers().get(name).map(|value| value.to_str().map(str::to_owned));
    text.transpose().map_err(|_| Refusal::bad_request(format!("the header {name} is not ASCII")))
}
