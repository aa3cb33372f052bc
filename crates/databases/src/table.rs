//! A table as the database describes it.

use std::fmt;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

/// A table's name in its server. In MySQL the schema is the database.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

impl fmt::Display for TableName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.schema, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub name: TableName,
    pub shape: Arc<Shape>,
    /// Changes when rows may have changed without a trace in the log, as when another table
    /// takes this name. The table is then copied again.
    pub identity: String,
    /// Like `identity`, except that a logged `TRUNCATE` accounts for a change.
    pub storage: Option<String>,
    /// Why the log cannot keep this table right, and the statement that mends it.
    #[serde(skip)]
    pub obstacle: Option<Obstacle>,
    /// What `status` should say about this table.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Obstacle {
    pub reason: String,
    pub remedy: String,
}

impl Obstacle {
    pub fn new(reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { reason: reason.into(), remedy: remedy.into() }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} (hint: {})", self.reason, self.remedy)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub columns: Vec<Column>,
    /// Empty for a table without a key, whose rows are a multiset.
    pub key: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    /// As the database spells it.
    pub name: String,
    pub data_type: DataType,
    /// Whatever else decides how values read, in the driver's own words. If it changes while
    /// `data_type` does not, the table is copied again.
    pub encoding: String,
    /// A number that stays with the column through renames, where the database has one.
    pub id: Option<i32>,
}

impl Shape {
    pub fn index_of(&self, column: &str) -> Option<usize> {
        self.columns.iter().position(|candidate| candidate.name == column)
    }
}

/// What a driver knows of a change of shape. What it leaves unexplained causes a new copy.
#[derive(Clone, Debug, Default)]
pub struct Alteration {
    /// Old and new names. Columns with an `id` need no entry.
    pub renamed: Vec<(String, String)>,
    /// For each added column, the one value (perhaps NULL) that all older rows have in it.
    pub filled: Vec<(String, ArrayRef)>,
}
