//! Instants, and the documents that complete them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use apache_avro::types::Value as Avro;
use apache_avro::{Reader, Schema, Writer};
use chrono::{DateTime, NaiveDateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use super::files::{File, FileId};
use super::shape::Summary;

pub(super) const TIMELINE_FOLDER: &str = ".hoodie/timeline";
const INSTANT_FORMAT: &str = "%Y%m%d%H%M%S%3f";
const POSITION_KEY: &str = "lakefeed.position";

/// A millisecond in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Instant(i64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Action {
    Delta,
    Compaction,
    Replace,
}

/// A file of the timeline: the request for a commit, or the commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    pub instant: Instant,
    pub action: Action,
    pub completed: Option<Instant>,
}

/// Which rows a commit leaves the table with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Position {
    pub lake: Uuid,
    pub table: Uuid,
    pub snapshot: u64,
    /// The snapshot that had last changed the table.
    pub version: u64,
    pub shape: Summary,
}

pub(super) struct Written {
    pub file: File,
    /// The instant of the base file that it follows.
    pub previous: Option<Instant>,
    pub rows: usize,
    pub deletes: usize,
}

pub(super) struct Commit {
    pub request: Entry,
    pub operation: &'static str,
    pub written: Vec<Written>,
    /// The groups that it removes, each with its partition.
    pub replaced: Vec<(String, FileId)>,
}

impl Instant {
    pub(super) fn now() -> Self {
        Self(Utc::now().timestamp_millis())
    }

    /// Now, unless the clock has not passed `last`.
    pub(super) fn after(last: Option<Self>) -> Self {
        last.map_or_else(Self::now, |last| Self::now().max(Self(last.0 + 1)))
    }

    pub(super) fn minus(self, age: std::time::Duration) -> Self {
        let age = TimeDelta::from_std(age).unwrap_or(TimeDelta::MAX);
        Self(self.0.saturating_sub(age.num_milliseconds()))
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let time = NaiveDateTime::parse_from_str(text, INSTANT_FORMAT).ok()?;
        Some(Self(time.and_utc().timestamp_millis()))
    }
}

impl std::fmt::Display for Instant {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let time = DateTime::from_timestamp_millis(self.0).ok_or(std::fmt::Error)?;
        time.format(INSTANT_FORMAT).fmt(formatter)
    }
}

impl Action {
    fn name(self) -> &'static str {
        match self {
            Self::Delta => "deltacommit",
            Self::Compaction => "commit",
            Self::Replace => "replacecommit",
        }
    }
}

impl Entry {
    /// None for a file that Lakefeed would not have written.
    pub(super) fn parse(name: &str) -> Option<Self> {
        let (instant, completed, action) = match name.split(['_', '.']).collect::<Vec<_>>()[..] {
            [instant, action, "requested"] => (instant, None, action),
            [instant, completed, action] => (instant, Some(Instant::parse(completed)?), action),
            _ => return None,
        };
        let actions = [Action::Delta, Action::Compaction, Action::Replace];
        let action = actions.into_iter().find(|known| known.name() == action)?;
        Some(Self { instant: Instant::parse(instant)?, action, completed })
    }

    /// From the table's folder.
    pub(super) fn path(&self) -> String {
        let (instant, action) = (self.instant, self.action.name());
        match self.completed {
            Some(completed) => format!("{TIMELINE_FOLDER}/{instant}_{completed}.{action}"),
            None => format!("{TIMELINE_FOLDER}/{instant}.{action}.requested"),
        }
    }
}

impl Commit {
    /// An Avro file with one record.
    pub(super) fn document(&self, avro_schema: &str, position: &Position) -> Result<Vec<u8>> {
        let mut statistics: BTreeMap<&str, Vec<Value>> = BTreeMap::new();
        for Written { file, previous, rows, deletes } in &self.written {
            statistics.entry(&file.partition).or_default().push(json!({
                "fileId": file.id.to_string(),
                "path": file.path(),
                "partitionPath": file.partition,
                "prevCommit": previous.map_or("null".into(), |instant| instant.to_string()),
                "numWrites": rows,
                "numDeletes": deletes,
                "totalWriteBytes": file.bytes,
                "fileSizeInBytes": file.bytes,
                "logVersion": file.log_version,
                "logFiles": file.log_version.map(|_| [file.name()]),
            }));
        }
        let mut replaced: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        for (partition, id) in &self.replaced {
            replaced.entry(partition).or_default().push(id.to_string());
        }
        let record = json!({
            "partitionToWriteStats": statistics,
            "compacted": self.request.action == Action::Compaction,
            "extraMetadata": {"schema": avro_schema, POSITION_KEY: serde_json::to_string(position)?},
            "operationType": self.operation,
            "partitionToReplaceFileIds": replaced,
        });
        let schema = if self.request.action == Action::Replace { &*REPLACE } else { &*COMMIT };
        let mut writer = Writer::new(schema, Vec::new());
        writer.append(Avro::from(record).resolve(schema)?)?;
        Ok(writer.into_inner()?)
    }
}

/// A commit's document as it was read.
pub(super) struct Document(Value);

impl Document {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        Ok(Self(Reader::new(bytes)?.next().context("it is empty")??.try_into()?))
    }

    /// None if Lakefeed did not write it.
    pub(super) fn position(&self) -> Option<Position> {
        serde_json::from_str(self.0["extraMetadata"][POSITION_KEY].as_str()?).ok()
    }

    pub(super) fn replaced(&self) -> impl Iterator<Item = (String, FileId)> {
        let partitions = self.0["partitionToReplaceFileIds"].as_object().into_iter().flatten();
        partitions.flat_map(|(partition, ids)| {
            let ids = ids.as_array().into_iter().flatten();
            ids.filter_map(|id| Some((partition.clone(), FileId::parse(id.as_str()?)?)))
        })
    }
}

static COMMIT: LazyLock<Schema> = LazyLock::new(|| commit_schema("HoodieCommitMetadata", None));
static REPLACE: LazyLock<Schema> = LazyLock::new(|| {
    let ids = json!({"type": "map", "values": {"type": "array", "items": "string"}});
    commit_schema("HoodieReplaceCommitMetadata", Some(("partitionToReplaceFileIds", ids)))
});

/// The fields of Hudi's schema that Lakefeed fills. Readers give the rest their defaults.
fn commit_schema(name: &str, more: Option<(&str, Value)>) -> Schema {
    let record = |name: &str, fields: Vec<(&str, Value)>| {
        let optional =
            |(name, kind)| json!({"name": name, "type": ["null", kind], "default": null});
        let fields: Vec<_> = fields.into_iter().map(optional).collect();
        json!({"type": "record", "name": name, "namespace": "org.apache.hudi.avro.model", "fields": fields})
    };
    let texts = ["fileId", "path", "partitionPath", "prevCommit"].map(|it| (it, json!("string")));
    let counts = ["numWrites", "numDeletes", "totalWriteBytes", "fileSizeInBytes"];
    let mut statistic = [texts, counts.map(|it| (it, json!("long")))].concat();
    statistic.push(("logVersion", json!("int")));
    statistic.push(("logFiles", json!({"type": "array", "items": "string"})));
    let statistics = json!({"type": "array", "items": record("HoodieWriteStat", statistic)});
    let mut fields = vec![
        ("partitionToWriteStats", json!({"type": "map", "values": statistics})),
        ("compacted", json!("boolean")),
        ("extraMetadata", json!({"type": "map", "values": "string"})),
        ("operationType", json!("string")),
    ];
    fields.extend(more);
    Schema::parse(&record(name, fields)).expect("the schema is valid")
}
