//! Mistakes in SQL text, with their place.

use std::fmt;

use datafusion::common::DataFusionError;
use datafusion::sql::sqlparser::parser::ParserError;

/// A position in SQL text. Both numbers start at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub line: u64,
    pub column: u64,
}

/// SQL that cannot be parsed or planned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SqlError {
    pub message: String,
    pub place: Option<Place>,
}

impl SqlError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), place: None }
    }

    /// The parser reports its position only as the end of its message.
    fn from_parser_message(text: &str) -> Self {
        let placed = text.rsplit_once(" at Line: ").and_then(|(message, rest)| {
            let (line, column) = rest.split_once(", Column: ")?;
            let place = Place { line: line.parse().ok()?, column: column.parse().ok()? };
            Some(Self { message: message.to_owned(), place: Some(place) })
        });
        placed.unwrap_or_else(|| Self::new(text))
    }
}

impl fmt::Display for SqlError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.place.filter(|place| place.line > 0) {
            Some(Place { line, column }) => {
                write!(f, "line {line}, column {column}: {}", self.message)
            }
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for SqlError {}

impl From<ParserError> for SqlError {
    fn from(error: ParserError) -> Self {
        match error {
            ParserError::TokenizerError(text) | ParserError::ParserError(text) => {
                Self::from_parser_message(&text)
            }
            ParserError::RecursionLimitExceeded => Self::new("the query is nested too deeply"),
        }
    }
}

impl From<DataFusionError> for SqlError {
    fn from(error: DataFusionError) -> Self {
        let error = error.iter().next().unwrap_or(&error);
        match error.find_root() {
            DataFusionError::SQL(parser, _) => return parser.as_ref().clone().into(),
            DataFusionError::External(inner) => {
                if let Some(ours) = inner.downcast_ref::<Self>() {
                    return ours.clone();
                }
            }
            _ => {}
        }
        let start = error.diagnostic().and_then(|diagnostic| diagnostic.span).map(|s| s.start);
        let place = start.map(|start| Place { line: start.line, column: start.column });
        Self { message: cause(error), place: place.filter(|place| place.line > 0) }
    }
}

impl From<SqlError> for DataFusionError {
    fn from(error: SqlError) -> Self {
        Self::External(Box::new(error))
    }
}

/// The first cause, without the names of the DataFusion rules and layers it passed through.
fn cause(error: &DataFusionError) -> String {
    let message = error.find_root().message();
    // An argument of the wrong type is first called an internal error, and a bug to report.
    let start =
        message.find("No function matches").filter(|_| message.starts_with("Internal error"));
    message[start.unwrap_or(0)..].replace("\n\t", "\n  ")
}

/// Why a query that was planned could not be run.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    Expression(String),
    #[error("the query needs more than the `memory` setting allows: {0}")]
    OutOfMemory(String),
}

pub(crate) fn evaluation(error: DataFusionError) -> anyhow::Error {
    match error.find_root() {
        DataFusionError::ResourcesExhausted(detail) => Failure::OutOfMemory(detail.clone()).into(),
        DataFusionError::External(other) => match other.downcast_ref::<crate::Unavailable>() {
            Some(unavailable) => unavailable.clone().into(),
            None => anyhow::anyhow!("{other}"),
        },
        _ => Failure::Expression(cause(&error)).into(),
    }
}

/// Carries an error of the lake through DataFusion, with all its causes.
pub(crate) fn external(error: anyhow::Error) -> DataFusionError {
    DataFusionError::External(format!("{error:#}").into())
}
