//! Tells a fault of the query from one of the cluster. Ballista passes on only a debug print of
//! either, so the executor wraps the message in a form that survives this.

use arrow::error::ArrowError;
use ballista_core::error::BallistaError;
use base64::prelude::{BASE64_STANDARD, Engine};
use datafusion::common::DataFusionError;

const QUERY: &str = "lakefeed-query<";
const MEMORY: &str = "lakefeed-memory<";
const PASSING: &str = "lakefeed-passing<";

pub(crate) enum Failure {
    /// It would fail in the same way anywhere.
    Query(DataFusionError),
    /// Another attempt may succeed.
    Passing(String),
    /// Nothing can be attempted for now.
    Down(String),
}

/// Keeps the errors of DataFusion and Arrow as they are, on their way through the lake's calls.
pub(crate) fn from_lake(error: anyhow::Error) -> DataFusionError {
    let converted = error.downcast::<DataFusionError>();
    let converted = converted.or_else(|error| error.downcast::<ArrowError>().map(Into::into));
    converted.unwrap_or_else(|error| DataFusionError::External(format!("{error:#}").into()))
}

fn wrapped(kind: &str, message: &str) -> String {
    format!("{kind}{}>", BASE64_STANDARD.encode(message))
}

/// Ends a job at once, so that it is sent again.
pub(crate) fn start_over(reason: &str) -> DataFusionError {
    DataFusionError::Execution(wrapped(PASSING, reason))
}

/// A task's error, as the scheduler is to get it.
pub(crate) fn wrap(error: DataFusionError) -> DataFusionError {
    use DataFusionError::{Execution, External, IoError, ResourcesExhausted};
    let mut root = error.find_root();
    while let External(inner) = root
        && let Some(BallistaError::DataFusionError(cause)) = inner.downcast_ref()
    {
        root = cause.find_root();
    }
    let is_transport = |error: &ArrowError| {
        matches!(
            error,
            ArrowError::IpcError(_) | ArrowError::IoError(..) | ArrowError::ExternalError(_)
        )
    };
    // The scheduler runs a task again after an I/O error.
    let passing = || IoError(std::io::Error::other(wrapped(PASSING, &root.message())));
    match root {
        External(inner) => match inner.downcast_ref() {
            Some(BallistaError::ArrowError(cause)) if !is_transport(cause) => {
                Execution(wrapped(QUERY, &cause.to_string()))
            }
            // By this the scheduler learns which results were lost with an executor.
            Some(BallistaError::FetchFailed(..)) => error,
            _ => passing(),
        },
        IoError(_) => passing(),
        DataFusionError::ArrowError(inner, _) if is_transport(inner) => passing(),
        ResourcesExhausted(_) => Execution(wrapped(MEMORY, &root.message())),
        _ => Execution(wrapped(QUERY, &root.message())),
    }
}

impl Failure {
    /// From what the scheduler says of a failed job.
    pub fn unwrap(report: String) -> Self {
        let message = |kind| {
            let (encoded, _) = report.split_once(kind)?.1.split_once('>')?;
            String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()
        };
        let own = message(QUERY).map(DataFusionError::Execution);
        match own.or_else(|| message(MEMORY).map(DataFusionError::ResourcesExhausted)) {
            Some(error) => Self::Query(error),
            None => Self::Passing(message(PASSING).unwrap_or(report)),
        }
    }
}
