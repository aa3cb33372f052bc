//! A column that rises with each change, by which `mode: cursor` finds the changed rows.

use arrow::array::{Array, AsArray};
use arrow::compute::{cast, max};
use arrow::datatypes::{DataType, Int64Type};
use chrono::{DateTime, Utc};
use lakefeed_formats::column_name;
use lakefeed_project::Overlap;

use crate::driver::Since;
use crate::rows::Batch;
use crate::selection::Options;
use crate::table::{Obstacle, Shape};
use crate::text::DAY_MICROS;

const DEFAULT_OVERLAP_COUNT: i64 = 1000;
const DEFAULT_OVERLAP_MICROS: i64 = 5 * 60 * 1_000_000;
const HOUR_MICROS: i64 = DAY_MICROS / 24;

/// Its values are integers, or microseconds since 1970 for dates and times.
pub struct Cursor {
    index: usize,
    column: String,
    data_type: DataType,
    overlap: i64,
}

impl Cursor {
    pub fn new(shape: &Shape, options: &Options) -> Result<Self, Obstacle> {
        let refuse = |reason: String| {
            Obstacle::new(reason, "set `cursor` to an integer, date or timestamp column that rises")
        };
        let name = options.entry.cursor.as_ref();
        let name = name.ok_or_else(|| refuse("`mode: cursor` needs a cursor".into()))?;
        let index = shape.columns.iter().position(|c| column_name(&c.name) == column_name(name));
        let index = index.ok_or_else(|| refuse(format!("there is no column {name}")))?;
        let column = &shape.columns[index];
        let counts = match column.data_type {
            DataType::Int32 | DataType::Int64 | DataType::Decimal128(_, 0) => true,
            DataType::Date32 | DataType::Timestamp(..) => false,
            ref other => return Err(refuse(format!("{name} has the type {other}"))),
        };
        let overlap = match (counts, options.entry.overlap) {
            (true, None) => DEFAULT_OVERLAP_COUNT,
            (false, None) => DEFAULT_OVERLAP_MICROS,
            (true, Some(Overlap::Count(count))) => count.into(),
            (false, Some(Overlap::Time(period))) => period.0.as_micros() as i64,
            _ => {
                return Err(Obstacle::new(
                    format!("`overlap` does not suit the type of {name}"),
                    "give an integer cursor a count such as 1000, and others a time such as 5m",
                ));
            }
        };
        Ok(Self {
            index,
            column: column.name.clone(),
            data_type: column.data_type.clone(),
            overlap,
        })
    }

    /// The highest value that it is safe to go on from after this batch.
    pub fn highest(&self, batch: &Batch) -> Option<i64> {
        let values = cast(&batch.columns[self.index], &DataType::Int64).ok()?;
        let highest = max(values.as_primitive::<Int64Type>())?;
        // One row dated in the future must not hide all the changes until then.
        let now = Utc::now().timestamp_micros();
        let by_wall_clock = |micros: i64| match micros > now + 14 * HOUR_MICROS {
            true => now - 12 * HOUR_MICROS,
            false => micros,
        };
        Some(match batch.columns[self.index].data_type() {
            DataType::Timestamp(_, Some(_)) => highest.min(now),
            DataType::Timestamp(_, None) => by_wall_clock(highest),
            DataType::Date32 => by_wall_clock(highest * DAY_MICROS),
            _ => highest,
        })
    }

    /// What to read when all up to `highest` has been read before.
    pub fn since(&self, highest: i64) -> Option<Since> {
        let from = highest.checked_sub(self.overlap)?;
        let format =
            |pattern| Some(DateTime::from_timestamp_micros(from)?.format(pattern).to_string());
        let value = match self.data_type {
            DataType::Timestamp(..) => format("%Y-%m-%d %H:%M:%S%.6f")?,
            DataType::Date32 => format("%Y-%m-%d")?,
            DataType::Int32 => i32::try_from(from).ok()?.to_string(),
            _ => from.to_string(),
        };
        Some(Since { column: self.column.clone(), value })
    }
}
