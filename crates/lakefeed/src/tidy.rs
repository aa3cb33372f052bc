//! Fits a command's report to a terminal. CSV and JSON keep every column.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, RecordBatch, StringArray};
use arrow::compute::concat_batches;
use lakefeed_engine::{Command, Report};
use lakefeed_server::CellText;

const LOG_COLUMNS: [&str; 6] =
    ["snapshot_id", "created_at", "operation", "rows_added", "rows_removed", "tags"];

pub fn tidy(report: Report, command: &Command) -> Result<Report> {
    let Some(rows) = &report.rows else { return Ok(report) };
    let batch = concat_batches(&rows.schema, &rows.batches)?;
    let tidied = match command {
        Command::Sql { .. } | Command::Diff { .. } => return Ok(report),
        _ if batch.num_rows() == 0 => return Ok(report),
        Command::Log { when: Some(_), .. } => turned(&filled(&batch, |_| true)?)?,
        Command::Log { .. } => filled(&batch, |name| LOG_COLUMNS.contains(&name))?,
        // The lines of a text, such as a plan or a flowchart.
        _ if batch.num_columns() == 1 => without_header([batch.column(0).clone()])?,
        _ => filled(&batch, |_| true)?,
    };
    Ok(Report { rows: Report::from(tidied).rows, ..report })
}

/// The wanted columns, but for those that hold nothing.
fn filled(batch: &RecordBatch, is_wanted: impl Fn(&str) -> bool) -> Result<RecordBatch> {
    let kept = (0..batch.num_columns()).filter(|index| {
        let is_empty = batch.column(*index).logical_null_count() == batch.num_rows();
        is_wanted(batch.schema_ref().field(*index).name()) && !is_empty
    });
    Ok(batch.project(&kept.collect::<Vec<_>>())?)
}

/// The first row, with one line for each column.
fn turned(batch: &RecordBatch) -> Result<RecordBatch> {
    let names = StringArray::from_iter_values(batch.schema_ref().fields().iter().map(|f| f.name()));
    let values =
        CellText::of(batch)?.into_iter().map(|mut cell| Ok(cell.get(0)?.map(str::to_owned)));
    without_header([Arc::new(names), Arc::new(values.collect::<Result<StringArray>>()?)])
}

fn without_header<const N: usize>(columns: [ArrayRef; N]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter(columns.map(|column| ("", column)))?)
}
