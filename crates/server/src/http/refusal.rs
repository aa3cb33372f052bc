//! Error replies, and reading request bodies within limits.

use std::fmt::Display;
use std::time::Duration;

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use futures::StreamExt;
use lakefeed_engine::Invalid;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::queries::TimedOut;

const LARGEST_JSON_BYTES: usize = 1 << 20;
/// The longest pause in the middle of a body.
const BODY_PAUSE: Duration = Duration::from_secs(10);

/// Answered as `{"error": message}`.
pub(super) struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn forbidden(action: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, format!("this token may not {action}"))
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        let status = if error.is::<Invalid>() {
            StatusCode::BAD_REQUEST
        } else if error.is::<TimedOut>() {
            StatusCode::GATEWAY_TIMEOUT
        } else {
            StatusCode::INTERNAL_SERVER_ERROR
        };
        Self::new(status, format!("{error:#}"))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(json!({"error": self.message}))).into_response();
        let (name, value) = match self.status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                (header::RETRY_AFTER, "1")
            }
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

pub(super) fn declared_length(request: &Request) -> Option<usize> {
    request.headers().get(header::CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

pub(super) async fn read_body(request: Request, limit_bytes: usize) -> Result<Bytes, Refusal> {
    let too_large = || {
        let message = format!("the body is larger than the limit of {limit_bytes} bytes");
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let stalled = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body stopped arriving");
    let declared = declared_length(&request).unwrap_or(0);
    if declared > limit_bytes {
        return Err(too_large());
    }
    let mut body = BytesMut::with_capacity(declared);
    let mut chunks = request.into_body().into_data_stream();
    while let Some(chunk) =
        tokio::time::timeout(BODY_PAUSE, chunks.next()).await.map_err(stalled)?
    {
        let chunk = chunk.map_err(Refusal::bad_request)?;
        if body.len() + chunk.len() > limit_bytes {
            return Err(too_large());
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body.freeze())
}

pub(super) async fn read_json<T: DeserializeOwned>(request: Request) -> Result<T, Refusal> {
    let body = read_body(request, LARGEST_JSON_BYTES).await?;
    serde_json::from_slice(&body).map_err(|error| {
        Refusal::bad_request(format!("the body is not the expected JSON: {error}"))
    })
}
