//! Changes as Debezium's JSON envelopes, without the embedded schema.

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::json::writer::NullableEncoder;
use lakefeed_formats::write_json;
use serde_json::json;

use crate::{Change, Step, json};

pub(super) struct Envelopes {
    /// The `source` member.
    source: String,
    now_ms: i64,
    is_copy: bool,
}

impl Envelopes {
    pub fn new(project: &str, step: &Step) -> Self {
        let (schema, table) = step.name().split_once('.').unwrap_or_default();
        let now_ms = chrono::Utc::now().timestamp_millis();
        let source = json!({
            "version": env!("CARGO_PKG_VERSION"), "connector": "lakefeed", "name": project,
            "ts_ms": now_ms, "snapshot": step.is_copy.to_string(), "db": project, "schema": schema,
            "table": table, "snapshot_id": step.snapshot,
        });
        Self { source: source.to_string(), now_ms, is_copy: step.is_copy }
    }

    /// Gives `send` each record's key and value. A deletion is followed by a tombstone, so that
    /// compaction removes its key.
    pub fn for_each_record<E: From<anyhow::Error>>(
        &self,
        change: &Change,
        key_columns: &[usize],
        mut send: impl FnMut(&[u8], Option<&[u8]>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (op, keyed) = match (&change.before, &change.after) {
            (None, Some(after)) => (if self.is_copy { "r" } else { "c" }, after),
            (Some(_), Some(after)) => ("u", after),
            (Some(before), None) => ("d", before),
            (None, None) => return Ok(()),
        };
        let end = format!(r#","source":{},"op":"{op}","ts_ms":{}}}"#, self.source, self.now_ms);
        let all: Vec<_> = (0..keyed.num_columns()).collect();
        let mut keys = Objects::new(Some(keyed), key_columns)?;
        let mut before = Objects::new(change.before.as_ref(), &all)?;
        let mut after = Objects::new(change.after.as_ref(), &all)?;
        let (mut key, mut value) = (Vec::new(), Vec::new());
        for row in 0..keyed.num_rows() {
            key.clear();
            keys.write(row, &mut key);
            value.clear();
            value.extend(br#"{"before":"#);
            before.write(row, &mut value);
            value.extend(br#","after":"#);
            after.write(row, &mut value);
            value.extend(end.as_bytes());
            send(&key, Some(&value))?;
            if change.after.is_none() {
                send(&key, None)?;
            }
        }
        Ok(())
    }
}

/// Writes rows as objects, or `null` where there are none. Each column comes with what precedes it.
struct Objects<'a>(Vec<(String, NullableEncoder<'a>)>);

impl<'a> Objects<'a> {
    fn new(rows: Option<&'a RecordBatch>, columns: &[usize]) -> Result<Self> {
        let Some(rows) = rows else { return Ok(Self(Vec::new())) };
        let members = columns.iter().enumerate().map(|(index, at)| {
            let field = &rows.schema_ref().fields()[*at];
            let label = format!("{}{}:", if index == 0 { '{' } else { ',' }, json!(field.name()));
            Ok((label, json::encoder(field, rows.column(*at))?))
        });
        Ok(Self(members.collect::<Result<_>>()?))
    }

    fn write(&mut self, row: usize, out: &mut Vec<u8>) {
        for (label, values) in &mut self.0 {
            out.extend(label.as_bytes());
            write_json(values, row, out);
        }
        out.extend(if self.0.is_empty() { &b"null"[..] } else { b"}" });
    }
}
