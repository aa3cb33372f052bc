//! What each command does. All of it blocks, on a thread of the command's own.

mod inspect;
mod tables;

use anyhow::Result;
use arrow::array::RecordBatch;

use crate::{Command, Engine, Invalid, Outcome, Report};

impl Engine {
    pub(crate) fn dispatch(&self, command: Command) -> Result<Report> {
        match command {
            Command::Check => self.check(),
            Command::Sql { query, at } => self.sql(&query, at.as_deref()),
            Command::Status => self.status(),
            Command::Log { when, limit } => self.log(when.as_deref(), limit),
            Command::Explain { model } => self.explain(&model),
            Command::Flush => self.flush(),
            Command::Adopt => refuse("a process already writes to this lake, so it is no copy"),
            Command::Drop { table, yes } => self.drop_table(table, yes),
        }
    }
}

/// Ends a command that was asked for something it cannot do.
fn refuse<T>(reason: impl Into<String>) -> Result<T> {
    Err(Invalid(reason.into()).into())
}

/// Shows what a command would touch, for the person to agree.
fn ask_first(rows: RecordBatch, text: String) -> Result<Report> {
    Ok(Report { outcome: Outcome::Unconfirmed, messages: vec![text], ..rows.into() })
}
