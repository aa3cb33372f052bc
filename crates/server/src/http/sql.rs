use anyhow::{Result, bail};
use arrow::datatypes::{FieldRef, Schema};
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use datafusion::common::ScalarValue;
use futures::{StreamExt, TryStreamExt, stream};
use lakefeed_engine::{Answer, Invalid, Query};
use lakefeed_project::ColumnType;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Caller, Refusal, Shared, read_json};
use crate::{Layout, RowEncoder};

pub const ARROW_STREAM: &str = "application/vnd.apache.arrow.stream";
pub const SNAPSHOT_HEADER: &str = "lakefeed-snapshot";

/// A result up to this size is complete before its status is sent.
const CHUNK_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SqlRequest {
    query: String,
    params: Option<Vec<Value>>,
    at: Option<Value>,
}

pub(super) async fn sql(
    State(api): Shared,
    Caller(rights): Caller,
    request: Request,
) -> Result<Response, Refusal> {
    if !rights.may_query() {
        return Err(Refusal::forbidden("read tables"));
    }
    let accept = request.headers().get(header::ACCEPT).and_then(|value| value.to_str().ok());
    let (layout, content_type) = match accept.unwrap_or_default() {
        accept if accept.contains(ARROW_STREAM) => (Layout::Arrow, ARROW_STREAM),
        accept if accept.contains("text/csv") => (Layout::Csv, "text/csv; charset=utf-8"),
        _ => (Layout::JsonArrays, "application/json"),
    };
    let SqlRequest { query, params, at } = read_json(request).await?;
    let query = Query {
        sql: query,
        params: params.into_iter().flatten().map(parameter).collect::<Result<_>>()?,
        at: at.map(|at| at.as_str().map_or_else(|| at.to_string(), str::to_owned)),
        readable: rights.readable(),
        ..Query::default()
    };
    let answer = api.queries.run(query).await?;
    let headers = [
        (header::CONTENT_TYPE.as_str(), content_type.to_owned()),
        (SNAPSHOT_HEADER, answer.snapshot.to_string()),
    ];
    let (first, rest) = Reply::start(layout, answer)?.next_chunk().await?;
    if rest.is_none() {
        return Ok((headers, first).into_response());
    }
    // A later error breaks the connection, so that no client takes a part for the whole.
    let later = stream::try_unfold(rest, |reply| async move {
        match reply {
            Some(reply) => reply.next_chunk().await.map(Some),
            None => Ok(None),
        }
    })
    .inspect_err(|error| tracing::warn!("a query failed after its first rows: {error:#}"));
    Ok((headers, Body::from_stream(stream::iter([Ok(first)]).chain(later))).into_response())
}

fn parameter(value: Value) -> Result<ScalarValue> {
    Ok(match value {
        Value::Null => ScalarValue::Null,
        Value::Bool(flag) => flag.into(),
        Value::String(text) => text.into(),
        Value::Number(number) => match (number.as_i64(), number.as_u64()) {
            (Some(whole), _) => whole.into(),
            (None, Some(large)) => ScalarValue::Decimal128(Some(large.into()), 20, 0),
            (None, None) => number.as_f64().into(),
        },
        _ => bail!(Invalid("a parameter must be a text, a number, true, false or null".into())),
    })
}

pub(super) fn describe_columns(schema: &Schema) -> Value {
    let describe = |field: &FieldRef| json!({"name": field.name(), "type": ColumnType::name_of(field.data_type())});
    schema.fields().iter().map(describe).collect()
}

struct Reply {
    answer: Answer,
    encoder: RowEncoder,
    pending: Vec<u8>,
    ending: &'static [u8],
}

impl Reply {
    fn start(layout: Layout, answer: Answer) -> Result<Self> {
        let (mut pending, mut ending) = (Vec::new(), &b""[..]);
        if layout == Layout::JsonArrays {
            let columns = describe_columns(&answer.schema);
            let snapshot = answer.snapshot;
            pending = format!(r#"{{"snapshot":{snapshot},"columns":{columns},"rows":"#).into();
            ending = b"}\n";
        }
        let encoder = RowEncoder::start(layout, &answer.schema, &mut pending)?;
        Ok(Self { answer, encoder, pending, ending })
    }

    /// The next bytes, and the reply again unless those were its last.
    async fn next_chunk(mut self) -> Result<(Vec<u8>, Option<Self>)> {
        let mut chunk = std::mem::take(&mut self.pending);
        while let Some(batch) = self.answer.batches.try_next().await? {
            self.encoder.write(&batch, &mut chunk)?;
            if chunk.len() >= CHUNK_BYTES {
                return Ok((chunk, Some(self)));
            }
        }
        self.encoder.finish(&mut chunk)?;
        chunk.extend(self.ending);
        Ok((chunk, None))
    }
}
