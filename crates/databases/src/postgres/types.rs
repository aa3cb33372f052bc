//! PostgreSQL's types in the lake. The log carries values as text, and the copy in binary.

use anyhow::{Context, Result, ensure};
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, TimeUnit};
use postgres_protocol::escape::escape_identifier;

use super::wire::Fields;
use crate::column::{ColumnBuilder, instant_type};
use crate::table::Column;
use crate::text::DAY_MICROS;

/// The server counts from 2000.
const EPOCH_DAYS: i64 = 10_957;
pub const EPOCH_MICROS: i64 = EPOCH_DAYS * DAY_MICROS;

const TEXT: u32 = 25;
const VARCHAR: u32 = 1043;

/// How a value looks in a binary `COPY`.
#[derive(Clone, Copy, PartialEq)]
pub enum Binary {
    Bool,
    Int2,
    Int4,
    Int8,
    Oid,
    Float4,
    Float8,
    Numeric {
        scale: i8,
    },
    Date,
    Time,
    Timestamp,
    Uuid,
    Jsonb,
    Bytes,
    /// The copy asks for the value's text.
    Printed,
}

/// The one mapping. A type that is not listed is stored as the text that the server prints.
fn map_type(oid: u32, decimal: Option<(u8, i8)>) -> (DataType, Binary) {
    match (oid, decimal) {
        (16, _) => (DataType::Boolean, Binary::Bool),
        (21, _) => (DataType::Int32, Binary::Int2),
        (23, _) => (DataType::Int32, Binary::Int4),
        (20, _) => (DataType::Int64, Binary::Int8),
        (26, _) => (DataType::Int64, Binary::Oid),
        (700, _) => (DataType::Float32, Binary::Float4),
        (701, _) => (DataType::Float64, Binary::Float8),
        (1700, Some((digits, scale))) => {
            (DataType::Decimal128(digits, scale), Binary::Numeric { scale })
        }
        (1082, _) => (DataType::Date32, Binary::Date),
        (1083, _) => (DataType::Time64(TimeUnit::Microsecond), Binary::Time),
        (1114, _) => (DataType::Timestamp(TimeUnit::Microsecond, None), Binary::Timestamp),
        (1184, _) => (instant_type(), Binary::Timestamp),
        (17, _) => (DataType::Binary, Binary::Bytes),
        (2950, _) => (DataType::Utf8, Binary::Uuid),
        (3802, _) => (DataType::Utf8, Binary::Jsonb),
        // text, name, json and char(n)
        (TEXT | 19 | 114 | 1042, _) => (DataType::Utf8, Binary::Bytes),
        _ => (DataType::Utf8, Binary::Printed),
    }
}

/// The precision and scale in a `numeric`'s modifier, if a lake decimal can have them.
fn decimal_of(modifier: i32) -> Option<(u8, i8)> {
    let packed = u32::try_from(modifier.checked_sub(4)?).ok()?;
    let (precision, scale) = (packed >> 16, packed & 0xffff);
    (precision <= DECIMAL128_MAX_PRECISION.into() && scale <= precision)
        .then_some((precision as u8, scale as i8))
}

/// `oid` is not a domain's.
pub fn column(name: String, oid: u32, modifier: i32, id: Option<i32>) -> Column {
    // Changing between these two alters no value.
    let oid = if oid == VARCHAR { TEXT } else { oid };
    Column { name, data_type: map_type(oid, decimal_of(modifier)).0, encoding: oid.to_string(), id }
}

impl Binary {
    pub fn of(column: &Column) -> Self {
        let decimal = match column.data_type {
            DataType::Decimal128(precision, scale) => Some((precision, scale)),
            _ => None,
        };
        map_type(column.encoding.parse().unwrap_or_default(), decimal).1
    }

    /// What to select for a column.
    pub fn expression(column: &Column) -> String {
        let name = escape_identifier(&column.name);
        match Self::of(column) {
            // A cast to text would differ from the log for some types, and `IS NULL` looks inside
            // a composite value.
            Self::Printed => format!("CASE WHEN num_nulls({name}) = 0 THEN concat({name}) END"),
            _ => name,
        }
    }

    #[inline]
    pub fn read(self, value: &[u8], column: &mut ColumnBuilder) -> Result<()> {
        let mut fields = Fields(value);
        match self {
            Self::Bool => column.int(fields.u8()?.into()),
            Self::Int2 => column.int(fields.i16()?.into()),
            Self::Int4 => column.int(fields.i32()?.into()),
            Self::Int8 => column.int(fields.i64()?),
            Self::Oid => column.int(fields.u32()?.into()),
            Self::Float4 => column.float(plain_nan(f32::from_bits(fields.u32()?).into())),
            Self::Float8 => column.float(plain_nan(f64::from_bits(fields.u64()?))),
            Self::Numeric { scale } => column.fit(numeric(fields, scale)?, ColumnBuilder::decimal),
            Self::Date => column.date(i64::from(fields.i32()?) + EPOCH_DAYS),
            Self::Time => column.time(fields.i64()?),
            Self::Timestamp => column.timestamp(fields.i64()?.saturating_add(EPOCH_MICROS)),
            Self::Uuid => {
                let uuid = uuid::Uuid::from_slice(value)?.hyphenated();
                column.bytes(uuid.encode_lower(&mut [0; 36]).as_bytes());
            }
            Self::Jsonb => {
                ensure!(fields.u8()? == 1, "unknown version of jsonb");
                column.bytes(fields.0);
            }
            Self::Bytes | Self::Printed => column.bytes(value),
        }
        Ok(())
    }
}

/// The log's text cannot tell one NaN from another, and rows are matched by their bits.
#[inline]
fn plain_nan(value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { value }
}

/// `None` for NaN.
#[inline]
fn numeric(mut fields: Fields, scale: i8) -> Result<Option<i128>> {
    let (count, weight, sign, _) = (fields.u16()?, fields.i16()?, fields.u16()?, fields.u16()?);
    let negative = match sign {
        0 => false,
        0x4000 => true,
        _ => return Ok(None),
    };
    // Each digit is to the base 10,000. `exponent` is its power of ten in the result.
    let mut exponent = 4 * i32::from(weight) + i32::from(scale) + 4;
    let mut value = 0i128;
    for _ in 0..count {
        exponent -= 4;
        let digit = fields.u16()?;
        let (shift, digit) = match exponent {
            0.. => (10_000, digit),
            -3..0 => {
                let dropped = 10u16.pow(exponent.unsigned_abs());
                (10_000 / dropped, digit / dropped)
            }
            _ => return Ok(None),
        };
        // What saturates is beyond any precision, and is refused with its batch.
        value = value.saturating_mul(shift.into()).saturating_add(digit.into());
    }
    let value = value.saturating_mul(10i128.pow(exponent.clamp(0, 38) as u32));
    Ok(Some(if negative { -value } else { value }))
}

/// Reads a value as the server prints it.
#[inline]
pub fn read_text(value: &[u8], column: &mut ColumnBuilder) -> Result<()> {
    if !matches!(column.data_type(), DataType::Binary) {
        return column.parse(value);
    }
    let digits = value.strip_prefix(b"\\x").context("a bytea is not in hexadecimal")?;
    let nibble = |digit: u8| (digit & 0xf) + 9 * (digit >> 6);
    let bytes = digits.chunks_exact(2).map(|pair| nibble(pair[0]) << 4 | nibble(pair[1]));
    column.write(|data| data.extend(bytes));
    Ok(())
}
