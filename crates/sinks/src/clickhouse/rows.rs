//! A step's changes as versioned rows and delete markers, in Arrow streams.

use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringBuilder, UInt8Array, UInt64Array,
    new_null_array,
};
use arrow::compute::{cast, filter_record_batch, max, min};
use arrow::datatypes::{DataType, Date32Type, FieldRef, TimestampMicrosecondType};
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use lakefeed_lake::keys_comparator;

use super::layout::{DELETED, Layout, VERSION};
use crate::{Change, SinkError, Step, json};

/// The size at which an insert is sent. Each makes a part in every partition that it touches.
const INSERT_BYTES: usize = 32 << 20;
const MICROSECONDS_A_DAY: i64 = 86_400_000_000;

/// Hands `send` the step's inserts.
///
/// ClickHouse keeps the highest version of each sorting key. A marker's is below that of its
/// step's rows, so it ends only older rows, in whatever order and however often inserts arrive.
pub(super) fn for_each_insert(
    step: &Step,
    layout: &Layout,
    mut send: impl FnMut(Bytes) -> Result<(), SinkError>,
) -> Result<(), SinkError> {
    let mut body = Body::default();
    step.for_each_change(|change| {
        if let Some(rows) = &change.after {
            body.push(&versioned(rows, 2 * step.snapshot + 1, false)?)?;
        }
        if let Some(markers) = markers(&change, &layout.identity)? {
            body.push(&versioned(&markers, 2 * step.snapshot, true)?)?;
        }
        body.take_from(INSERT_BYTES)?.map_or(Ok(()), &mut send)
    })?;
    body.take_from(0)?.map_or(Ok(()), send)
}

/// Refuses a date or time that the server would clamp. `days` count from 1970.
pub(super) fn check_dates(step: &Step, days: &RangeInclusive<i64>) -> Result<(), SinkError> {
    for rows in step.added() {
        let rows = rows?;
        for (field, column) in rows.schema_ref().fields().iter().zip(rows.columns()) {
            let extremes = match field.data_type() {
                DataType::Date32 => {
                    let dates = column.as_primitive::<Date32Type>();
                    [min(dates), max(dates)].map(|day| day.map(i64::from))
                }
                DataType::Timestamp(..) => {
                    let times = column.as_primitive::<TimestampMicrosecondType>();
                    [min(times), max(times)].map(|time| Some(time?.div_euclid(MICROSECONDS_A_DAY)))
                }
                _ => continue,
            };
            if let Some(day) = extremes.into_iter().flatten().find(|day| !days.contains(day)) {
                let (column, [day, first, last]) =
                    (field.name(), [day, *days.start(), *days.end()].map(date));
                return Err(SinkError::refused(
                    format!(
                        "the column {column} has a value on {day}, and this server's dates run from {first} to {last}"
                    ),
                    "mend that row, or let the sink take a model that casts or limits the column",
                ));
            }
        }
    }
    Ok(())
}

fn date(day: i64) -> String {
    let date = i32::try_from(day).ok().and_then(Date32Type::to_naive_date_opt);
    date.map_or_else(|| format!("day {day} since 1970"), |date| date.to_string())
}

/// The old rows that no new row takes the place of, with only the values that find them.
fn markers(change: &Change, identity: &[usize]) -> Result<Option<RecordBatch>> {
    let Some(before) = &change.before else { return Ok(None) };
    let columns =
        before.columns().iter().enumerate().map(|(at, column)| match identity.contains(&at) {
            true => column.clone(),
            false => new_null_array(column.data_type(), column.len()),
        });
    let mut markers = RecordBatch::try_new(before.schema(), columns.collect())?;
    if let Some(after) = &change.after {
        let stays = keys_comparator(
            before.project(identity)?.columns(),
            after.project(identity)?.columns(),
        )?;
        let moves =
            BooleanArray::from_iter((0..before.num_rows()).map(|row| Some(!stays(row, row))));
        markers = filter_record_batch(&markers, &moves)?;
    }
    Ok((markers.num_rows() > 0).then_some(markers))
}

fn versioned(rows: &RecordBatch, version: u64, is_deleted: bool) -> Result<RecordBatch> {
    let mut columns: Vec<(&str, ArrayRef, bool)> = Vec::new();
    for (field, column) in rows.schema_ref().fields().iter().zip(rows.columns()) {
        let column = match field.data_type() {
            DataType::Time64(_) => cast(column, &DataType::Utf8)?,
            DataType::Timestamp(..) => Arc::new(
                column.as_primitive::<TimestampMicrosecondType>().clone().with_timezone("UTC"),
            ),
            nested if nested.is_nested() => as_json(field, column)?,
            _ => column.clone(),
        };
        columns.push((field.name(), column, true));
    }
    columns.push((VERSION, Arc::new(UInt64Array::from_value(version, rows.num_rows())), false));
    columns.push((
        DELETED,
        Arc::new(UInt8Array::from_value(is_deleted.into(), rows.num_rows())),
        false,
    ));
    Ok(RecordBatch::try_from_iter_with_nullable(columns)?)
}

fn as_json(field: &FieldRef, column: &ArrayRef) -> Result<ArrayRef> {
    let (mut encoder, mut texts, mut text) =
        (json::encoder(field, column)?, StringBuilder::new(), Vec::new());
    for row in 0..column.len() {
        if encoder.is_null(row) {
            texts.append_null();
            continue;
        }
        text.clear();
        encoder.encode(row, &mut text);
        texts.append_value(str::from_utf8(&text)?);
    }
    Ok(Arc::new(texts.finish()))
}

#[derive(Default)]
struct Body(Option<StreamWriter<Vec<u8>>>);

impl Body {
    fn push(&mut self, rows: &RecordBatch) -> Result<()> {
        let start = || StreamWriter::try_new(Vec::new(), rows.schema_ref());
        let writer = self.0.take().map_or_else(start, Ok)?;
        Ok(self.0.insert(writer).write(rows)?)
    }

    /// The stream, if it has rows and at least this size.
    fn take_from(&mut self, bytes: usize) -> Result<Option<Bytes>> {
        let full = self.0.take_if(|writer| writer.get_ref().len() >= bytes);
        Ok(full.map(StreamWriter::into_inner).transpose()?.map(Bytes::from))
    }
}
