use std::fmt;
use std::str::FromStr;

use arrow_schema::Field;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use crate::scalars::{OneOrMany, one_or_many, written_as_text};
use crate::{Check, ColumnType, Period, Retain, normalize_name};

/// How a source's table is keyed, typed, laid out and checked. Column names are normalized.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TableOptions {
    /// The columns that identify a row. Without a key every record is appended.
    #[serde(deserialize_with = "column_names")]
    #[schemars(with = "OneOrMany")]
    pub key: Vec<String>,
    /// Which of the records with one key stays.
    pub keep: Keep,
    /// Declared types. Other columns are inferred.
    #[serde(deserialize_with = "declared_columns")]
    pub columns: IndexMap<String, ColumnType>,
    pub checks: Vec<Check>,
    pub partition_by: Vec<PartitionField>,
    #[serde(deserialize_with = "column_names")]
    #[schemars(with = "OneOrMany")]
    pub sort_by: Vec<String>,
    /// With `keep: first`, how long a key is remembered.
    pub dedupe_window: Option<Period>,
    /// Remove old rows.
    pub retain: Option<Retain>,
    pub on_schema_change: OnSchemaChange,
    /// Hold dependants when rejects jump or a column that they use goes missing. On by default.
    pub drift_guard: Option<bool>,
    /// Keep the rows that the source deletes.
    pub ignore_deletes: bool,
}

impl TableOptions {
    pub fn declared_fields(&self) -> Vec<Field> {
        self.columns.iter().map(|(name, column)| Field::new(name, column.0.clone(), true)).collect()
    }

    pub fn guards_drift(&self) -> bool {
        self.drift_guard.unwrap_or(true)
    }
}

pub(crate) fn column_names<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Ok(one_or_many(input)?.iter().map(|name| normalize_name(name)).collect())
}

fn column_name<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    Ok(normalize_name(&String::deserialize(input)?))
}

fn declared_columns<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<IndexMap<String, ColumnType>, D::Error> {
    let written = IndexMap::<String, ColumnType>::deserialize(input)?;
    Ok(written.into_iter().map(|(name, column)| (normalize_name(&name), column)).collect())
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Keep {
    /// A later record replaces the row.
    #[default]
    Last,
    /// Repeats are dropped.
    First,
    /// The record with the greatest value in this column wins.
    LatestBy(
        #[serde(deserialize_with = "column_name")]
        #[schemars(with = "String")]
        String,
    ),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnSchemaChange {
    /// Apply changes that lose nothing.
    #[default]
    Evolve,
    /// Wait for `lakefeed accept`.
    Hold,
}

/// Such as `region`, `day(event_time)` or `bucket(16, user_id)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionField {
    pub column: String,
    pub transform: Transform,
}
written_as_text!(PartitionField, "partition");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    Identity,
    Hour,
    Day,
    Month,
    Year,
    Bucket(u32),
    Truncate(u32),
}

impl PartitionField {
    fn parse(text: &str) -> Option<Self> {
        let Some((function, rest)) = text.split_once('(') else {
            return Some(Self { column: normalize_name(text), transform: Transform::Identity });
        };
        let arguments: Vec<_> = rest.trim().strip_suffix(')')?.split(',').map(str::trim).collect();
        let count = |text: &str| text.parse::<i32>().ok().filter(|n| *n > 0).map(|n| n as u32);
        let (transform, column) = match (function.trim().to_lowercase().as_str(), &arguments[..]) {
            ("hour", [column]) => (Transform::Hour, column),
            ("day", [column]) => (Transform::Day, column),
            ("month", [column]) => (Transform::Month, column),
            ("year", [column]) => (Transform::Year, column),
            ("bucket", [buckets, column]) => (Transform::Bucket(count(buckets)?), column),
            ("truncate", [width, column]) => (Transform::Truncate(count(width)?), column),
            _ => return None,
        };
        Some(Self { column: normalize_name(column), transform })
    }
}

impl FromStr for PartitionField {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text).ok_or(format!(
            "`{text}` is not a column, hour(c), day(c), month(c), year(c), \"bucket(n, c)\" or \
             \"truncate(n, c)\"; the last two need their quotes"
        ))
    }
}

impl fmt::Display for PartitionField {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let column = &self.column;
        match self.transform {
            Transform::Identity => f.write_str(column),
            Transform::Hour => write!(f, "hour({column})"),
            Transform::Day => write!(f, "day({column})"),
            Transform::Month => write!(f, "month({column})"),
            Transform::Year => write!(f, "year({column})"),
            Transform::Bucket(buckets) => write!(f, "bucket({buckets}, {column})"),
            Transform::Truncate(width) => write!(f, "truncate({width}, {column})"),
        }
    }
}
