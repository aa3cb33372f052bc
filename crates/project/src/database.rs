use chrono_tz::Tz;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::source::default_schema;
use crate::{Period, Secret, TableOptions, matches_pattern, normalize_name};

/// A MySQL, MariaDB or PostgreSQL database.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct DatabaseSource {
    #[serde(default = "default_schema")]
    pub schema: String,
    pub url: Secret,
    /// Names or `*` patterns, as a list or each with its options.
    pub tables: DatabaseTables,
    #[serde(default)]
    pub mode: Mode,
    /// How often `cursor` and `full` read.
    pub every: Option<Period>,
    /// The zone that zoneless timestamps were written in. With it they are stored as instants.
    #[schemars(with = "Option<String>")]
    pub timezone: Option<Tz>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Cdc,
    Cursor,
    Full,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum DatabaseTables {
    Names(Vec<String>),
    WithOptions(IndexMap<String, Option<DatabaseTable>>),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DatabaseTable {
    /// The table that all matching ones are merged into.
    pub into: Option<String>,
    /// Columns that never reach the lake.
    pub exclude_columns: Vec<String>,
    /// For `mode: cursor`, the column that rises with each change.
    pub cursor: Option<String>,
    /// How far behind the cursor each read starts, to catch rows that committed late.
    pub overlap: Option<Overlap>,
    #[serde(flatten)]
    pub table: TableOptions,
}

/// A count for an integer cursor, or a length of time.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Overlap {
    Count(u32),
    Time(Period),
}

impl DatabaseSource {
    /// Each name or pattern under `tables`, with its options. Names come first, so that a table
    /// which is named outright takes its own options wherever a pattern stands.
    pub fn entries(&self) -> Vec<(&str, DatabaseTable)> {
        let mut entries: Vec<_> = match &self.tables {
            DatabaseTables::Names(names) => {
                names.iter().map(|name| (name.as_str(), DatabaseTable::default())).collect()
            }
            DatabaseTables::WithOptions(tables) => tables
                .iter()
                .map(|(name, options)| (name.as_str(), options.clone().unwrap_or_default()))
                .collect(),
        };
        entries.sort_by_key(|(pattern, _)| pattern.contains('*'));
        entries
    }

    /// The full names of the tables that it fills. They may hold `*`.
    pub fn table_patterns(&self) -> Vec<String> {
        self.entries().iter().map(|(pattern, options)| self.target(pattern, options)).collect()
    }

    /// The options of a table, by full name.
    pub fn table_options(&self, table: &str) -> TableOptions {
        let entry = self
            .entries()
            .into_iter()
            .find(|(pattern, options)| matches_pattern(&self.target(pattern, options), table));
        let options = entry.map(|(_, options)| options.table).unwrap_or_default();
        // The source leaves those deletes out. The ones that it sends are halves of updates.
        TableOptions { ignore_deletes: false, ..options }
    }

    fn target(&self, pattern: &str, options: &DatabaseTable) -> String {
        let name = options.into.as_deref().or(pattern.rsplit('.').next()).unwrap_or(pattern);
        let parts = name.split('*').map(|part| match part {
            "" => String::new(),
            part => normalize_name(part),
        });
        format!("{}.{}", self.schema, parts.collect::<Vec<_>>().join("*"))
    }
}
