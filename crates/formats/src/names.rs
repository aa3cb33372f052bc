//! From names in the outside world to column names.

use indexmap::IndexMap;
use lakefeed_project::normalize_name;
use serde::{Deserialize, Serialize};

/// Stamped on every row on entry, so no field may take its name.
const INGESTED_AT: &str = "_ingested_at";

/// The column name for `source`, numbered if it is taken.
pub(crate) fn free_name(source: &str, taken: impl Fn(&str) -> bool) -> String {
    let base = normalize_name(source);
    let mut name = base.clone();
    let mut number = 1;
    while name == INGESTED_AT || taken(&name) {
        number += 1;
        name = format!("{base}_{number}");
    }
    name
}

/// A one-to-one map from the fields of one table or struct to its columns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ColumnNames(IndexMap<String, String>);

impl ColumnNames {
    /// The field's column. Of two fields that would share a name, the later one gets `name_2`.
    pub fn column(&mut self, source: &str) -> String {
        if let Some(column) = self.0.get(source) {
            return column.clone();
        }
        let column = free_name(source, |name| self.0.values().any(|taken| taken == name));
        self.0.insert(source.into(), column.clone());
        column
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colliding_names_keep_their_own_columns() {
        let mut names = ColumnNames::default();
        let columns = ["a b", "a_b", "A.B", "a_b", "_ingested_at"].map(|name| names.column(name));
        assert_eq!(columns, ["a_b", "a_b_2", "a_b_3", "a_b_2", "_ingested_at_2"]);
    }
}
