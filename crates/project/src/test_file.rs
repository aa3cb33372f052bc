use std::path::PathBuf;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

/// Values by column name.
pub type Row = Map<String, Value>;

/// Given these rows, this model returns those. A file under `tests/` holds one or a list.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct TestCase {
    /// By default the file's name.
    #[serde(default)]
    pub name: String,
    /// Relative to the project's folder.
    #[serde(skip)]
    pub file: PathBuf,
    pub model: String,
    /// The rows of each table that the model reads.
    #[serde(default)]
    pub given: IndexMap<String, Vec<Row>>,
    pub expect: Vec<Row>,
    /// `$start`, for an interval model.
    pub start: Option<String>,
    /// `$end`, for an interval model.
    pub end: Option<String>,
}
