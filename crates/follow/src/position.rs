//! What commits with the copies: the snapshot of the other lake that they equal.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use lakefeed_lake::{Lake, Snapshot, Table};
use lakefeed_sources::Start;
use serde::{Deserialize, Serialize};

use crate::columns::Columns;

pub(crate) const POSITION_STATE: &str = "position";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Position {
    pub mark: Mark,
    /// By the name of the copy.
    pub tables: BTreeMap<String, Copied>,
}

impl Position {
    pub fn stored(start: &Start) -> Result<Self> {
        let stored = start.state.get(POSITION_STATE).map(Self::deserialize).transpose();
        Ok(stored.context("the stored position cannot be read")?.unwrap_or_default())
    }
}

/// Names one snapshot. A restore from a backup uses its number again, and `erase` rewrites it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub lake_id: String,
    pub number: u64,
    checksum: u64,
}

#[derive(PartialEq)]
pub(crate) enum Fate {
    Kept,
    Missing,
    Rewritten,
}

impl Mark {
    pub fn of(lake: &Lake, snapshot: &Snapshot) -> Result<Self> {
        let (lake_id, number) = (snapshot.lake_id().to_string(), snapshot.number());
        Ok(Self { lake_id, number, checksum: lake.record(number)?.checksum })
    }

    pub fn fate(&self, lake: &Lake) -> Result<Fate> {
        Ok(match lake.records(&[self.number])?.first() {
            Some(record) if record.checksum == self.checksum => Fate::Kept,
            Some(_) => Fate::Rewritten,
            None => Fate::Missing,
        })
    }
}

/// The version of a table that its copy equals.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Copied {
    pub uuid: String,
    version: u64,
    rows: u64,
    /// Of the copy's columns, in their order.
    pub field_ids: Vec<i32>,
}

impl Copied {
    pub fn of(table: &Table) -> Self {
        Self {
            uuid: table.uuid().to_string(),
            version: table.version(),
            rows: table.rows(),
            field_ids: Columns::of(table).field_ids,
        }
    }
}
