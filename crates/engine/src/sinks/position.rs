//! How far each sink is with each table.

use std::collections::BTreeMap;

use anyhow::Result;
use lakefeed_lake::{Snapshot, Table};
use lakefeed_project::SinkSettings;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::calendar::Time;
use crate::model::digest;
use crate::stored::{KEYS, Shelf};

/// By [`key`].
pub(super) const POSITIONS: Shelf<Position> = Shelf::named("sink_positions");

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Position {
    /// A digest of the lake's id and the target's settings. Under another, the position is void.
    pub destination: String,
    /// What the target holds, but for what `next` has changed. A catalog has neither.
    pub has: Option<Mark>,
    /// The snapshot of the last step that succeeded. That of `has` moves on without a step.
    pub written_at: u64,
    /// Committed before its first write, so that after a kill the same step is taken again.
    pub next: Option<Intent>,
}

/// One version of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Mark {
    /// One that has this version. It is kept from expiring.
    pub snapshot: u64,
    pub uuid: Uuid,
    pub version: u64,
    pub key: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Intent {
    pub to: Mark,
    /// The sink has asked for a copy.
    pub is_copy: bool,
    /// When the sink was seen to be behind.
    pub since: Time,
}

impl Position {
    pub fn first(head: &Snapshot, settings: &SinkSettings, table: &str) -> Self {
        let destination = digest(&format!("{} {}", head.lake_id(), settings.destination(table)));
        Self { destination, ..Self::default() }
    }

    /// The stored one, unless that is void.
    pub fn of(head: &Snapshot, sink: &str, settings: &SinkSettings, table: &str) -> Result<Self> {
        let (first, stored) =
            (Self::first(head, settings, table), POSITIONS.get(head, &key(sink, table))?);
        Ok(stored.filter(|stored| stored.destination == first.destination).unwrap_or(first))
    }

    pub fn marks(&self) -> impl Iterator<Item = &Mark> {
        self.has.iter().chain(self.next.iter().map(|next| &next.to))
    }
}

impl Mark {
    pub fn of(head: &Snapshot, table: &Table) -> Result<Self> {
        let key = KEYS.get(head, table.name())?.unwrap_or_default().to_vec();
        Ok(Self { snapshot: head.number(), uuid: table.uuid(), version: table.version(), key })
    }

    pub fn is_of(&self, table: &Table) -> bool {
        (self.uuid, self.version) == (table.uuid(), table.version())
    }

    /// Whether the two differ at most in their snapshot.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.uuid, self.version, &self.key) == (other.uuid, other.version, &other.key)
    }
}

pub(super) fn key(sink: &str, table: &str) -> String {
    format!("{sink} {table}")
}

pub(super) fn table_of<'a>(key: &'a str, sink: &str) -> Option<&'a str> {
    key.strip_prefix(sink)?.strip_prefix(' ')
}

/// For the record of a snapshot that only moves positions.
pub(super) fn note() -> Value {
    json!({"operation": "sink"})
}

/// The snapshots from which sinks go on.
pub(crate) fn pinned_by_sinks(head: &Snapshot) -> Result<Vec<u64>> {
    let positions: BTreeMap<_, _> = POSITIONS.all(head)?;
    Ok(positions.values().flat_map(Position::marks).map(|mark| mark.snapshot).collect())
}
