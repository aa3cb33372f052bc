//! What the engine asks of an outside system. Each is opened, called and dropped outside any
//! async runtime, so every call may block, though none without a time limit. After an
//! error that may pass, it is dropped and opened again.

use anyhow::Result;
use serde_json::Value;

use crate::Step;

pub enum Outlet {
    Rows(Box<dyn Sink>),
    Catalog(Box<dyn Catalog>),
}

/// An outside system that keeps copies of tables.
pub trait Sink: Send {
    /// Tests each prerequisite and changes nothing. `copies` are the first steps that the sink's
    /// tables would take, without their rows, for those whose columns are known.
    fn check(&mut self, copies: &[Step]) -> Result<()>;

    /// Makes the target hold the step's rows, durably.
    ///
    /// A step is recorded in the lake before this is called. Until it has succeeded, the table gets
    /// no other: after an error or a kill the very same step comes again, though its rows may come
    /// in another order. It may also come again after it succeeded. So the target is never ahead
    /// of the step, and a write only has to be safe to repeat.
    ///
    /// The exception is a copy, which must replace whatever the target holds.
    fn write(&mut self, step: &Step) -> Result<(), SinkError>;
}

/// An outside list of Iceberg tables. Both calls that change it must be safe to repeat.
pub trait Catalog: Send {
    /// Tests each prerequisite and changes nothing.
    fn check(&mut self) -> Result<()>;

    /// Creates or updates the entry of `table` (`schema.name`). Called at each start, and after
    /// each flush that gave the table new metadata: this document, at this URL.
    fn register(&mut self, table: &str, metadata_location: &str, metadata: &Value) -> Result<()>;

    /// Removes the entry of a table that was dropped, and none of its files. `folder` is the URL
    /// that its metadata gave as its location.
    fn withdraw(&mut self, table: &str, folder: &str) -> Result<()>;
}

#[derive(Debug, thiserror::Error)]
pub enum SinkError {
    /// The same step comes again after a back-off.
    #[error(transparent)]
    Retry(#[from] anyhow::Error),
    /// No attempt at this step has changed what the target's readers see, as its rows or columns
    /// do not fit. The step is given up, and the next one leads to the newest version instead.
    #[error("{message}\nhint: {hint}")]
    Refused { message: String, hint: String },
    /// The target cannot follow by changes, for this reason. The step comes again as a copy.
    #[error("{0}")]
    NeedsCopy(String),
}

impl SinkError {
    pub(crate) fn refused(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::Refused { message: message.into(), hint: hint.into() }
    }
}
