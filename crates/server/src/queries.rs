//! Served queries, within limits on their number and their time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use arrow::datatypes::DataType;
use futures::StreamExt;
use lakefeed_engine::{Answer, Command, Engine, Invalid, Query, Report};
use lakefeed_project::Period;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::sql_text::count_operators;

/// Further queries wait their turn, within their time limit.
const RUNNING_AT_ONCE: usize = 64;
const MOST_OPERATORS: usize = 2000;
const NO_TIMEOUT: Duration = Duration::from_secs(u32::MAX as u64);

#[derive(Debug, thiserror::Error)]
#[error("the query ran for longer than `{0}`, which is {1}")]
pub(crate) struct TimedOut(&'static str, Period);

#[derive(Clone)]
pub(crate) struct Queries {
    engine: Engine,
    turns: Arc<Semaphore>,
    timeout: Duration,
    /// The setting that gives it.
    limit: &'static str,
}

impl Queries {
    pub fn new(engine: Engine) -> Self {
        let turns = Arc::new(Semaphore::new(RUNNING_AT_ONCE));
        Self { engine, turns, timeout: NO_TIMEOUT, limit: "query_timeout" }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn with_timeout(&self, timeout: Option<Duration>) -> Self {
        Self { timeout: timeout.unwrap_or(self.timeout), ..self.clone() }
    }

    /// A Postgres session may shorten the time limit, but not lengthen it.
    pub fn within(&self, statement_timeout: Option<Duration>) -> Self {
        match statement_timeout.filter(|timeout| *timeout < self.timeout) {
            Some(timeout) => Self { timeout, limit: "statement_timeout", ..self.clone() },
            None => self.clone(),
        }
    }

    /// The command goes on to its end even if nobody waits for it any more.
    pub async fn execute(&self, command: Command) -> Report {
        let engine = self.engine.clone();
        let task = tokio::spawn(async move { engine.execute(command).await });
        task.await.unwrap_or_else(|error| anyhow::Error::from(error).into())
    }

    /// Planning cannot be interrupted, and takes time and stack with the depth of a query.
    pub fn check_size(&self, sql: &str) -> Result<()> {
        let message =
            || format!("a query is limited to {MOST_OPERATORS} operators, joins and unions");
        let is_limited = self.timeout != NO_TIMEOUT;
        anyhow::ensure!(!is_limited || count_operators(sql) <= MOST_OPERATORS, Invalid(message()));
        Ok(())
    }

    /// What each `$n` is compared with or assigned to. A faulty query fails when it runs instead.
    pub async fn parameter_types(
        &self,
        sql: &str,
        readable: Option<&[String]>,
    ) -> HashMap<String, Option<DataType>> {
        self.engine.parameter_types(sql, readable).await.unwrap_or_default()
    }

    pub async fn run(&self, query: Query) -> Result<Answer> {
        self.check_size(&query.sql)?;
        self.run_with(|engine| async move { engine.query(query).await }).await
    }

    /// Dropping the future or the answer ends the query.
    pub async fn run_with<F>(&self, start: impl FnOnce(Engine) -> F) -> Result<Answer>
    where
        F: Future<Output = Result<Answer>> + Send + 'static,
    {
        let Self { engine, turns, timeout, limit } = self.clone();
        let deadline = Instant::now() + timeout;
        let (head_sender, head) = oneshot::channel();
        let (batch_sender, batches) = mpsc::channel(2);
        let starting = start(engine);
        let work = async move {
            let _turn = turns.acquire().await?;
            let mut answer = starting.await?;
            head_sender.send((answer.snapshot, answer.schema.clone())).ok();
            while let Some(batch) = answer.batches.next().await {
                batch_sender.send(batch?).await.ok();
            }
            anyhow::Ok(())
        };
        // A task of its own meets the deadline even while a slow client reads nothing.
        let task = AbortOnDropHandle::new(tokio::spawn(timeout_at(deadline, work)));
        let ended = async move {
            task.await
                .context("the query was lost")?
                .map_err(|_| TimedOut(limit, Period(timeout)))?
        };
        let Ok((snapshot, schema)) = head.await else {
            ended.await?;
            anyhow::bail!("the query ended without an answer");
        };
        let batches = futures::stream::unfold(batches, |mut batches| async move {
            batches.recv().await.map(|batch| (Ok(batch), batches))
        });
        let failure = futures::stream::once(ended).filter_map(|end| async { end.err().map(Err) });
        Ok(Answer { snapshot, schema, batches: batches.chain(failure).boxed() })
    }
}
