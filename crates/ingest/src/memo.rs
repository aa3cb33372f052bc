//! What is remembered in the snapshot's state.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use lakefeed_lake::{Snapshot, StateChange};
use lakefeed_project::Keep;
use lakefeed_sources::SourceState;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Stamp;
use crate::drift::Guard;

pub(crate) const TABLES: &str = "ingest.tables";
pub(crate) const SOURCES: &str = "ingest.sources";
pub(crate) const HOLDS: &str = "ingest.holds";
pub(crate) const LAGGING: &str = "ingest.lagging";

/// So many marks span a `dedupe_window`, so a key is remembered a sixteenth too long at most.
const MARKS_PER_WINDOW: i64 = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TableMemo {
    pub source: String,
    /// The key that the source named, which serves where the settings give none.
    pub source_key: Vec<String>,
    /// The key and rule that the stored rows obey.
    pub key: Vec<String>,
    pub keep: Keep,
    pub schema_version: i64,
    pub window: WindowMarks,
    pub guard: Guard,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SourceMemo {
    pub clock: Stamp,
    /// While there are any, deletes are remembered, so that a replay cannot undo one.
    pub has_letters: bool,
}

/// Pairs of a time and a row id: the rows below that id had all arrived by then.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct WindowMarks(Vec<(Stamp, u64)>);

impl WindowMarks {
    pub fn mark(&mut self, now: Stamp, end_id: u64, window_micros: i64) {
        let step = (window_micros / MARKS_PER_WINDOW).max(1);
        self.0.pop_if(|(time, _)| *time / step == now / step);
        self.0.push((now, end_id));
        let expired = self.0.partition_point(|(time, _)| *time <= now - window_micros);
        self.0.drain(..expired.saturating_sub(1));
    }

    /// The rows below this id have left the window.
    pub fn floor(&self, now: Stamp, window_micros: i64) -> u64 {
        self.0.iter().rfind(|(time, _)| *time <= now - window_micros).map_or(0, |(_, id)| *id)
    }
}

pub(crate) fn source_namespace(source: &str) -> String {
    format!("source.{source}")
}

/// A source's committed position.
pub fn source_state(snapshot: &Snapshot, source: &str) -> SourceState {
    let entries = snapshot.state(&source_namespace(source)).iter();
    entries.map(|(key, value)| (key.clone(), (**value).clone())).collect()
}

/// The tables whose dependants are held, each with the reason.
pub fn holds(snapshot: &Snapshot) -> BTreeMap<String, String> {
    let entries = snapshot.state(HOLDS).iter().filter(|(table, _)| snapshot.table(table).is_some());
    entries.filter_map(|(table, why)| Some((table.clone(), why.as_str()?.into()))).collect()
}

/// The tables that lag behind their source's position.
pub fn lagging(snapshot: &Snapshot) -> BTreeMap<String, bool> {
    snapshot.state(LAGGING).keys().map(|table| (table.clone(), true)).collect()
}

pub(crate) fn load<T: DeserializeOwned + Default>(
    snapshot: &Snapshot,
    namespace: &str,
    key: &str,
) -> Result<T> {
    let stored = snapshot.state(namespace).get(key).map(|value| T::deserialize(&**value));
    let stored = stored.transpose().with_context(|| format!("cannot read {namespace} of {key}"))?;
    Ok(stored.unwrap_or_default())
}

/// The change that stores `value`, unless it is stored already. `None` as a value removes it.
pub(crate) fn store(
    snapshot: &Snapshot,
    namespace: &str,
    key: &str,
    value: impl Serialize,
) -> Result<Option<StateChange>> {
    let value = Some(serde_json::to_value(value)?).filter(|value| !value.is_null());
    let is_new = snapshot.state(namespace).get(key).map(|stored| &**stored) != value.as_ref();
    Ok(is_new.then(|| StateChange { namespace: namespace.into(), key: key.into(), value }))
}

/// The hidden tables and the state changes that go with dropping a source's table.
pub fn remains(snapshot: &Snapshot, table: &str) -> (Vec<String>, Vec<StateChange>) {
    let origins = format!("ingest.origins.{table}");
    let entries = snapshot.state(&origins).keys().map(|key| (origins.as_str(), key.as_str()));
    let removals = entries.chain([(TABLES, table), (HOLDS, table)]).map(|(namespace, key)| {
        StateChange { namespace: namespace.into(), key: key.into(), value: None }
    });
    (vec![format!("_ingest.{table}.deleted")], removals.collect())
}
