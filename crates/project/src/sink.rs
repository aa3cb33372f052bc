use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    HiveSink, HudiSink, KafkaConnection, PartitionField, Period, RestSink, Secret, matches_pattern,
};

/// One entry under `sinks:`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum SinkSettings {
    Clickhouse(Box<ClickhouseSink>),
    Kafka(Box<KafkaSink>),
    Hudi(Box<HudiSink>),
    Hive(Box<HiveSink>),
    IcebergRest(Box<RestSink>),
}

impl SinkSettings {
    /// The value of `type`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Clickhouse(_) => "clickhouse",
            Self::Kafka(_) => "kafka",
            Self::Hudi(_) => "hudi",
            Self::Hive(_) => "hive",
            Self::IcebergRest(_) => "iceberg_rest",
        }
    }

    /// The full names of the tables that it takes. They may hold `*`.
    pub fn tables(&self) -> Vec<&str> {
        match self {
            Self::Clickhouse(clickhouse) => clickhouse.tables.patterns(),
            Self::Kafka(kafka) => kafka.tables.patterns(),
            Self::Hudi(hudi) => hudi.tables.iter().map(String::as_str).collect(),
            Self::Hive(hive) => hive.tables.patterns(),
            Self::IcebergRest(rest) => rest.tables.patterns(),
        }
    }

    /// The least time from one write to the next.
    pub fn every(&self) -> Period {
        match self {
            Self::Clickhouse(clickhouse) => clickhouse.every,
            Self::Kafka(kafka) => kafka.every,
            Self::Hudi(hudi) => hudi.every,
            Self::Hive(_) | Self::IcebergRest(_) => one_second(),
        }
    }

    /// Whether it lists the lake's Iceberg tables, and takes no rows.
    pub fn is_catalog(&self) -> bool {
        match self {
            Self::Clickhouse(_) | Self::Kafka(_) | Self::Hudi(_) => false,
            Self::Hive(_) | Self::IcebergRest(_) => true,
        }
    }

    /// The settings whose change makes for a new copy of the table. Only a digest is stored.
    pub fn destination(&self, table: &str) -> String {
        let details = match self {
            Self::Clickhouse(clickhouse) => clickhouse.destination(table),
            Self::Kafka(_) | Self::Hudi(_) | Self::Hive(_) | Self::IcebergRest(_) => String::new(),
        };
        format!("{} {} {details}", self.kind(), self.target(table))
    }

    /// Where a table goes. It is shown, so it holds no secret.
    pub fn target(&self, table: &str) -> String {
        match self {
            Self::Clickhouse(clickhouse) => {
                let (database, name) = clickhouse.place(table);
                format!("{database}.{name}")
            }
            Self::Kafka(kafka) => kafka.topic(table),
            Self::Hudi(hudi) => hudi.target(table),
            Self::Hive(hive) => hive.tables.target(table),
            Self::IcebergRest(rest) => rest.tables.target(table),
        }
    }

    pub fn takes(&self, table: &str) -> bool {
        self.tables().iter().any(|pattern| matches_pattern(pattern, table))
    }
}

/// Full names or `*` patterns, as a list or each with its options.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum SinkTables<Options> {
    Names(Vec<String>),
    WithOptions(IndexMap<String, Option<Options>>),
}

impl<Options: Clone + Default> SinkTables<Options> {
    pub fn patterns(&self) -> Vec<&str> {
        match self {
            Self::Names(names) => names.iter().map(String::as_str).collect(),
            Self::WithOptions(tables) => tables.keys().map(String::as_str).collect(),
        }
    }

    /// Those given under the table's own name, or else under the first pattern that fits it.
    pub fn options(&self, table: &str) -> Options {
        let Self::WithOptions(tables) = self else { return Options::default() };
        let fitting = || tables.iter().find(|(pattern, _)| matches_pattern(pattern, table));
        let options = tables.get(table).or_else(|| fitting().map(|(_, options)| options));
        options.cloned().flatten().unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct ClickhouseSink {
    /// The HTTP interface, as `http://user:password@host:8123`.
    pub url: Secret,
    /// By default each table goes to the database that is named like its schema.
    pub database: Option<String>,
    pub tables: SinkTables<ClickhouseTable>,
    /// The least time from one insert into a table to the next.
    #[serde(default = "one_second")]
    pub every: Period,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ClickhouseTable {
    /// The name in ClickHouse, if not the table's own.
    pub name: Option<String>,
    /// Columns to sort by, ahead of the key.
    pub order_by: Vec<String>,
    /// Columns, or `hour`, `day`, `month` or `year` of one.
    pub partition_by: Vec<PartitionField>,
}

impl ClickhouseSink {
    /// The database and the name that a table gets.
    pub fn place(&self, table: &str) -> (String, String) {
        let (schema, name) = table.split_once('.').unwrap_or(("default", table));
        (
            self.database.clone().unwrap_or_else(|| schema.into()),
            self.tables.options(table).name.unwrap_or_else(|| name.into()),
        )
    }

    fn destination(&self, table: &str) -> String {
        let server = self.url.expose().rsplit(['@', '/']).find(|part| !part.is_empty());
        let ClickhouseTable { order_by, partition_by, .. } = self.tables.options(table);
        let partition_by: Vec<_> = partition_by.iter().map(ToString::to_string).collect();
        format!("{} {} {}", server.unwrap_or_default(), order_by.join(","), partition_by.join(","))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct KafkaSink {
    #[serde(flatten)]
    pub connection: KafkaConnection,
    /// Goes before each table's full name to make its topic, as in `shop.`.
    #[serde(default)]
    pub topic_prefix: String,
    pub tables: SinkTables<KafkaTable>,
    /// The least time from one transaction on a topic to the next.
    #[serde(default = "one_second")]
    pub every: Period,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct KafkaTable {
    /// In place of the prefix and the table's name.
    pub topic: Option<String>,
    /// For a topic that the sink creates. By default as the brokers are set.
    #[schemars(range(min = 1))]
    pub partitions: Option<u16>,
}

impl KafkaSink {
    pub fn topic(&self, table: &str) -> String {
        self.tables.options(table).topic.unwrap_or_else(|| format!("{}{table}", self.topic_prefix))
    }
}

fn one_second() -> Period {
    Period::seconds(1)
}
