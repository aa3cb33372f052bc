//! A session's transaction and settings.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::DataType;
use lakefeed_engine::{Answer, Query};
use lakefeed_lake::Snapshot;
use pgwire::messages::response::TransactionStatus;
use tokio_util::task::AbortOnDropHandle;

use super::failure::failure;
use super::parameters::{Parameter, with_casts, without_arrays};
use super::settings::Settings;
use super::statement::Statement;
use super::types::served_as;
use super::{catalog, literals};
use crate::access::Rights;
use crate::queries::Queries;

const MOST_SAVEPOINTS: usize = 1000;

pub(super) struct State {
    queries: Queries,
    rights: Arc<Rights>,
    pid: i32,
    /// What `RESET` goes back to.
    initial: Settings,
    scopes: Scopes,
    transaction: Option<Transaction>,
}

#[derive(Clone)]
struct Scopes {
    now: Arc<Settings>,
    /// Without what `SET LOCAL` changed.
    after_commit: Arc<Settings>,
}

impl Scopes {
    fn both(settings: Arc<Settings>) -> Self {
        Self { now: settings.clone(), after_commit: settings }
    }
}

struct Transaction {
    /// Set by the first query.
    pin: Option<Pin>,
    failed: bool,
    /// Settings are all that a rollback has to undo.
    at_start: Scopes,
    savepoints: Vec<(String, Scopes)>,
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
    pub fn new(queries: Queries, rights: Arc<Rights>, initial: Settings, pid: i32) -> Self {
        let scopes = Scopes::both(Arc::new(initial.clone()));
        Self { queries, rights, pid, initial, scopes, transaction: None }
    }

    pub fn settings(&self) -> &Settings {
        &self.scopes.now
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
        if !oids.contains(&0) {
            return Ok(());
        }
        let (sql, arrays) = without_arrays(sql);
        let mut types = HashMap::new();
        if !catalog::is_about_catalog(&sql) {
            let (sql, readable) = (self.qualified(&sql), self.rights.readable());
            types = self.queries.parameter_types(&sql, readable.as_deref()).await;
        }
        for (index, oid) in oids.iter_mut().enumerate().filter(|(_, oid)| **oid == 0) {
            let mut data_type = types.remove(&format!("${}", index + 1)).flatten();
            if arrays.contains(&index) && !data_type.as_ref().is_some_and(DataType::is_nested) {
                data_type = Some(DataType::new_list(data_type.unwrap_or(DataType::Utf8), true));
            }
            *oid = data_type.map_or(0, |data_type| served_as(&data_type).0.oid());
        }
        Ok(())
    }

    fn qualified(&self, sql: &str) -> String {
        let (path, readable) = (&self.settings().search_path, self.rights.readable());
        self.queries.engine().qualify(sql, path, readable.as_deref())
    }

    /// Starts a statement that gives rows; any other is left to [`Self::apply`].
    pub async fn answer(
        &mut self,
        statement: &Statement,
        parameters: &[Parameter],
    ) -> Result<Option<Answer>> {
        let recovers =
            matches!(statement, Statement::Commit | Statement::Rollback | Statement::RollbackTo(_));
        if self.status() == TransactionStatus::Error && !recovers {
            return Err(failure("25P02", "the transaction has failed; end it with ROLLBACK"));
        }
        let sql = match statement {
            Statement::Query(sql) => with_casts(sql, parameters),
            Statement::Show(name) => {
                let value: ArrayRef = Arc::new(StringArray::from(vec![self.settings().get(name)?]));
                let row = RecordBatch::try_from_iter([(name, value)])?;
                let (schema, batches) = (row.schema(), Box::pin(futures::stream::iter([Ok(row)])));
                return Ok(Some(Answer { snapshot: 0, schema, batches }));
            }
            _ => return Ok(None),
        };
        self.queries.check_size(&sql)?;
        let (settings, pid) = (self.scopes.now.clone(), self.pid);
        let queries = self.queries.within(settings.timeout);
        let mut query = Query {
            sql,
            params: parameters.iter().map(|parameter| parameter.value.clone()).collect(),
            readable: self.rights.readable(),
            zone: Some(settings.zone),
            ..Query::default()
        };
        if let Some(open) = &mut self.transaction {
            let pin = open.pin.get_or_insert_with(|| Pin::new(queries.engine().snapshot()));
            (query.at, query.snapshot) = (Some(pin.number.to_string()), pin.in_memory.upgrade());
        }
        if catalog::is_about_catalog(&query.sql) {
            let start = |engine| catalog::query(engine, query, settings, pid);
            return queries.run_with(start).await.map(Some);
        }
        let respelled = literals::respell(&query.sql);
        query.sql = self.qualified(&respelled.map_err(|e| failure("22P02", e.to_string()))?);
        queries.run(query).await.map(Some)
    }

    /// Carries out a statement that gives no rows, and returns its tag.
    pub fn apply(&mut self, statement: &Statement) -> Result<Option<&'static str>> {
        Ok(Some(match statement {
            Statement::Begin => {
                let (at_start, savepoints) = (self.scopes.clone(), Vec::new());
                let fresh = Transaction { pin: None, failed: false, at_start, savepoints };
                self.transaction.get_or_insert(fresh);
                "BEGIN"
            }
            Statement::Commit | Statement::Rollback => {
                let commits = matches!(statement, Statement::Commit)
                    && self.status() != TransactionStatus::Error;
                self.scopes = match self.transaction.take() {
                    Some(ended) if !commits => ended.at_start,
                    _ => Scopes::both(self.scopes.after_commit.clone()),
                };
                if commits { "COMMIT" } else { "ROLLBACK" }
            }
            Statement::Savepoint(name) => {
                let savepoint = (name.clone(), self.scopes.clone());
                let savepoints = &mut self.open()?.savepoints;
                if savepoints.len() >= MOST_SAVEPOINTS {
                    let limit = format!("a transaction is limited to {MOST_SAVEPOINTS} savepoints");
                    return Err(failure("54000", limit));
                }
                savepoints.push(savepoint);
                "SAVEPOINT"
            }
            Statement::Release(name) => {
                let open = self.open()?;
                open.savepoints.truncate(open.savepoint(name)?);
                "RELEASE"
            }
            Statement::RollbackTo(name) => {
                let open = self.open()?;
                let index = open.savepoint(name)?;
                open.savepoints.truncate(index + 1);
                open.failed = false;
                self.scopes = open.savepoints[index].1.clone();
                "ROLLBACK"
            }
            Statement::Set { name, value, is_local } => {
                let value = value.as_deref().map_or_else(|| self.initial.get(name), Ok)?;
                // Outside a transaction, a local setting ends with its own statement.
                if !is_local || self.transaction.is_some() {
                    Arc::make_mut(&mut self.scopes.now).set(name, value)?;
                }
                if !is_local {
                    Arc::make_mut(&mut self.scopes.after_commit).set(name, value)?;
                }
                "SET"
            }
            Statement::SetTransaction => "SET",
            Statement::ResetAll | Statement::Discard => {
                self.scopes = Scopes::both(Arc::new(self.initial.clone()));
                if matches!(statement, Statement::Discard) { "DISCARD ALL" } else { "RESET" }
            }
            Statement::Deallocate(_) => "DEALLOCATE",
            Statement::Empty | Statement::Show(_) | Statement::Query(_) => return Ok(None),
        }))
    }

    fn open(&mut self) -> Result<&mut Transaction> {
        self.transaction.as_mut().ok_or_else(|| failure("25P01", "there is no transaction"))
    }
}

impl Transaction {
    fn savepoint(&self, name: &str) -> Result<usize> {
        let index = self.savepoints.iter().rposition(|(saved, _)| saved == name);
        index.ok_or_else(|| failure("3B001", format!("there is no savepoint `{name}`")))
    }
}
