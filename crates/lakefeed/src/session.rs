//! Runs a command in the running process if there is one, and here if not.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use lakefeed_engine::{Command, Engine, Invalid, Outcome, Query, Setup};
use lakefeed_server::{RunningProcess, TOKEN_VARIABLE, is_query, stored_token};
use tokio::runtime::Runtime;

use crate::cli::{Format, Options};
use crate::client::Client;
use crate::output::{self, RowStream};
use crate::sources::Sources;
use crate::tidy::tidy;

/// How long a command waits for a process that is ending to let go of the lake.
const EXIT_PAUSE: Duration = Duration::from_millis(50);

pub struct Session<'a> {
    pub options: &'a Options,
    runtime: &'a Runtime,
}

impl<'a> Session<'a> {
    pub fn new(options: &'a Options, runtime: &'a Runtime) -> Self {
        Self { options, runtime }
    }

    /// Executes a command and prints its report.
    pub fn command(&self, command: Command) -> Result<Outcome> {
        let report = loop {
            let Some(client) = self.client(command.prefers_running_process())? else {
                break self
                    .runtime
                    .block_on(lakefeed_engine::execute(self.setup()?, command.clone()));
            };
            match client.execute(&command) {
                Err(error) if client.has_left(&error, command.writes()) => sleep(EXIT_PAUSE),
                report => break report?,
            }
        };
        let report = match self.options.format {
            Format::Table => tidy(report, &command)?,
            _ => report,
        };
        output::report(report, self.options.format)
    }

    /// Executes any SQL statement and prints its result. A query's rows are printed as they come.
    pub fn statement(&self, sql: &str, at: Option<&str>) -> Result<Outcome> {
        if !is_query(sql) {
            return self.command(Command::Sql { query: sql.into(), at: at.map(Into::into) });
        }
        let RowStream { snapshot, schema, batches } = self.query(sql, at)?;
        if at.is_some() {
            eprintln!("at snapshot {snapshot}");
        }
        output::rows(&schema, batches, self.options.format, "NULL")?;
        Ok(Outcome::Done)
    }

    pub fn query(&self, sql: &str, at: Option<&str>) -> Result<RowStream<'a>> {
        if let Some(client) = self.client(true)? {
            match client.query(sql, at) {
                Err(error) if client.has_left(&error, false) => {}
                rows => return rows,
            }
        }
        let runtime = self.runtime;
        let engine = runtime.block_on(Engine::open(self.setup()?))?;
        let query = Query { sql: sql.into(), at: at.map(Into::into), ..Query::default() };
        let mut answer = runtime.block_on(engine.query(query))?;
        let batches = std::iter::from_fn(move || runtime.block_on(answer.batches.next()));
        Ok(RowStream {
            snapshot: answer.snapshot,
            schema: answer.schema,
            batches: Box::new(batches),
        })
    }

    fn client(&self, prefers_running_process: bool) -> Result<Option<Client>> {
        let Options { directory, env, server, .. } = self.options;
        if let Some(url) = server {
            let missing = || Invalid(format!("--server needs the token in {TOKEN_VARIABLE}"));
            return Client::remote(url, stored_token(directory)?.with_context(missing)?).map(Some);
        }
        let process = RunningProcess::find(directory, env.as_deref());
        process.filter(|_| prefers_running_process).map(Client::local).transpose()
    }

    fn setup(&self) -> Result<Setup> {
        let _inside = self.runtime.enter();
        let project = self.options.load_project()?;
        let sources = Sources::of(&project)?;
        Ok(Setup::new(project, sources.all))
    }
}
