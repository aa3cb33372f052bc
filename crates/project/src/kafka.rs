use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::scalars::{OneOrMany, one_or_many, written_as_text};
use crate::source::default_schema;
use crate::{Decoding, Period, Secret, TableOptions, normalize_name};

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct KafkaSource {
    #[serde(default = "default_schema")]
    pub schema: String,
    #[serde(flatten)]
    pub connection: KafkaConnection,
    pub topic: String,
    /// The partitions to read: `2/3` is the second of every three.
    #[serde(default)]
    pub share: TopicShare,
    /// Where partitions change hands after a change of `share`, spelled as the error gives them.
    #[serde(default)]
    pub handovers: Vec<String>,
    /// Where the first run begins: `earliest`, `latest` or a time such as 2026-01-31T00:00:00Z.
    #[serde(default)]
    pub start: KafkaStart,
    /// The consumer group that offsets are mirrored to. By default `lakefeed.<project>.<source>`.
    pub group: Option<String>,
    /// Warn when further behind than this many records, or this length of time.
    pub max_lag: Option<MaxLag>,
    /// Losses that the source may pass over, spelled as its error message gives them.
    #[serde(default)]
    pub accept_gaps: Vec<String>,
    #[serde(flatten)]
    pub decoding: Decoding,
    #[serde(flatten)]
    pub table: TableOptions,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
pub struct KafkaConnection {
    /// `host:port`, as a list or separated by commas.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    pub brokers: Vec<String>,
    /// `true`, or the files to use.
    pub tls: Option<KafkaTls>,
    pub sasl: Option<Sasl>,
    /// Passed to librdkafka as they are.
    #[serde(default)]
    pub properties: IndexMap<String, KafkaProperty>,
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

/// One of `of` shares of a topic's partitions, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicShare {
    number: i32,
    of: i32,
}
written_as_text!(TopicShare, "topic-share");

impl TopicShare {
    /// The share, among as many, that has the partition.
    pub fn holder(self, partition: i32) -> Self {
        Self { number: partition % self.of + 1, ..self }
    }

    pub fn has(self, partition: i32) -> bool {
        self.holder(partition) == self
    }
}

impl Default for TopicShare {
    fn default() -> Self {
        Self { number: 1, of: 1 }
    }
}

impl FromStr for TopicShare {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(number, of): (&str, &str)| {
            Some(Self { number: number.trim().parse().ok()?, of: of.trim().parse().ok()? })
        };
        let share = text.split_once('/').and_then(parse);
        let share = share.filter(|share| (1..=share.of).contains(&share.number));
        share.ok_or_else(|| format!("`{text}` is not a share such as 1/2 or 2/2"))
    }
}

impl fmt::Display for TopicShare {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.of)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KafkaStart {
    #[default]
    Earliest,
    Latest,
    At(DateTime<Utc>),
}
written_as_text!(KafkaStart, "kafka-start");

impl FromStr for KafkaStart {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "earliest" => Ok(Self::Earliest),
            "latest" => Ok(Self::Latest),
            _ => text.parse().map(Self::At).map_err(|_| {
                format!("`{text}` is not earliest, latest or a time such as 2026-01-31T00:00:00Z")
            }),
        }
    }
}

impl fmt::Display for KafkaStart {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Earliest => f.write_str("earliest"),
            Self::Latest => f.write_str("latest"),
            Self::At(time) => f.write_str(&time.to_rfc3339()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a number of records, or a length of time such as 5m")]
pub enum MaxLag {
    Records(u64),
    Time(Period),
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "true, false, or the files `ca`, `cert` and `key`")]
pub enum KafkaTls {
    Enabled(bool),
    Files(KafkaTlsFiles),
}

/// PEM files.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
pub struct KafkaTlsFiles {
    /// By default the system's authorities.
    pub ca: Option<PathBuf>,
    /// With `key`, for brokers that ask for a client certificate.
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
pub struct Sasl {
    #[serde(default)]
    pub mechanism: SaslMechanism,
    pub username: String,
    pub password: Secret,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum SaslMechanism {
    #[default]
    #[serde(rename = "PLAIN")]
    Plain,
    #[serde(rename = "SCRAM-SHA-256")]
    ScramSha256,
    #[serde(rename = "SCRAM-SHA-512")]
    ScramSha512,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "text, a whole number, true or false")]
pub enum KafkaProperty {
    Truth(bool),
    Number(i64),
    Text(Secret),
}

impl KafkaProperty {
    pub fn expose(&self) -> String {
        match self {
            Self::Truth(truth) => truth.to_string(),
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.expose().into(),
        }
    }
}
