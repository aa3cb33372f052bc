//! Telling statements about the session from queries.

use anyhow::Result;

use super::failure::{NOT_SUPPORTED, failure};
use super::settings::{SEARCH_PATH, TIME_ZONE};
use crate::sql_text::tokens;

#[derive(Clone, Debug)]
pub(super) enum Statement {
    Empty,
    Begin,
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// Without a value, the setting goes back to what it was at the start.
    Set {
        name: String,
        value: Option<String>,
        is_local: bool,
    },
    /// An isolation level or an access mode. One snapshot without writes meets them all.
    SetTransaction,
    ResetAll,
    Discard,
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
            ["rollback", .., name] if head.contains(&"to") => Self::RollbackTo(unquote(name)),
            ["commit" | "end", ..] => Self::Commit,
            ["rollback" | "abort", ..] => Self::Rollback,
            ["savepoint", name] => Self::Savepoint(unquote(name)),
            ["release", .., name] => Self::Release(unquote(name)),
            ["discard", "all"] => Self::Discard,
            ["deallocate", .., "all"] => Self::Deallocate(None),
            ["deallocate", .., name] => Self::Deallocate(Some(unquote(name))),
            ["set", "transaction", "snapshot", ..] => {
                return Err(failure(NOT_SUPPORTED, "a transaction cannot take another's snapshot"));
            }
            ["set", "transaction", ..] | ["set", "session", "characteristics", ..] => {
                Self::SetTransaction
            }
            ["set", scope @ ("session" | "local"), ..] => assignment(sql, 2, scope == "local")?,
            ["set", ..] => assignment(sql, 1, false)?,
            ["reset", "all"] => Self::ResetAll,
            ["reset", "time", "zone"] => reset(TIME_ZONE),
            ["reset", name] => reset(name),
            ["show", "tables" | "columns" | "functions", ..] => Self::Query(sql.into()),
            ["show", "time", "zone"] => Self::Show(TIME_ZONE.into()),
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

fn unquote(token: &str) -> String {
    match token.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')) {
        Some(text) => text.replace("''", "'"),
        None => token.trim_matches('"').into(),
    }
}

fn reset(name: &str) -> Statement {
    Statement::Set { name: unquote(name), value: None, is_local: false }
}

/// What follows the first `skip` words of a `SET`.
fn assignment(sql: &str, skip: usize, is_local: bool) -> Result<Statement> {
    let words: Vec<_> = tokens(sql).skip(skip).collect();
    let is = |word: &str, keyword| word.eq_ignore_ascii_case(keyword);
    let (name, value) = match &words[..] {
        [time, zone, value @ ..] if is(time, "time") && is(zone, "zone") => (TIME_ZONE, value),
        [name, to, value @ ..] if *to == "=" || is(to, "to") => (*name, value),
        [name, value @ ..] if is(name, "schema") => (SEARCH_PATH, value),
        [name, value @ ..] if is(name, "names") => ("client_encoding", value),
        [name, value @ ..] if is(name, "role") => ("role", value),
        _ => return Err(failure("42601", "expected SET name = value")),
    };
    let text = |token: &&str| match *token {
        "," => ", ".into(),
        // In a list of names, quotes tell which keep their case.
        quoted if quoted.starts_with('"') && is(name, SEARCH_PATH) => quoted.into(),
        other => unquote(other),
    };
    let value = match value {
        [] => return Err(failure("42601", "expected SET name = value")),
        [word] if is(word, "default") || (is(word, "local") && name == TIME_ZONE) => None,
        _ => Some(value.iter().map(text).collect()),
    };
    Ok(Statement::Set { name: unquote(name), value, is_local })
}
