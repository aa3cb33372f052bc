use lakefeed_engine::Invalid;
use pgwire::messages::PgWireBackendMessage as Backend;
use pgwire::messages::response::ErrorResponse;

use crate::queries::TimedOut;

pub(super) const PROTOCOL_VIOLATION: &str = "08P01";
pub(super) const NOT_SUPPORTED: &str = "0A000";
pub(super) const INVALID_VALUE: &str = "22023";
pub(super) const CANCELLED: &str = "57014";

/// An error with a SQLSTATE of its own.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct Failure {
    code: &'static str,
    message: String,
}

pub(super) fn failure(code: &'static str, message: impl Into<String>) -> anyhow::Error {
    Failure { code, message: message.into() }.into()
}

pub(super) fn error_response(severity: &str, error: &anyhow::Error) -> Backend {
    let code = match error.downcast_ref::<Failure>() {
        Some(failure) => failure.code,
        None if error.is::<Invalid>() => "42000",
        None if error.is::<TimedOut>() => CANCELLED,
        None => "XX000",
    };
    let message = format!("{error:#}").replace('\0', "");
    let fields = [(b'S', severity), (b'V', severity), (b'C', code), (b'M', &message)];
    Backend::ErrorResponse(ErrorResponse::new(fields.map(|(key, text)| (key, text.into())).into()))
}
