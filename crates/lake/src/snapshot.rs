//! The whole lake at one point of its log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::data_file::DataFile;
use crate::ids::IdSet;
use crate::lake::Lake;
use crate::log::{Body, Checkpoint, Owner, TableEntry};
use crate::shape::Shape;
use crate::table::{Table, TailBatch};

/// One namespace of a snapshot's state.
pub type StateMap = BTreeMap<String, Arc<Value>>;

static NO_STATE: StateMap = StateMap::new();

/// Sets one entry of the state, or with `None` removes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StateChange {
    pub namespace: String,
    pub key: String,
    /// A JSON `null` also removes it.
    pub value: Option<Value>,
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub(crate) number: u64,
    pub(crate) created_at: DateTime<Utc>,
    pub(crate) owner: Arc<Owner>,
    pub(crate) tables: BTreeMap<Arc<str>, Table>,
    pub(crate) state: BTreeMap<String, Arc<StateMap>>,
}

/// A [`TableEntry`] in memory.
pub(crate) struct Delta {
    pub version: u64,
    pub generation: u64,
    pub shape: Arc<Shape>,
    pub live: IdSet,
    pub files: Vec<Arc<DataFile>>,
    pub batches: Vec<TailBatch>,
}

impl Snapshot {
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn created_at(&self) -> DateTime<Utc> {
        self.created_at
    }

    /// Changes when a copy of the lake is adopted.
    pub fn lake_id(&self) -> uuid::Uuid {
        self.owner.lake_id
    }

    pub fn table(&self, name: &str) -> Option<&Table> {
        self.tables.get(name)
    }

    /// By name, hidden ones included.
    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.values()
    }

    /// What commits with the tables: source positions, definitions and the like.
    pub fn state(&self, namespace: &str) -> &StateMap {
        self.state.get(namespace).map_or(&NO_STATE, |entries| entries)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.state.keys().map(String::as_str)
    }

    pub fn tail_bytes(&self) -> usize {
        self.tables().map(Table::tail_bytes).sum()
    }

    pub(crate) fn restore(lake: &Lake, checkpoint: &Checkpoint, body: &Body) -> Result<Self> {
        let mut snapshot = Self {
            number: checkpoint.snapshot,
            created_at: checkpoint.created_at,
            owner: Arc::new(checkpoint.owner.clone()),
            tables: BTreeMap::new(),
            state: checkpoint.state.clone(),
        };
        checkpoint.tables.iter().try_for_each(|entry| snapshot.replay(lake, entry, body))?;
        Ok(snapshot)
    }

    pub(crate) fn replay(&mut self, lake: &Lake, entry: &TableEntry, body: &Body) -> Result<()> {
        let table = self
            .tables
            .entry(entry.name.as_str().into())
            .or_insert_with(|| Table::new(lake, &entry.name, entry.uuid));
        table.identity.next_id.fetch_max(entry.next_id, Ordering::Relaxed);
        let shape = entry.shape.as_ref().unwrap_or(&table.shape).clone();
        let mut batches = Vec::new();
        if let Some((blob, first_ids)) = &entry.rows {
            let rows = first_ids.iter().zip(body.batches(blob)?);
            batches.extend(rows.map(|(id, rows)| TailBatch::new(*id, shape.clone(), rows)));
        }
        table.apply(Delta {
            version: entry.version,
            generation: entry.generation,
            live: table.live.minus(&body.ids(&entry.removed)?).union(&body.ids(&entry.added)?),
            files: entry.files.iter().map(|meta| lake.data_file(meta)).collect(),
            shape,
            batches,
        })
    }

    pub(crate) fn change(&mut self, dropped: &[String], changes: &[StateChange]) {
        self.tables.retain(|name, _| !dropped.iter().any(|gone| **name == *gone));
        for StateChange { namespace, key, value } in changes {
            let entries = Arc::make_mut(self.state.entry(namespace.clone()).or_default());
            match value {
                None | Some(Value::Null) => entries.remove(key),
                Some(value) => entries.insert(key.clone(), Arc::new(value.clone())),
            };
            if entries.is_empty() {
                self.state.remove(namespace);
            }
        }
    }
}

impl Table {
    pub(crate) fn apply(&mut self, delta: Delta) -> Result<()> {
        if delta.generation != self.generation {
            (self.files, self.tail) = Default::default();
        }
        (self.version, self.generation) = (delta.version, delta.generation);
        (self.shape, self.live) = (delta.shape, delta.live);
        self.add_files(&delta.files);
        delta.batches.into_iter().try_for_each(|batch| self.push_tail(batch, 0))
    }

    /// An entry that changes nothing but the version.
    pub(crate) fn entry(&self, version: u64) -> TableEntry {
        TableEntry {
            name: self.name().into(),
            uuid: self.uuid(),
            version,
            generation: self.generation,
            next_id: self.identity.next_id.load(Ordering::Relaxed),
            shape: None,
            files: Vec::new(),
            added: 0..0,
            removed: 0..0,
            rows: None,
        }
    }
}
