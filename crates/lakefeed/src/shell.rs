//! `lakefeed sql` without a statement: a shell on a terminal, else the statements on standard input.

use std::collections::BTreeSet;
use std::io::IsTerminal;

use anyhow::Result;
use lakefeed_engine::Outcome;
use lakefeed_server::{CellText, split_statements};
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Editor};

use crate::session::Session;

const HISTORY_FILE: &str = ".lakefeed/history";
const KEYWORDS: &str =
    "select from where group order having limit join left distinct count between";

pub fn run(session: &Session, at: Option<&str>) -> Result<Outcome> {
    if std::io::stdin().is_terminal() {
        return converse(session, at);
    }
    let script = std::io::read_to_string(std::io::stdin())?;
    let (statements, unfinished) = split_statements(&script);
    for statement in statements.into_iter().chain(unfinished) {
        match session.statement(statement, at)? {
            Outcome::Done => {}
            other => return Ok(other),
        }
    }
    Ok(Outcome::Done)
}

fn converse(session: &Session, at: Option<&str>) -> Result<Outcome> {
    let config = Config::builder().completion_type(CompletionType::List).build();
    let mut editor = Editor::<Words, FileHistory>::with_config(config)?;
    editor.set_helper(Some(Words::of(session)?));
    let history = session.options.directory.join(HISTORY_FILE);
    editor.load_history(&history).ok();
    eprintln!(
        "End a statement with `;`. Tab completes, \\d lists tables, \\d NAME columns, \\q quits."
    );
    let mut pending = String::new();
    loop {
        let line =
            match editor.readline(if pending.is_empty() { "lakefeed> " } else { "       -> " }) {
                Err(ReadlineError::Interrupted) => {
                    pending.clear();
                    continue;
                }
                Err(ReadlineError::Eof) => return Ok(Outcome::Done),
                line => line?,
            };
        pending += &match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["\\q" | "exit" | "quit"] if pending.is_empty() => return Ok(Outcome::Done),
            ["\\d" | "\\dt"] => "select name, state, rows from system.tables order by name;".into(),
            ["\\d", table] => format!("describe {table};"),
            _ => line + "\n",
        };
        let (statements, None) = split_statements(&pending) else { continue };
        editor.add_history_entry(pending.trim())?;
        editor.append_history(&history).ok();
        for statement in statements {
            if let Err(error) = session.statement(statement, at) {
                crate::explain(&error);
            }
        }
        pending.clear();
    }
}

/// Keywords and the names of tables and columns, for completion.
struct Words(BTreeSet<String>);

impl Words {
    fn of(session: &Session) -> Result<Self> {
        let names = "select table_schema || '.' || table_name from information_schema.tables \
                     union select column_name from information_schema.columns";
        let mut words: BTreeSet<_> = KEYWORDS.split(' ').map(String::from).collect();
        for batch in session.query(names, None)?.batches {
            let batch = batch?;
            let mut columns = CellText::of(&batch)?;
            for row in 0..batch.num_rows() {
                words.extend(columns[0].get(row)?.map(String::from));
            }
        }
        Ok(Self(words))
    }
}

impl Completer for Words {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &rustyline::Context,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let in_name = |c: char| c.is_alphanumeric() || c == '_' || c == '.';
        let start = line[..cursor].trim_end_matches(in_name).len();
        let typed = line[start..cursor].to_lowercase();
        Ok((start, self.0.iter().filter(|word| word.starts_with(&typed)).cloned().collect()))
    }
}

impl rustyline::hint::Hinter for Words {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for Words {}
impl rustyline::validate::Validator for Words {}
impl rustyline::Helper for Words {}
