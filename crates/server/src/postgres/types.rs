//! The Postgres type that each Arrow type is served as.

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use postgres_types::Type;

/// Each type with that of its arrays, and the name that SQL gives it.
pub(super) static TYPES: [(Type, Type, &str); 16] = [
    (Type::BOOL, Type::BOOL_ARRAY, "boolean"),
    (Type::BYTEA, Type::BYTEA_ARRAY, "bytea"),
    (Type::INT2, Type::INT2_ARRAY, "smallint"),
    (Type::INT4, Type::INT4_ARRAY, "integer"),
    (Type::INT8, Type::INT8_ARRAY, "bigint"),
    (Type::FLOAT4, Type::FLOAT4_ARRAY, "real"),
    (Type::FLOAT8, Type::FLOAT8_ARRAY, "double precision"),
    (Type::NUMERIC, Type::NUMERIC_ARRAY, "numeric"),
    (Type::TEXT, Type::TEXT_ARRAY, "text"),
    (Type::VARCHAR, Type::VARCHAR_ARRAY, "character varying"),
    (Type::JSON, Type::JSON_ARRAY, "json"),
    (Type::DATE, Type::DATE_ARRAY, "date"),
    (Type::TIME, Type::TIME_ARRAY, "time without time zone"),
    (Type::TIMESTAMP, Type::TIMESTAMP_ARRAY, "timestamp without time zone"),
    (Type::TIMESTAMPTZ, Type::TIMESTAMPTZ_ARRAY, "timestamp with time zone"),
    (Type::INTERVAL, Type::INTERVAL_ARRAY, "interval"),
];

/// The Postgres type, and the Arrow type that values are cast to before they are written.
pub(super) fn served_as(data_type: &DataType) -> (Type, DataType) {
    use DataType::*;
    let micros = TimeUnit::Microsecond;
    match data_type {
        Boolean => (Type::BOOL, Boolean),
        Int8 | Int16 | UInt8 => (Type::INT2, Int16),
        Int32 | UInt16 => (Type::INT4, Int32),
        // Unsigned results are counts and ranks, which clients expect as bigint.
        Int64 | UInt32 | UInt64 => (Type::INT8, Int64),
        Float16 | Float32 => (Type::FLOAT4, Float32),
        Float64 => (Type::FLOAT8, Float64),
        Decimal32(..) | Decimal64(..) | Decimal128(..) | Decimal256(..) => (Type::NUMERIC, Utf8),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => (Type::BYTEA, Binary),
        Date32 | Date64 => (Type::DATE, Date32),
        Time32(_) | Time64(_) => (Type::TIME, Time64(micros)),
        Timestamp(_, None) => (Type::TIMESTAMP, Timestamp(micros, None)),
        Timestamp(_, zone) => (Type::TIMESTAMPTZ, Timestamp(micros, zone.clone())),
        Interval(_) | Duration(_) => (Type::INTERVAL, Interval(IntervalUnit::MonthDayNano)),
        Dictionary(_, values) => served_as(values),
        List(element) | LargeList(element) | FixedSizeList(element, _)
            if !element.data_type().is_nested() =>
        {
            let (element, written) = served_as(element.data_type());
            let array = TYPES.iter().find(|(scalar, ..)| *scalar == element);
            (
                array.map_or(Type::TEXT_ARRAY, |entry| entry.1.clone()),
                DataType::new_list(written, true),
            )
        }
        nested if nested.is_nested() => (Type::JSON, nested.clone()),
        _ => (Type::TEXT, Utf8),
    }
}

/// What Postgres calls `atttypmod`: a decimal's precision and scale.
pub(super) fn modifier(data_type: &DataType) -> i32 {
    match data_type {
        DataType::Decimal128(precision, scale @ 0..) => {
            (i32::from(*precision) << 16 | i32::from(*scale)) + 4
        }
        _ => -1,
    }
}

/// Such as `numeric(12,2)` or `text[]`.
pub(super) fn type_name(oid: u32, modifier: i32) -> Option<String> {
    let (scalar, _, name) = TYPES.iter().find(|(a, b, _)| [a.oid(), b.oid()].contains(&oid))?;
    Some(match modifier.checked_sub(4) {
        _ if scalar.oid() != oid => format!("{name}[]"),
        Some(digits @ 0..) => format!("{name}({},{})", digits >> 16, digits & 0xffff),
        _ => name.to_string(),
    })
}

/// Binary dates and times count from 2000-01-01.
pub(super) const EPOCH_DAYS: i32 = 10_957;
pub(super) const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * 86_400_000_000;
pub(super) const FAR: &str = "a date or time is out of range";
