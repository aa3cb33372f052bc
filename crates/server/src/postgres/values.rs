//! Arrow columns as the fields of `DataRow` messages, in text or binary.

use std::fmt::Write;

use anyhow::{Context, Result};
use arrow::array::{Array, ArrayRef, AsArray, ListArray, RecordBatch, StringArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::*;
use arrow::temporal_conversions::{date32_to_datetime, time64us_to_time, timestamp_us_to_datetime};
use bytes::{BufMut, BytesMut};
use chrono::{NaiveDateTime, Offset, TimeZone};
use chrono_tz::Tz;
use postgres_types::{Kind, Type};

use super::types::{EPOCH_DAYS, EPOCH_MICROS, FAR, served_as};
use crate::CellText;

pub(super) struct Column {
    postgres: Type,
    values: ArrayRef,
    format: Format,
}

#[derive(Clone, Copy)]
enum Format {
    /// With instants in this zone.
    Text(Tz),
    Binary,
}

impl Column {
    pub fn of(
        batch: &RecordBatch,
        zone: Tz,
        is_binary: impl Fn(usize) -> bool,
    ) -> Result<Vec<Self>> {
        let columns = batch.schema_ref().fields().iter().zip(batch.columns()).enumerate();
        let prepared = columns.map(|(index, (field, values))| {
            let (postgres, written) = served_as(values.data_type());
            let values = if postgres == Type::JSON {
                let mut cells = CellText::new(field, values)?;
                let texts = (0..values.len()).map(|row| Ok(cells.get(row)?.map(str::to_owned)));
                std::sync::Arc::new(texts.collect::<Result<StringArray>>()?)
            } else {
                let strict = CastOptions { safe: false, ..CastOptions::default() };
                cast_with_options(values, &written, &strict)?
            };
            let format = if is_binary(index) { Format::Binary } else { Format::Text(zone) };
            Ok(Self { postgres, values, format })
        });
        prepared.collect()
    }
}

/// Appends one whole `DataRow`, or after an error nothing.
pub(super) fn write_row(columns: &[Column], row: usize, out: &mut BytesMut) -> Result<()> {
    let start = out.len();
    out.put_u8(b'D');
    let written = with_length(4, out, |out| {
        out.put_i16(columns.len().try_into()?);
        columns.iter().try_for_each(|Column { postgres, values, format }| {
            write_field(postgres, values, row, *format, out)
        })
    });
    written.inspect_err(|_| out.truncate(start))
}

/// Puts the length of what `write` appends, plus `extra`, in front of it.
fn with_length(
    extra: usize,
    out: &mut BytesMut,
    write: impl FnOnce(&mut BytesMut) -> Result<()>,
) -> Result<()> {
    out.put_i32(0);
    let start = out.len();
    write(out)?;
    let length = i32::try_from(out.len() - start + extra)?;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    Ok(())
}

fn write_field(
    kind: &Type,
    values: &ArrayRef,
    row: usize,
    format: Format,
    out: &mut BytesMut,
) -> Result<()> {
    if values.is_null(row) {
        out.put_i32(-1);
        return Ok(());
    }
    with_length(0, out, |out| match format {
        Format::Text(zone) => write_text(values, row, zone, out),
        Format::Binary => write_binary(kind, values, row, out),
    })
}

fn value<T: ArrowPrimitiveType>(values: &ArrayRef, row: usize) -> T::Native {
    values.as_primitive::<T>().value(row)
}

fn write_text(values: &ArrayRef, row: usize, zone: Tz, out: &mut BytesMut) -> Result<()> {
    match values.data_type() {
        DataType::Boolean => out.put_u8(if values.as_boolean().value(row) { b't' } else { b'f' }),
        DataType::Int16 => write!(out, "{}", value::<Int16Type>(values, row))?,
        DataType::Int32 => write!(out, "{}", value::<Int32Type>(values, row))?,
        DataType::Int64 => write!(out, "{}", value::<Int64Type>(values, row))?,
        DataType::Float32 => write_float(value::<Float32Type>(values, row), out)?,
        DataType::Float64 => write_float(value::<Float64Type>(values, row), out)?,
        DataType::Binary => {
            out.put_slice(br"\x");
            values.as_binary::<i32>().value(row).iter().try_for_each(|b| write!(out, "{b:02x}"))?;
        }
        DataType::Date32 => {
            let midnight = date32_to_datetime(value::<Date32Type>(values, row)).context(FAR)?;
            write!(out, "{}", midnight.date())?;
        }
        DataType::Time64(_) => {
            let micros = value::<Time64MicrosecondType>(values, row);
            write!(out, "{}", time64us_to_time(micros).context(FAR)?)?;
        }
        DataType::Timestamp(_, stated) => {
            let time = timestamp_us_to_datetime(value::<TimestampMicrosecondType>(values, row));
            match (time.context(FAR)?, stated) {
                (time, None) => write!(out, "{time}")?,
                (time, Some(_)) => write_instant(time, zone, out)?,
            }
        }
        DataType::Interval(_) => {
            write_interval(value::<IntervalMonthDayNanoType>(values, row), out)?
        }
        DataType::List(_) => write_array_text(values.as_list(), row, zone, out)?,
        _ => out.put_slice(values.as_string::<i32>().value(row).as_bytes()),
    }
    Ok(())
}

/// The offset has minutes and seconds only where it needs them.
fn write_instant(utc: NaiveDateTime, zone: Tz, out: &mut BytesMut) -> Result<()> {
    let offset = zone.offset_from_utc_datetime(&utc).fix();
    let local = utc.checked_add_offset(offset).context(FAR)?;
    write!(out, "{local}{offset}")?;
    out.truncate(out.strip_suffix(b":00").map_or(out.len(), <[u8]>::len));
    Ok(())
}

fn write_float(number: impl Into<f64> + Copy + std::fmt::Debug, out: &mut BytesMut) -> Result<()> {
    match number.into() {
        f64::INFINITY => out.put_slice(b"Infinity"),
        f64::NEG_INFINITY => out.put_slice(b"-Infinity"),
        _ => {
            write!(out, "{number:?}")?;
            out.truncate(out.strip_suffix(b".0").map_or(out.len(), <[u8]>::len));
        }
    }
    Ok(())
}

fn write_interval(interval: IntervalMonthDayNano, out: &mut BytesMut) -> Result<()> {
    for (count, unit) in [(interval.months, "mons"), (interval.days, "days")] {
        if count != 0 {
            write!(out, "{count} {unit} ")?;
        }
    }
    let micros = interval.nanoseconds.unsigned_abs() / 1000;
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    let sign = if interval.nanoseconds < 0 { "-" } else { "" };
    write!(out, "{sign}{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
    if fraction > 0 {
        write!(out, ".{fraction:06}")?;
    }
    Ok(())
}

fn write_array_text(lists: &ListArray, row: usize, zone: Tz, out: &mut BytesMut) -> Result<()> {
    let elements = lists.value(row);
    out.put_u8(b'{');
    for index in 0..elements.len() {
        if index > 0 {
            out.put_u8(b',');
        }
        if elements.is_null(index) {
            out.put_slice(b"NULL");
            continue;
        }
        let start = out.len();
        write_text(&elements, index, zone, out)?;
        let text = str::from_utf8(&out[start..])?;
        let is_plain =
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:".contains(&byte));
        if !is_plain || text.is_empty() || text.eq_ignore_ascii_case("null") {
            let escaped = text.replace('\\', r"\\").replace('"', "\\\"");
            out.truncate(start);
            write!(out, "\"{escaped}\"")?;
        }
    }
    out.put_u8(b'}');
    Ok(())
}

fn write_binary(kind: &Type, values: &ArrayRef, row: usize, out: &mut BytesMut) -> Result<()> {
    match (values.data_type(), kind.kind()) {
        (DataType::Boolean, _) => out.put_u8(values.as_boolean().value(row).into()),
        (DataType::Int16, _) => out.put_i16(value::<Int16Type>(values, row)),
        (DataType::Int32, _) => out.put_i32(value::<Int32Type>(values, row)),
        (DataType::Int64, _) => out.put_i64(value::<Int64Type>(values, row)),
        (DataType::Float32, _) => out.put_f32(value::<Float32Type>(values, row)),
        (DataType::Float64, _) => out.put_f64(value::<Float64Type>(values, row)),
        (DataType::Binary, _) => out.put_slice(values.as_binary::<i32>().value(row)),
        (DataType::Date32, _) => {
            out.put_i32(value::<Date32Type>(values, row).sub_checked(EPOCH_DAYS)?)
        }
        (DataType::Time64(_), _) => out.put_i64(value::<Time64MicrosecondType>(values, row)),
        (DataType::Timestamp(..), _) => {
            out.put_i64(value::<TimestampMicrosecondType>(values, row).sub_checked(EPOCH_MICROS)?);
        }
        (DataType::Interval(_), _) => {
            let interval = value::<IntervalMonthDayNanoType>(values, row);
            out.put_i64(interval.nanoseconds / 1000);
            out.put_i32(interval.days);
            out.put_i32(interval.months);
        }
        (_, Kind::Array(element)) => {
            let elements = values.as_list::<i32>().value(row);
            let (length, has_nulls) = (elements.len() as i32, elements.null_count() > 0);
            let header = [length.min(1), has_nulls.into(), element.oid() as i32, length, 1];
            header[..if length > 0 { 5 } else { 3 }].iter().for_each(|word| out.put_i32(*word));
            (0..elements.len())
                .try_for_each(|at| write_field(element, &elements, at, Format::Binary, out))?;
        }
        _ if *kind == Type::NUMERIC => write_numeric(values.as_string::<i32>().value(row), out),
        _ => out.put_slice(values.as_string::<i32>().value(row).as_bytes()),
    }
    Ok(())
}

/// Digits in base 10,000, aligned at the decimal point.
fn write_numeric(text: &str, out: &mut BytesMut) {
    let unsigned = text.trim_start_matches('-');
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let (before, after) = (whole.len().next_multiple_of(4), fraction.len().next_multiple_of(4));
    let padded = format!("{whole:0>before$}{fraction:0<after$}");
    let sign = if text.starts_with('-') { 0x4000 } else { 0 };
    for word in [padded.len() / 4, before / 4 - 1, sign, fraction.len()] {
        out.put_u16(word as u16);
    }
    for group in padded.as_bytes().chunks(4) {
        out.put_u16(group.iter().fold(0, |number, digit| number * 10 + u16::from(digit - b'0')));
    }
}
