use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use lakefeed_formats::DecodeOptions;
use tokio::sync::mpsc;

use crate::{Action, Change, DeadLetter, Delivery, Feed, SourceState};

/// An outside system that fills tables.
#[async_trait]
pub trait Source: Send + Sync {
    /// Tests each prerequisite and changes nothing.
    async fn check(&self, start: &Start) -> Vec<Problem>;

    /// What a first read would start with, so that models can be checked before it. Changes nothing.
    async fn preview(&self, _start: &Start) -> anyhow::Result<Preview> {
        Ok(Preview::default())
    }

    /// Reads from the stored position until the future is dropped or, with [`Start::once`], to
    /// the source's present end. After an error the loop discards what was left open and calls
    /// this again with the state that was committed.
    async fn run(&self, start: Start, feed: Feed) -> Result<(), SourceError>;

    /// Decodes rejected records again under today's settings. What still fails comes back as
    /// dead letters. The source is not running meanwhile.
    async fn replay(&self, _start: &Start, _letters: Vec<DeadLetter>) -> anyhow::Result<Delivery> {
        anyhow::bail!("this source cannot replay dead letters; resync the table instead")
    }

    /// Whether [`Source::compare`] works.
    fn is_comparable(&self) -> bool {
        false
    }

    /// Called in place of [`Source::run`]. Delivers until the lake stands exactly at one position
    /// of the source, and then sends all that `tables` hold there: at least one batch each, under
    /// the lake's names and types.
    async fn compare(
        &self,
        _start: Start,
        _feed: Feed,
        _tables: Vec<String>,
        _rows: mpsc::Sender<(String, RecordBatch)>,
    ) -> Result<(), SourceError> {
        Err(anyhow::anyhow!("only a database can be compared with its tables").into())
    }
}

/// What the lake knows of a source when it starts.
#[derive(Clone, Debug, Default)]
pub struct Start {
    /// Differs between a lake and its adopted copy.
    pub lake_id: String,
    pub state: SourceState,
    /// The source's existing tables by full name, without `_ingested_at`.
    pub schemas: BTreeMap<String, SchemaRef>,
    /// Tables that a person asked to have read again from the beginning. The request is met once
    /// an [`crate::Action::EndReplace`] for the table commits.
    pub resync: BTreeSet<String>,
    pub once: bool,
    /// The size of Arrow data at which a delivery should be cut.
    pub delivery_bytes: usize,
}

impl Start {
    /// Creates the tables that do not exist yet but have declared columns, so that models can
    /// start before the first record.
    pub fn declare(&self, options: &DecodeOptions) -> Vec<Change> {
        let named = options.tables.iter().filter(|table| !table.contains('*'));
        let missing = named.filter_map(|table| {
            let mut fields = options.settings.table_options(table).declared_fields();
            let stored = self.schemas.get(table);
            fields.retain(|field| stored.is_none_or(|it| it.index_of(field.name()).is_err()));
            let schema = Arc::new(Schema::new(fields));
            let action = Action::Define { schema: schema.clone(), key: Vec::new() };
            (!schema.fields().is_empty()).then(|| Change { table: table.clone(), action })
        });
        missing.collect()
    }
}

/// The first records of a source, or only its tables' columns.
#[derive(Default)]
pub struct Preview {
    pub deliveries: Vec<Delivery>,
    /// The rest of what the source holds now can bring no other column.
    pub has_every_column: bool,
}

impl Preview {
    pub fn of(changes: Vec<Change>) -> Self {
        Self { deliveries: vec![Delivery { changes, ..Delivery::default() }], ..Self::default() }
    }
}

/// A prerequisite that does not hold.
#[derive(Clone, Debug)]
pub struct Problem {
    pub message: String,
    /// The statement or step that mends it.
    pub hint: Option<String>,
    /// The source can run all the same.
    pub warning: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    /// May pass by itself, so the loop tries again with back-off.
    #[error("{0:#}")]
    Retry(#[from] anyhow::Error),
    /// Going on would lose or corrupt data.
    #[error("{message}\nhint: {hint}")]
    NeedsPerson { message: String, hint: String },
}

impl From<SourceError> for Problem {
    fn from(error: SourceError) -> Self {
        match error {
            SourceError::NeedsPerson { message, hint } => {
                Self { message, hint: Some(hint), warning: false }
            }
            retry => Self { message: retry.to_string(), hint: None, warning: false },
        }
    }
}
