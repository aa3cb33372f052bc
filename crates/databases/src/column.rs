//! Builds one Arrow column from the values of a copy or a log.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::{
    ArrayData, ArrayRef, BinaryArray, BooleanArray, Decimal128Array, NullBufferBuilder,
    StringArray, make_array,
};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{DataType, TimeUnit};

use crate::text;

/// Dates further than this from 1970 cannot be printed or computed with.
const MAX_DAYS: i64 = 95_000_000;

/// The type of a point in time, as opposed to a wall-clock reading.
pub fn instant_type() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into()))
}

enum Values {
    Boolean(Vec<bool>),
    Int32(Vec<i32>),
    Int64(Vec<i64>),
    Float32(Vec<f32>),
    Float64(Vec<f64>),
    Decimal(Vec<i128>),
    Bytes { offsets: Vec<i32>, data: Vec<u8> },
}

/// Each method adds one value. One that does not suit the column's type is a bug, and panics.
pub struct ColumnBuilder {
    data_type: DataType,
    values: Values,
    nulls: NullBufferBuilder,
    unfit: u64,
}

impl ColumnBuilder {
    pub fn new(data_type: &DataType) -> Self {
        let values = match data_type {
            DataType::Boolean => Values::Boolean(Vec::new()),
            DataType::Int32 | DataType::Date32 => Values::Int32(Vec::new()),
            DataType::Int64 | DataType::Time64(_) | DataType::Timestamp(..) => {
                Values::Int64(Vec::new())
            }
            DataType::Float32 => Values::Float32(Vec::new()),
            DataType::Float64 => Values::Float64(Vec::new()),
            DataType::Decimal128(..) => Values::Decimal(Vec::new()),
            DataType::Utf8 | DataType::Binary => {
                Values::Bytes { offsets: vec![0], data: Vec::new() }
            }
            other => unreachable!("no database type maps to {other}"),
        };
        Self { data_type: data_type.clone(), values, nulls: NullBufferBuilder::new(0), unfit: 0 }
    }

    pub fn data_type(&self) -> &DataType {
        &self.data_type
    }

    #[inline]
    pub fn null(&mut self) {
        match &mut self.values {
            Values::Boolean(values) => values.push(false),
            Values::Int32(values) => values.push(0),
            Values::Int64(values) => values.push(0),
            Values::Float32(values) => values.push(0.0),
            Values::Float64(values) => values.push(0.0),
            Values::Decimal(values) => values.push(0),
            Values::Bytes { offsets, data } => offsets.push(data.len() as i32),
        }
        self.nulls.append_null();
    }

    /// A value that the type cannot hold, such as a zero date. It is stored as NULL and counted.
    pub fn unfit(&mut self) {
        self.unfit += 1;
        self.null();
    }

    /// An integer, a boolean, an unscaled decimal, or microseconds since midnight.
    #[inline]
    pub fn int(&mut self, value: i64) {
        match &mut self.values {
            Values::Boolean(values) => values.push(value != 0),
            Values::Int32(values) => values.push(value as i32),
            Values::Int64(values) => values.push(value),
            Values::Decimal(values) => values.push(value.into()),
            _ => unreachable!("an integer for a {} column", self.data_type),
        }
        self.nulls.append_non_null();
    }

    /// Days since 1970.
    #[inline]
    pub fn date(&mut self, days: i64) {
        if (-MAX_DAYS..=MAX_DAYS).contains(&days) { self.int(days) } else { self.unfit() }
    }

    /// Microseconds since midnight.
    #[inline]
    pub fn time(&mut self, micros: i64) {
        if (0..text::DAY_MICROS).contains(&micros) { self.int(micros) } else { self.unfit() }
    }

    /// Microseconds since 1970.
    #[inline]
    pub fn timestamp(&mut self, micros: i64) {
        let limit = MAX_DAYS * text::DAY_MICROS;
        if (-limit..=limit).contains(&micros) { self.int(micros) } else { self.unfit() }
    }

    #[inline]
    pub fn float(&mut self, value: f64) {
        match &mut self.values {
            Values::Float32(values) => values.push(value as f32),
            Values::Float64(values) => values.push(value),
            _ => unreachable!("a float for a {} column", self.data_type),
        }
        self.nulls.append_non_null();
    }

    /// A decimal's digits at the column's scale.
    #[inline]
    pub fn decimal(&mut self, unscaled: i128) {
        let Values::Decimal(values) = &mut self.values else {
            unreachable!("a decimal for a {} column", self.data_type)
        };
        values.push(unscaled);
        self.nulls.append_non_null();
    }

    /// Binary data or UTF-8, which is validated in [`ColumnBuilder::finish`].
    #[inline]
    pub fn bytes(&mut self, value: &[u8]) {
        self.write(|data| data.extend_from_slice(value));
    }

    /// Like [`ColumnBuilder::bytes`], for a value that `append` adds to the end of a buffer.
    #[inline]
    pub fn write<T>(&mut self, append: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let Values::Bytes { offsets, data } = &mut self.values else {
            unreachable!("bytes for a {} column", self.data_type)
        };
        let outcome = append(data);
        offsets.push(data.len() as i32);
        self.nulls.append_non_null();
        outcome
    }

    /// A value as SQL servers print it. Text and binary columns take the bytes as they are.
    pub fn parse(&mut self, value: &[u8]) -> Result<()> {
        let unreadable = || format!("cannot read {:?}", String::from_utf8_lossy(value));
        match self.data_type {
            DataType::Utf8 | DataType::Binary => self.bytes(value),
            DataType::Boolean => self.int(i64::from(matches!(value, b"t" | b"1"))),
            DataType::Int32 | DataType::Int64 => {
                self.int(text::integer(value).with_context(unreadable)?);
            }
            DataType::Float32 => {
                self.float(text::float::<f32>(value).with_context(unreadable)?.into());
            }
            DataType::Float64 => self.float(text::float(value).with_context(unreadable)?),
            DataType::Decimal128(_, scale) => self.fit(text::decimal(value, scale), Self::decimal),
            DataType::Date32 => self.fit(text::date(value), Self::date),
            DataType::Time64(_) => self.fit(text::time(value), Self::time),
            DataType::Timestamp(..) => self.fit(text::timestamp(value), Self::timestamp),
            _ => bail!("no database type maps to {}", self.data_type),
        }
        Ok(())
    }

    /// Adds `value` by the method `add`, or without one an unfit value.
    #[inline]
    pub fn fit<T>(&mut self, value: Option<T>, add: impl FnOnce(&mut Self, T)) {
        match value {
            Some(value) => add(self, value),
            None => self.unfit(),
        }
    }

    pub(crate) fn size_bytes(&self) -> usize {
        match &self.values {
            Values::Boolean(values) => values.len(),
            Values::Int32(values) => size_of_val(&values[..]),
            Values::Int64(values) => size_of_val(&values[..]),
            Values::Float32(values) => size_of_val(&values[..]),
            Values::Float64(values) => size_of_val(&values[..]),
            Values::Decimal(values) => size_of_val(&values[..]),
            Values::Bytes { offsets, data } => size_of_val(&offsets[..]) + data.len(),
        }
    }

    pub(crate) fn take_unfit(&mut self) -> u64 {
        std::mem::take(&mut self.unfit)
    }

    /// Takes the values added so far.
    pub fn finish(&mut self) -> Result<ArrayRef> {
        let length = self.nulls.len();
        let nulls = self.nulls.finish();
        let buffer = match &mut self.values {
            Values::Boolean(values) => {
                return Ok(Arc::new(BooleanArray::new(values.drain(..).collect(), nulls)));
            }
            Values::Int32(values) => Buffer::from_vec(take(values)),
            Values::Int64(values) => Buffer::from_vec(take(values)),
            Values::Float32(values) => Buffer::from_vec(take(values)),
            Values::Float64(values) => Buffer::from_vec(take(values)),
            Values::Decimal(values) => {
                let decimals = Decimal128Array::new(take(values).into(), nulls);
                let decimals = decimals.with_data_type(self.data_type.clone());
                decimals.validate_decimal_precision(decimals.precision())?;
                return Ok(Arc::new(decimals));
            }
            Values::Bytes { offsets, data } => {
                ensure!(i32::try_from(data.len()).is_ok(), "a value is larger than 2 GB");
                let ends = OffsetBuffer::new(take(offsets).into());
                offsets.push(0);
                let data = Buffer::from_vec(take(data));
                return Ok(match self.data_type {
                    DataType::Utf8 => Arc::new(StringArray::try_new(ends, data, nulls)?),
                    _ => Arc::new(BinaryArray::try_new(ends, data, nulls)?),
                });
            }
        };
        let data = ArrayData::builder(self.data_type.clone()).len(length).add_buffer(buffer);
        Ok(make_array(data.nulls(nulls).build()?))
    }
}

/// Leaves room for a batch of the same size, so that the next one seldom grows by copying.
fn take<T>(values: &mut Vec<T>) -> Vec<T> {
    let room = values.len() + values.len() / 16;
    let mut taken = std::mem::replace(values, Vec::with_capacity(room));
    // Rows may stay in the tail for a minute, and are accounted for by capacity.
    if taken.capacity() > room + room / 4 {
        taken.shrink_to_fit();
    }
    taken
}
