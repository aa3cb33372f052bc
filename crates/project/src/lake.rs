use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::source::default_schema;
use crate::{Keep, Period, StreamTables, TableOptions, matches_pattern};

/// Tables of another lake.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct LakeSource {
    #[serde(default = "default_schema")]
    pub schema: String,
    /// A folder, or a URL such as s3://bucket/prefix.
    pub lake: String,
    /// Full names or `*` patterns, as a list or each with its options.
    pub tables: StreamTables,
    /// How often it looks for new snapshots.
    #[serde(default = "default_every")]
    pub every: Period,
}

fn default_every() -> Period {
    Period(Duration::from_millis(250))
}

impl LakeSource {
    /// Names and patterns in the other lake.
    pub fn followed(&self) -> Vec<&str> {
        match &self.tables {
            StreamTables::Names(names) => names.iter().map(String::as_str).collect(),
            StreamTables::WithOptions(tables) => tables.keys().map(String::as_str).collect(),
        }
    }

    /// The full name in this lake for a name or pattern in the other.
    pub fn copy_name(&self, followed: &str) -> String {
        format!("{}.{}", self.schema, followed.split_once('.').map_or(followed, |(_, name)| name))
    }

    /// The options of a copy, by its full name. Those under a name win over a pattern's.
    pub fn table_options(&self, copy: &str) -> TableOptions {
        let StreamTables::WithOptions(tables) = &self.tables else { return Default::default() };
        let fitting =
            tables.iter().filter(|(name, _)| matches_pattern(&self.copy_name(name), copy));
        let best = fitting.min_by_key(|(name, _)| name.contains('*'));
        best.and_then(|(_, options)| options.clone()).unwrap_or_default()
    }

    /// The key at fault and why. `shares_schema` tells whether another source fills its schema.
    pub(crate) fn check(&self, shares_schema: bool) -> Result<(), (&'static str, String)> {
        if self.every.0.is_zero() {
            return Err(("every", "must be longer than zero".into()));
        }
        for name in self.followed() {
            let options = self.table_options(&self.copy_name(name));
            let changes_rows = !(options.key.is_empty() && options.columns.is_empty())
                || options.keep != Keep::Last
                || options.ignore_deletes;
            let problem = match () {
                () if !name.contains('.') => "needs its schema in the other lake, as in dws.sales",
                () if shares_schema && name.contains('*') => {
                    "could fill another source's table; give this source a `schema` of its own"
                }
                () if changes_rows => {
                    "is copied as it is, so it takes no `key`, `keep`, `columns` or \
                     `ignore_deletes`; change it in a model"
                }
                () => continue,
            };
            return Err(("tables", format!("`{name}` {problem}")));
        }
        Ok(())
    }
}
