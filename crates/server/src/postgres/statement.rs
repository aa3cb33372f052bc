//! Telling statements about the session from queries.

use anyhow::Result;

use super::failure::{NOT_SUPPORTED, failure};
use crate::sql_text::tokens;

#[derive(Clone, Debug)]
pub(super) enum Statement {
    Empty,
    Begin,
    /// `COMMIT` or `ROLLBACK`, which differ only in their tag where nothing is written.
    End(&'static str),
    /// A savepoint has nothing to save, so this only acknowledges it.
    Savepoint(&'static str),
    RollbackToSavepoint,
    /// Drivers send these as they connect. No setting can be changed, so they are only acknowledged.
    Set,
    Show(String),
    /// Drops one prepared statement, or all.
    Deallocate(Option<String>),
    Query(String),
}

impl Statement {
    pub fn parse(sql: &str) -> Result<Self> {
        let head: Vec<_> = tokens(sql).take(8).map(str::to_lowercase).collect();
        let head: Vec<_> = head.iter().map(String::as_str).collect();
        Ok(match head[..] {
            [] => Self::Empty,
            ["begin", ..] | ["start", "transaction", ..] => Self::Begin,
            ["rollback", ..] if head.contains(&"to") => Self::RollbackToSavepoint,
            ["commit" | "end", ..] => Self::End("COMMIT"),
            ["rollback" | "abort", ..] => Self::End("ROLLBACK"),
            ["savepoint", _] => Self::Savepoint("SAVEPOINT"),
            ["release", ..] => Self::Savepoint("RELEASE"),
            ["deallocate", .., "all"] | ["discard", "all"] => Self::Deallocate(None),
            ["deallocate", .., name] => Self::Deallocate(Some(name.trim_matches('"').into())),
            ["set" | "reset", ..] => Self::Set,
            ["show", "tables" | "columns" | "functions", ..] => Self::Query(sql.into()),
            ["show", "time", "zone"] => Self::Show("timezone".into()),
            ["show", "transaction", ..] => Self::Show("transaction_isolation".into()),
            ["show", name] => Self::Show(name.into()),
            [
                "insert" | "update" | "delete" | "merge" | "create" | "drop" | "alter" | "truncate",
                ..,
            ] => {
                return Err(failure(
                    "25006",
                    "this port is read-only; change tables with `lakefeed sql`",
                ));
            }
            [word @ ("copy" | "declare" | "listen" | "prepare"), ..] => {
                return Err(failure(
                    NOT_SUPPORTED,
                    format!("{} is not supported", word.to_uppercase()),
                ));
            }
            _ => Self::Query(sql.into()),
        })
    }
}
