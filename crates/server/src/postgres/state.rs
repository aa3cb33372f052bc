//! A session's transaction and settings.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use lakefeed_engine::{Answer, Query};
use lakefeed_lake::Snapshot;
use pgwire::messages::response::TransactionStatus;
use tokio_util::task::AbortOnDropHandle;

use super::catalog;
use super::failure::failure;
use super::parameters::{Parameter, with_casts};
use super::statement::Statement;
use super::types::served_as;
use crate::access::Rights;
use crate::queries::Queries;

/// The settings that every client is told at the start. `SET` does not change them.
pub(super) const REPORTED: [(&str, &str); 8] = [
    ("server_version", "15.0"),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
];

const FIXED: [(&str, &str); 6] = [
    ("server_version_num", "150000"),
    ("search_path", "public"),
    ("transaction_isolation", "repeatable read"),
    ("transaction_read_only", "on"),
    ("max_identifier_length", "63"),
    ("max_index_keys", "32"),
];

pub(super) fn settings() -> impl Iterator<Item = (&'static str, &'static str)> {
    REPORTED.into_iter().chain(FIXED)
}

pub(super) fn setting(name: &str) -> Result<&'static str> {
    let found = settings().find(|(known, _)| known.eq_ignore_ascii_case(name));
    found
        .map(|(_, value)| value)
        .ok_or_else(|| failure("42704", format!("there is no setting `{name}`")))
}

pub(super) struct State {
    queries: Queries,
    rights: Arc<Rights>,
    transaction: Option<Transaction>,
}

#[derive(Default)]
struct Transaction {
    /// Set by the first query.
    pin: Option<Pin>,
    failed: bool,
}

/// The snapshot that a transaction reads.
struct Pin {
    number: u64,
    in_memory: Weak<Snapshot>,
    _holder: AbortOnDropHandle<()>,
}

impl Pin {
    /// After this it is read back from the lake, so a forgotten transaction holds no memory.
    const HELD_FOR: Duration = Duration::from_secs(60);

    fn new(snapshot: Arc<Snapshot>) -> Self {
        let (number, in_memory) = (snapshot.number(), Arc::downgrade(&snapshot));
        let holder = tokio::spawn(async move {
            tokio::time::sleep(Self::HELD_FOR).await;
            drop(snapshot);
        });
        Self { number, in_memory, _holder: AbortOnDropHandle::new(holder) }
    }
}

impl State {
    pub fn new(queries: Queries, rights: Arc<Rights>) -> Self {
        Self { queries, rights, transaction: None }
    }

    pub fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    pub fn status(&self) -> TransactionStatus {
        match &self.transaction {
            None => TransactionStatus::Idle,
            Some(Transaction { failed: false, .. }) => TransactionStatus::Transaction,
            Some(_) => TransactionStatus::Error,
        }
    }

    pub fn fail(&mut self) {
        if let Some(transaction) = &mut self.transaction {
            transaction.failed = true;
        }
    }

    /// Gives each parameter whose type the client left open the type of its context.
    pub async fn infer_types(&self, sql: &str, oids: &mut [u32]) -> Result<()> {
        self.queries.check_size(sql)?;
        if !oids.contains(&0) || catalog::is_about_catalog(sql) {
            return Ok(());
        }
        let types = self.queries.parameter_types(sql, self.rights.readable().as_deref()).await;
        for (oid, number) in oids.iter_mut().zip(1..).filter(|(oid, _)| **oid == 0) {
            if let Some(Some(data_type)) = types.get(&format!("${number}")) {
                *oid = served_as(data_type).0.oid();
            }
        }
        Ok(())
    }

    /// Starts a statement that gives rows; any other is left to [`Self::apply`].
    pub async fn answer(
        &mut self,
        statement: &Statement,
        parameters: &[Parameter],
    ) -> Result<Option<Answer>> {
        let recovers = matches!(statement, Statement::End(_) | Statement::RollbackToSavepoint);
        if self.status() == TransactionStatus::Error && !recovers {
            return Err(failure("25P02", "the transaction has failed; end it with ROLLBACK"));
        }
        let sql = match statement {
            Statement::Query(sql) => with_casts(sql, parameters),
            Statement::Show(name) => {
                let value: ArrayRef = Arc::new(StringArray::from(vec![setting(name)?]));
                let row = RecordBatch::try_from_iter([(name, value)])?;
                let (schema, batches) = (row.schema(), Box::pin(futures::stream::iter([Ok(row)])));
                return Ok(Some(Answer { snapshot: 0, schema, batches }));
            }
            _ => return Ok(None),
        };
        let pin = (self.transaction.as_mut())
            .map(|open| &*open.pin.get_or_insert_with(|| Pin::new(self.queries.newest())));
        let query = Query {
            sql,
            params: parameters.iter().map(|parameter| parameter.value.clone()).collect(),
            at: pin.map(|pin| pin.number.to_string()),
            snapshot: pin.and_then(|pin| pin.in_memory.upgrade()),
            readable: self.rights.readable(),
        };
        if catalog::is_about_catalog(&query.sql) {
            self.queries.check_size(&query.sql)?;
            return self.queries.run_with(|engine| catalog::query(engine, query)).await.map(Some);
        }
        self.queries.run(query).await.map(Some)
    }

    /// Carries out a statement that gives no rows, and returns its tag.
    pub fn apply(&mut self, statement: &Statement) -> Option<&'static str> {
        Some(match statement {
            Statement::Begin => {
                self.transaction.get_or_insert_default();
                "BEGIN"
            }
            Statement::End(tag) => match self.transaction.take() {
                Some(Transaction { failed: true, .. }) => "ROLLBACK",
                _ => tag,
            },
            Statement::RollbackToSavepoint => {
                self.transaction.iter_mut().for_each(|transaction| transaction.failed = false);
                "ROLLBACK"
            }
            Statement::Savepoint(tag) => tag,
            Statement::Set => "SET",
            Statement::Deallocate(_) => "DEALLOCATE",
            Statement::Empty | Statement::Show(_) | Statement::Query(_) => return None,
        })
    }
}
