use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::source::default_schema;
use crate::{Decoding, Period, Secret, TableOptions, normalize_name};

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct KafkaSource {
    #[serde(default = "default_schema")]
    pub schema: String,
    /// `host:port`, separated by commas.
    pub brokers: String,
    pub topic: String,
    /// `earliest` (the default), `latest` or a time.
    pub start: Option<String>,
    /// The consumer group that offsets are mirrored to.
    pub group: Option<String>,
    pub max_lag: Option<Period>,
    /// Passed to librdkafka as they are.
    #[serde(default)]
    pub properties: IndexMap<String, Secret>,
    #[serde(flatten)]
    pub decoding: Decoding,
    #[serde(flatten)]
    pub table: TableOptions,
}

impl KafkaSource {
    /// The full names of the tables that the source called `name` fills.
    pub fn table_patterns(&self, name: &str) -> Vec<String> {
        vec![format!("{}.{}", self.schema, normalize_name(name))]
    }

    /// The options of a table, by full name.
    pub fn table_options(&self, _table: &str) -> TableOptions {
        self.table.clone()
    }
}
