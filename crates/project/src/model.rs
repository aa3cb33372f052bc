use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::scalars::{OneOrMany, one_or_many};
use crate::{Check, PartitionField, Period, ProjectError, Schedule};

/// One file under `models/`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// `schema.name`
    pub name: String,
    /// Relative to the project's folder.
    pub file: PathBuf,
    pub header: Header,
    /// What follows the header.
    pub sql: String,
    /// The line of the file, from 1, on which `sql` starts.
    pub sql_line: usize,
}

/// A model file that could not be read.
#[derive(Clone, Debug)]
pub struct BrokenModel {
    /// `schema.name`
    pub name: String,
    pub error: ProjectError,
}

/// The YAML between `/*---` and `---*/`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Header {
    pub description: Option<String>,
    pub partition_by: Vec<PartitionField>,
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    pub sort_by: Vec<String>,
    /// Checked to be unique.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    pub key: Vec<String>,
    pub checks: Vec<Check>,
    /// Not stored; runs when read.
    pub view: bool,
    /// Tables whose changes do not rewrite rows that already found a match.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    pub lookup: Vec<String>,
    pub schedule: Option<Schedule>,
    /// The query uses `$start` and `$end`, and runs once for each such interval.
    pub interval: Option<Interval>,
    /// The first interval: a date or a time in the project's time zone.
    pub start: Option<String>,
    /// What must hold before an interval runs.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    pub wait_for: Vec<String>,
    /// How many earlier intervals each run redoes.
    pub lookback: u32,
    pub retries: Option<u32>,
    pub timeout: Option<Period>,
    /// Tables that are read as they were at `$end`.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    pub as_of: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Interval {
    Hour,
    Day,
    Month,
}
