//! The Prometheus text format.

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use super::{Caller, Refusal, Shared};

/// The name under which a limited token is allowed to scrape.
const AS_TABLE: &str = "system.metrics";

pub(super) async fn metrics(
    State(api): Shared,
    Caller(rights): Caller,
) -> Result<impl IntoResponse, Refusal> {
    if !rights.may_read(AS_TABLE) {
        return Err(Refusal::forbidden(format!("read {AS_TABLE}")));
    }
    let mut figures = api.served.engine.figures();
    figures.sort_by_key(|figure| figure.name);
    let mut text = String::new();
    for family in figures.chunk_by(|a, b| a.name == b.name) {
        let (name, help) = (family[0].name, family[0].help);
        let kind = if family[0].counter { "counter" } else { "gauge" };
        text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        for figure in family {
            let labels = figure.labels.iter().map(|(key, text)| format!("{key}={}", quote(text)));
            text += &match labels.collect::<Vec<_>>().join(",").as_str() {
                "" => format!("{name} {}\n", figure.value),
                labels => format!("{name}{{{labels}}} {}\n", figure.value),
            };
        }
    }
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}
