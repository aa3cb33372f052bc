//! Results go to standard output, messages to standard error.

use std::io::{ErrorKind, Write};

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use lakefeed_engine::{Outcome, Report};
use lakefeed_server::{Layout, RowEncoder};

use crate::cli::Format;
use crate::logging;
use crate::table::TableEncoder;

/// Rows as they arrive.
pub struct RowStream<'a> {
    pub snapshot: u64,
    pub schema: SchemaRef,
    pub batches: Box<dyn Iterator<Item = Result<RecordBatch>> + 'a>,
}

/// The other end of the pipe has seen enough, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ReaderLeft;

pub fn report(report: Report, format: Format) -> Result<Outcome> {
    if let Some(found) = report.rows
        && let Err(error) = rows(&found.schema, found.batches.into_iter().map(Ok), format, "")
        && !error.is::<ReaderLeft>()
    {
        return Err(error);
    }
    if let Some(text) = report.text {
        // A reader that has left, as with `| head`, is no failure.
        writeln!(std::io::stdout(), "{text}").ok();
    }
    for message in report.messages {
        logging::say(&message);
    }
    Ok(report.outcome)
}

/// Nothing is printed before the first batch, so a query that fails at once prints only its error.
pub fn rows(
    schema: &SchemaRef,
    batches: impl Iterator<Item = Result<RecordBatch>>,
    format: Format,
    null_in_table: &'static str,
) -> Result<()> {
    let layout = match format {
        Format::Table => {
            let mut table = TableEncoder::new(schema, null_in_table);
            for batch in batches {
                print(table.write(&batch?)?.as_bytes())?;
            }
            return print(table.finish().as_bytes());
        }
        Format::Csv => Layout::Csv,
        Format::Json => Layout::JsonObjects,
    };
    let mut text = Vec::new();
    let mut encoder = RowEncoder::start(layout, schema, &mut text)?;
    for batch in batches {
        encoder.write(&batch?, &mut text)?;
        print(&text)?;
        text.clear();
    }
    encoder.finish(&mut text)?;
    if layout == Layout::JsonObjects {
        text.push(b'\n');
    }
    print(&text)
}

pub fn print(bytes: &[u8]) -> Result<()> {
    match std::io::stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        written => Ok(written?),
    }
}
