use std::path::PathBuf;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::scalars::{OneOrMany, one_or_many};
use crate::{
    DatabaseSource, KafkaSource, LakeSource, Secret, Size, TableOptions, matches_pattern,
    normalize_name,
};

/// One entry under `sources:`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum SourceSettings {
    Files(Box<FilesSource>),
    Http(Box<HttpSource>),
    Kafka(Box<KafkaSource>),
    Lakefeed(Box<LakeSource>),
    Mysql(Box<DatabaseSource>),
    Postgres(Box<DatabaseSource>),
}

impl SourceSettings {
    /// The value of `type`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Files(_) => "files",
            Self::Http(_) => "http",
            Self::Kafka(_) => "kafka",
            Self::Lakefeed(_) => "lakefeed",
            Self::Mysql(_) => "mysql",
            Self::Postgres(_) => "postgres",
        }
    }

    /// The schema that its tables are in.
    pub fn schema(&self) -> &str {
        match self {
            Self::Files(files) => &files.schema,
            Self::Http(http) => &http.schema,
            Self::Kafka(kafka) => &kafka.schema,
            Self::Lakefeed(lake) => &lake.schema,
            Self::Mysql(database) | Self::Postgres(database) => &database.schema,
        }
    }

    /// The full name for one of its tables. A source with a single table passes its own name.
    pub fn table_name(&self, name: &str) -> String {
        format!("{}.{}", self.schema(), normalize_name(name))
    }

    /// The full names of the tables that the source called `name` fills. They may hold `*`.
    pub fn tables(&self, name: &str) -> Vec<String> {
        if let Some(entries) = self.stream_tables() {
            return entries.into_iter().map(|(pattern, _)| pattern).collect();
        }
        match self {
            Self::Files(_) | Self::Http(_) => vec![self.table_name(name)],
            Self::Kafka(kafka) => kafka.table_patterns(name),
            Self::Lakefeed(lake) => lake.followed().iter().map(|t| lake.copy_name(t)).collect(),
            Self::Mysql(database) | Self::Postgres(database) => database.table_patterns(),
        }
    }

    /// How it reads bytes, unless it is a database or a lake.
    pub fn decoding(&self) -> Option<&Decoding> {
        match self {
            Self::Files(files) => Some(&files.decoding),
            Self::Http(http) => Some(&http.decoding),
            Self::Kafka(kafka) => Some(&kafka.decoding),
            Self::Lakefeed(_) | Self::Mysql(_) | Self::Postgres(_) => None,
        }
    }

    fn stream_tables(&self) -> Option<Vec<(String, Option<&TableOptions>)>> {
        Some(self.decoding()?.tables.as_ref()?.entries(self.schema()))
    }

    /// The options of one of its tables, by full name.
    pub fn table_options(&self, table: &str) -> TableOptions {
        let mut entries = self.stream_tables().into_iter().flatten();
        if let Some((_, Some(own))) = entries.find(|(pattern, _)| matches_pattern(pattern, table)) {
            return own.clone();
        }
        match self {
            Self::Files(files) => files.table.clone(),
            Self::Http(http) => http.table.clone(),
            Self::Kafka(kafka) => kafka.table_options(table),
            Self::Lakefeed(lake) => lake.table_options(table),
            Self::Mysql(database) | Self::Postgres(database) => database.table_options(table),
        }
    }
}

pub(crate) fn default_schema() -> String {
    "ods".into()
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct FilesSource {
    #[serde(default = "default_schema")]
    pub schema: String,
    /// A file, a folder or a glob.
    pub path: String,
    #[serde(flatten)]
    pub decoding: Decoding,
    #[serde(flatten)]
    pub table: TableOptions,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct HttpSource {
    #[serde(default = "default_schema")]
    pub schema: String,
    /// The largest request body, before and after decompression.
    #[serde(default = "default_max_body")]
    pub max_body: Size,
    #[serde(flatten)]
    pub decoding: Decoding,
    #[serde(flatten)]
    pub table: TableOptions,
}

fn default_max_body() -> Size {
    Size(32_000_000)
}

/// How bytes become records.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Decoding {
    /// By default JSON, or for files what the extension says.
    pub format: Option<Format>,
    /// CSV texts that mean NULL, beside the empty field.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    pub nulls: Vec<String>,
    /// The CSV separator. By default it is detected.
    pub delimiter: Option<char>,
    /// With `false`, a CSV file has no header row and `columns` names its fields in order.
    pub header: Option<bool>,
    /// The lines above the header of a CSV file. By default they are detected.
    pub skip_rows: Option<usize>,
    /// The character set of a text file, such as `gbk` or `windows-1252`. By default UTF-8.
    pub encoding: Option<String>,
    /// A strftime pattern for dates that could be read in two ways, such as `%d/%m/%Y`.
    pub date_format: Option<String>,
    /// Whether CSV numbers are written as `1.234,5`. By default it is detected.
    pub decimal_comma: Option<bool>,
    /// For declared time columns that arrive as numbers, what they count.
    pub epochs: IndexMap<String, EpochUnit>,
    /// For Debezium and Canal, the tables to fill from one stream. Names may hold `*`.
    pub tables: Option<StreamTables>,
    /// The URL of a Confluent-compatible schema registry, with `user:password@` if it needs them.
    pub registry: Option<Registry>,
    /// A local `.avsc` or `.proto` file.
    pub schema_file: Option<PathBuf>,
    /// The Protobuf message in `schema_file`. By default the first.
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum EpochUnit {
    S,
    Ms,
    Us,
    Ns,
    Days,
    /// A spreadsheet's serial number, which counts days since 1900.
    Excel,
}

/// A table without options of its own takes those of the source.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum StreamTables {
    Names(Vec<String>),
    WithOptions(IndexMap<String, Option<TableOptions>>),
}

impl StreamTables {
    /// Each pattern for full names in `schema`, with its options.
    fn entries(&self, schema: &str) -> Vec<(String, Option<&TableOptions>)> {
        let pattern = |name: &String| {
            let part =
                |part: &str| if part.is_empty() { part.into() } else { normalize_name(part) };
            format!("{schema}.{}", name.split('*').map(part).collect::<Vec<_>>().join("*"))
        };
        match self {
            Self::Names(names) => names.iter().map(|name| (pattern(name), None)).collect(),
            Self::WithOptions(tables) => {
                tables.iter().map(|(name, options)| (pattern(name), options.as_ref())).collect()
            }
        }
    }
}

/// A schema registry's URL, which may hold a password.
pub type Registry = Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Json,
    Csv,
    Parquet,
    Avro,
    Protobuf,
    Debezium,
    Canal,
}
