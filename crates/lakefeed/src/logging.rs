//! Progress and logs, on standard error.

use std::fmt;
use std::io::IsTerminal;
use std::sync::OnceLock;

use chrono::{SecondsFormat, Utc};
use serde_json::json;
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::cli::LogFormat;

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// Prints a command's message, at whatever level the log is.
pub fn say(message: &str) {
    let level = match message.split_once(": ") {
        Some(("error", _)) => "ERROR",
        Some(("warning", _)) => "WARN",
        _ => "INFO",
    };
    match FORMAT.get() {
        Some(LogFormat::Json) => {
            eprintln!("{}", json!({"time": now(), "level": level, "message": message}))
        }
        _ => eprintln!("{message}"),
    }
}

pub fn start(format: LogFormat) {
    FORMAT.get_or_init(|| format);
    let filter = EnvFilter::try_from_env("LAKEFEED_LOG");
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter.unwrap_or_else(|_| EnvFilter::new("error,lakefeed=info")))
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .with_ansi(std::io::stderr().is_terminal());
    let clock: fn(&mut Writer) -> fmt::Result = |out| out.write_str(&now());
    match format {
        LogFormat::Text => logs.with_target(false).with_timer(clock).init(),
        LogFormat::Json => logs.event_format(JsonLines).init(),
    }
}

fn now() -> String {
    Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true)
}

struct JsonLines;

impl<S, N> FormatEvent<S, N> for JsonLines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let mut line = json!({"time": now(), "level": event.metadata().level().as_str()});
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            line[field.name()] = format!("{value:?}").into();
        });
        writeln!(out, "{line}")
    }
}
