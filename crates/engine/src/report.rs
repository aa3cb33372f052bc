use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// The result of a command.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// For standard output.
    pub rows: Option<Rows>,
    /// For standard output too, as it is.
    pub text: Option<String>,
    /// For standard error.
    pub messages: Vec<String>,
    pub outcome: Outcome,
}

/// In rising order of gravity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Done,
    /// Nothing was done. The report says what would be, and [`crate::Command::confirmed`] does it.
    Unconfirmed,
    /// A check holds a table, or a comparison found a difference.
    Held,
    Failed,
    /// Bad usage, or a fault in the project's files.
    Invalid,
}

impl Outcome {
    pub fn exit_status(self) -> u8 {
        match self {
            Self::Done => 0,
            Self::Failed => 1,
            Self::Invalid | Self::Unconfirmed => 2,
            Self::Held => 3,
        }
    }
}

/// An error that the person mends by changing the command or the project.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Report {
    pub(crate) fn message(text: impl Into<String>) -> Self {
        Self { messages: vec![text.into()], ..Self::default() }
    }

    pub(crate) fn note(&mut self, outcome: Outcome, text: impl Into<String>) {
        self.outcome = self.outcome.max(outcome);
        self.messages.push(text.into());
    }
}

impl From<anyhow::Error> for Report {
    fn from(error: anyhow::Error) -> Self {
        let outcome = if error.is::<Invalid>() { Outcome::Invalid } else { Outcome::Failed };
        Self { outcome, ..Self::message(format!("error: {error:#}")) }
    }
}

impl From<RecordBatch> for Report {
    fn from(batch: RecordBatch) -> Self {
        Self {
            rows: Some(Rows { schema: batch.schema(), batches: vec![batch] }),
            ..Self::default()
        }
    }
}

/// Travels as an Arrow stream in base64, which keeps every type exact.
#[derive(Clone, Debug)]
pub struct Rows {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
}

impl Rows {
    fn encode(&self) -> Result<Vec<u8>, ArrowError> {
        let mut writer = StreamWriter::try_new(Vec::new(), &self.schema)?;
        self.batches.iter().try_for_each(|batch| writer.write(batch))?;
        writer.into_inner()
    }

    fn decode(bytes: &[u8]) -> Result<Self, ArrowError> {
        let reader = StreamReader::try_new(bytes, None)?;
        Ok(Self { schema: reader.schema(), batches: reader.collect::<Result<_, _>>()? })
    }
}

impl Serialize for Rows {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer
            .serialize_str(&BASE64_STANDARD.encode(self.encode().map_err(ser::Error::custom)?))
    }
}

impl<'de> Deserialize<'de> for Rows {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let bytes = BASE64_STANDARD.decode(text).map_err(de::Error::custom)?;
        Self::decode(&bytes).map_err(de::Error::custom)
    }
}

/// Such as `1 row` or `3 rows`.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
