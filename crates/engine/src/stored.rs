//! What the engine keeps in each snapshot beside the tables.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::{Context, Result};
use lakefeed_lake::{Snapshot, StateChange, Table};
use lakefeed_project::Model;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Outcome;
use crate::calendar::{Spans, Time};

/// By model, the definition that its table was built from.
pub(crate) const DEFINITIONS: Shelf<Arc<Model>> = Shelf::named("definitions");
/// By model, and by source table that has checks.
pub(crate) const STANDINGS: Shelf<Standing> = Shelf::named("standings");
/// By table, columns that are known to be unique.
pub(crate) const KEYS: Shelf<Arc<[String]>> = Shelf::named("unique_keys");
/// By table that has had its first load, its source.
pub(crate) const LOADED: Shelf<String> = Shelf::named("loaded");
/// By table that is to be read again, its source.
pub(crate) const RESYNCS: Shelf<String> = Shelf::named("resyncs");
/// By table that SQL statements fill, when it was created.
pub(crate) const PLAIN: Shelf<Time> = Shelf::named("plain_tables");
/// By table, who last let through what held it, and what that was.
pub(crate) const ACCEPTS: Shelf<(String, Time, String)> = Shelf::named("accepts");
/// By model, why its file was not taken.
pub(crate) const REFUSED: Shelf<String> = Shelf::named("refused_files");
/// By name, the snapshot.
pub(crate) const TAGS: Shelf<u64> = Shelf::named("tags");
/// Under [`ALL_MODELS`], why they are paused.
pub(crate) const PAUSES: Shelf<String> = Shelf::named("pauses");
pub(crate) const ALL_MODELS: &str = "models";

/// One namespace of a snapshot's state, with the type of its values.
pub(crate) struct Shelf<T> {
    pub namespace: &'static str,
    values: PhantomData<fn() -> T>,
}

impl<T: Serialize + DeserializeOwned> Shelf<T> {
    pub const fn named(namespace: &'static str) -> Self {
        Self { namespace, values: PhantomData }
    }

    pub fn has(&self, snapshot: &Snapshot, key: &str) -> bool {
        snapshot.state(self.namespace).contains_key(key)
    }

    pub fn get(&self, snapshot: &Snapshot, key: &str) -> Result<Option<T>> {
        let value = snapshot.state(self.namespace).get(key);
        let value = value.map(|value| T::deserialize(&**value)).transpose();
        value.with_context(|| format!("cannot read {key} among the lake's {}", self.namespace))
    }

    pub fn all(&self, snapshot: &Snapshot) -> Result<BTreeMap<String, T>> {
        let entry = |key: &String| Ok(self.get(snapshot, key)?.map(|value| (key.clone(), value)));
        snapshot.state(self.namespace).keys().filter_map(|key| entry(key).transpose()).collect()
    }

    pub fn set(&self, key: &str, value: &T) -> StateChange {
        StateChange { value: Some(json!(value)), ..self.remove(key) }
    }

    /// The change that gives the key its value in that snapshot, or none.
    pub fn as_in(&self, snapshot: &Snapshot, key: &str) -> StateChange {
        let value = snapshot.state(self.namespace).get(key).map(|value| (**value).clone());
        StateChange { value, ..self.remove(key) }
    }

    pub fn remove(&self, key: &str) -> StateChange {
        StateChange { namespace: self.namespace.into(), key: key.into(), value: None }
    }
}

/// How a model is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Standing {
    pub state: State,
    /// Why it is not current.
    pub reason: Option<String>,
    /// Why its own last run failed.
    pub fault: Option<Fault>,
    /// `None` until its first run.
    pub built: Option<Built>,
    /// For each input that has moved on, the snapshot at which the model read it.
    pub inputs_at: BTreeMap<String, u64>,
    pub checks: Vec<CheckResult>,
    /// Intervals that wait to be run again.
    pub redo: Spans,
}

/// In rising order of gravity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    #[default]
    Current,
    Behind,
    /// For an input's first load, or for what `wait_for` names.
    Waiting,
    Held,
    Paused,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fault {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    /// The model's file cannot be compiled.
    Definition,
    Query,
    Check,
    /// An interval's `wait_for` does not hold yet.
    NotYet,
    /// It is too large for this process, and the cluster cannot run it now.
    Cluster,
}

/// What a model's last good run left.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Built {
    /// Of the query, its views and the header keys that change its rows.
    pub fingerprint: String,
    /// By table that it fills, the hash of the plan.
    pub plans: BTreeMap<String, String>,
    /// Its tables of state and of failing rows.
    pub hidden: BTreeSet<String>,
    /// The stored tables that it read.
    pub inputs: BTreeSet<String>,
    /// By table that its query names, the columns that it uses.
    pub columns: BTreeMap<String, BTreeSet<String>>,
    pub incremental: bool,
    /// Its inputs with `retain` whose old rows it can do without.
    pub outlasts: BTreeSet<String>,
    /// The newest snapshot when it last ran in full.
    pub whole_at: u64,
    /// When its schedule last ran it.
    pub ran_at: Option<Time>,
    /// Where its intervals start if the header does not say.
    pub origin: Option<Time>,
    pub covered: Spans,
    /// The length and the time zone of those intervals.
    pub grid: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CheckResult {
    pub name: String,
    pub on_fail: lakefeed_project::OnFail,
    /// The hidden table of the rows that fail it.
    pub table: Option<String>,
    pub failure: Option<CheckFailure>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CheckFailure {
    pub since: Time,
    pub detail: String,
    pub rows: Option<u64>,
    /// A few of those rows, each as JSON.
    pub sample: Vec<String>,
    /// A person let it through.
    pub accepted: bool,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Behind => "behind",
            Self::Waiting => "waiting",
            Self::Held => "held",
            Self::Paused => "paused",
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl Cause {
    /// Whether it passes with nothing wrong in the model or its data.
    pub fn is_a_wait(self) -> bool {
        matches!(self, Self::NotYet | Self::Cluster)
    }

    pub fn outcome(self) -> Outcome {
        match self {
            Self::Definition => Outcome::Invalid,
            Self::Query | Self::Cluster => Outcome::Failed,
            Self::Check => Outcome::Held,
            Self::NotYet => Outcome::Done,
        }
    }

    pub fn fault(self, message: impl fmt::Display) -> Fault {
        Fault { cause: self, message: message.to_string() }
    }
}

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast_ref::<lakefeed_sql::Unavailable>() {
            Some(reason) => Cause::Cluster.fault(reason),
            None => Cause::Query.fault(format!("{error:#}")),
        }
    }
}

/// The tables that people see, apart from those of the system.
pub(crate) fn user_tables(snapshot: &Snapshot) -> impl Iterator<Item = &Table> {
    snapshot.tables().filter(|table| !table.is_hidden() && !table.name().starts_with("system."))
}
