use std::path::PathBuf;

use chrono_tz::Tz;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::scalars::{OneOrMany, one_or_many};
use crate::{
    Alert, Cluster, Hours, Period, Secret, SinkSettings, Size, SourceSettings, TableOptions,
};

/// The content of `lakefeed.yaml`. Paths are relative to the project's folder.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Settings {
    /// By default the folder's name.
    pub name: String,
    /// A folder, or `s3://bucket/prefix`.
    pub lake: String,
    /// For schedules, `current_date` and the date of an instant in SQL.
    #[schemars(with = "String", extend("format" = "time-zone"))]
    pub timezone: Tz,
    /// The most time until other engines see a change.
    pub flush: Period,
    /// How long past snapshots are kept.
    pub history: Period,
    /// By default a share of the machine or cgroup.
    pub memory: Option<Size>,
    pub upkeep: Upkeep,
    /// Where large work runs: the scheduler's `host:port`, or a map with more settings.
    #[schemars(with = "Option<crate::cluster::Written>")]
    pub cluster: Option<Cluster>,
    pub listen: Listen,
    /// Tokens with fewer rights than the main one.
    pub tokens: Vec<Token>,
    pub tls: Option<Tls>,
    /// The longest that a served query may run.
    pub query_timeout: Period,
    pub sources: IndexMap<String, SourceSettings>,
    pub sinks: IndexMap<String, SinkSettings>,
    pub alerts: Vec<Alert>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: String::new(),
            lake: "lake".into(),
            timezone: Tz::UTC,
            flush: Period::seconds(60),
            history: Period::seconds(30 * 86_400),
            memory: None,
            upkeep: Upkeep::default(),
            cluster: None,
            listen: Listen::default(),
            tokens: Vec::new(),
            tls: None,
            query_timeout: Period::seconds(60),
            sources: IndexMap::new(),
            sinks: IndexMap::new(),
            alerts: Vec::new(),
        }
    }
}

impl Settings {
    /// The options of `table` (`schema.name`), which the named source fills.
    pub fn table_options(&self, source: &str, table: &str) -> TableOptions {
        let options = self.sources.get(source).map(|settings| settings.table_options(table));
        options.unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Upkeep {
    /// The size that data files aim for.
    pub file_size: Size,
    /// When large rewrites may run. By default at any hour.
    pub heavy_work: Option<Hours>,
}

impl Default for Upkeep {
    fn default() -> Self {
        Self { file_size: Size(256_000_000), heavy_work: None }
    }
}

/// Each is `host:port`; port 0 takes any free one.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Listen {
    pub http: String,
    /// By default 127.0.0.1:7471, if that is free.
    pub postgres: Option<String>,
}

impl Listen {
    pub const DEFAULT_POSTGRES: &str = "127.0.0.1:7471";
}

impl Default for Listen {
    fn default() -> Self {
        Self { http: "127.0.0.1:7470".into(), postgres: None }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct Token {
    pub token: Secret,
    /// Patterns of the sources that it may post to.
    #[serde(default, deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    pub ingest: Vec<String>,
    /// Patterns of the tables that it may read, such as `dws.*`.
    #[serde(default, deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    pub read: Vec<String>,
}

/// PEM files for both ports.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
}
