use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Period, normalize_name};

/// How long a source table keeps its rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "Written")]
pub struct Retain {
    #[serde(rename = "for")]
    pub period: Period,
    pub by: Option<String>,
    pub dependants: Dependants,
}

/// What models do when an input's old rows go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Dependants {
    /// They keep what they derived from those rows.
    #[default]
    Keep,
    /// They take it as a delete.
    Follow,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a period such as 90d, or a map with `for`")]
enum Written {
    Period(Period),
    Whole {
        #[serde(rename = "for")]
        period: Period,
        /// By default the column of the time partitions, or else `_ingested_at`.
        by: Option<String>,
        #[serde(default)]
        dependants: Dependants,
    },
}

impl From<Written> for Retain {
    fn from(written: Written) -> Self {
        match written {
            Written::Period(period) => Self { period, by: None, dependants: Dependants::Keep },
            Written::Whole { period, by, dependants } => {
                Self { period, by: by.as_deref().map(normalize_name), dependants }
            }
        }
    }
}
