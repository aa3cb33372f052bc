//! Which column types can follow each other without loss.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, FieldRef, Fields};
use arrow::error::ArrowError;

/// Any decimal of so many digits comes back from a double unchanged.
pub(crate) const DOUBLE_DIGITS: u8 = 15;

/// The narrowest type that holds every value of both types, if there is one.
///
/// Numbers never become text, and wall-clock values never become instants. Struct fields meet by
/// name, those of `stored` first.
pub fn common_type(stored: &DataType, arriving: &DataType) -> Option<DataType> {
    use DataType::{Date32, Float32, Float64, Int32, Int64, List, Map, Null, Struct, Timestamp};
    match (stored, arriving) {
        _ if stored == arriving => Some(stored.clone()),
        (Null, other) | (other, Null) => Some(other.clone()),
        (Int32, Int64) | (Int64, Int32) => Some(Int64),
        (Float32, Float64) | (Float64, Float32) => Some(Float64),
        (Float32 | Float64, exact) | (exact, Float32 | Float64) => {
            let (whole, scale) = exact_digits(exact)?;
            (whole + scale <= DOUBLE_DIGITS).then_some(Float64)
        }
        (Date32, wall_clock @ Timestamp(_, None)) | (wall_clock @ Timestamp(_, None), Date32) => {
            Some(wall_clock.clone())
        }
        (List(a), List(b)) => Some(List(common_field(a, b)?)),
        (Map(a, sorted), Map(b, _)) => Some(Map(common_field(a, b)?, *sorted)),
        (Struct(a), Struct(b)) => common_fields(a, b).map(Struct),
        _ => {
            let (a, b) = (exact_digits(stored)?, exact_digits(arriving)?);
            let (whole, scale) = (a.0.max(b.0), a.1.max(b.1));
            (whole + scale <= DECIMAL128_MAX_PRECISION)
                .then_some(DataType::Decimal128(whole + scale, scale as i8))
        }
    }
}

/// The digits before and after the point.
fn exact_digits(data_type: &DataType) -> Option<(u8, u8)> {
    match data_type {
        DataType::Int32 => Some((10, 0)),
        DataType::Int64 => Some((19, 0)),
        DataType::Decimal128(precision, scale) => {
            let scale = u8::try_from(*scale).ok()?;
            Some((precision.saturating_sub(scale), scale))
        }
        _ => None,
    }
}

fn common_field(stored: &FieldRef, arriving: &FieldRef) -> Option<FieldRef> {
    let data_type = common_type(stored.data_type(), arriving.data_type())?;
    Some(Arc::new(Field::clone(stored).with_data_type(data_type)))
}

fn common_fields(stored: &Fields, arriving: &Fields) -> Option<Fields> {
    let kept = stored.iter().map(|field| match arriving.find(field.name()) {
        Some((_, other)) => common_field(field, other),
        None => Some(field.clone()),
    });
    let added = arriving.iter().filter(|field| stored.find(field.name()).is_none());
    kept.chain(added.cloned().map(Some)).collect()
}

/// Casts to a wider type. Struct fields meet by name and those that are missing are NULL.
/// A value that does not fit is an error.
pub fn widen_array(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    if array.data_type() == to {
        return Ok(array.clone());
    }
    if array.logical_null_count() == array.len() {
        return Ok(new_null_array(to, array.len()));
    }
    let nulls = array.nulls().cloned();
    Ok(match (array.data_type(), to) {
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let from = array.as_struct();
            let columns = fields.iter().map(|field| match from.column_by_name(field.name()) {
                Some(column) => widen_array(column, field.data_type()),
                None => Ok(new_null_array(field.data_type(), array.len())),
            });
            let columns = columns.collect::<Result<_, _>>()?;
            Arc::new(StructArray::try_new(fields.clone(), columns, nulls)?)
        }
        (DataType::List(_), DataType::List(element)) => {
            let from = array.as_list::<i32>();
            let values = widen_array(from.values(), element.data_type())?;
            Arc::new(ListArray::try_new(element.clone(), from.offsets().clone(), values, nulls)?)
        }
        (DataType::Map(..), DataType::Map(entry, sorted)) => {
            let from = array.as_map();
            let entries: ArrayRef = Arc::new(from.entries().clone());
            let entries = widen_array(&entries, entry.data_type())?.as_struct().clone();
            let offsets = from.offsets().clone();
            Arc::new(MapArray::try_new(entry.clone(), offsets, entries, nulls, *sorted)?)
        }
        _ => cast_with_options(array, to, &CastOptions { safe: false, ..Default::default() })?,
    })
}

#[cfg(test)]
mod tests {
    use arrow::array::Int32Array;
    use arrow::datatypes::DataType::*;
    use arrow::datatypes::{Int64Type, TimeUnit};

    use super::*;

    fn record(fields: &[(&str, DataType)]) -> DataType {
        Struct(fields.iter().map(|(name, kind)| Field::new(*name, kind.clone(), true)).collect())
    }

    #[test]
    fn only_lossless_pairs_have_a_common_type() {
        let wall_clock = Timestamp(TimeUnit::Microsecond, None);
        let instant = Timestamp(TimeUnit::Microsecond, Some("+00:00".into()));
        let cases = [
            (Int32, Int64, Some(Int64)),
            (Int32, Float32, Some(Float64)),
            (Int64, Float64, None),
            (Int64, Decimal128(12, 2), Some(Decimal128(21, 2))),
            (Decimal128(12, 2), Decimal128(6, 4), Some(Decimal128(14, 4))),
            (Decimal128(38, 0), Decimal128(6, 1), None),
            (Decimal128(15, 2), Float64, Some(Float64)),
            (Decimal128(16, 2), Float64, None),
            (Date32, wall_clock.clone(), Some(wall_clock.clone())),
            (wall_clock, instant, None),
            (Int64, Utf8, None),
            (record(&[("a", Int64)]), record(&[("a", Utf8)]), None),
        ];
        for (a, b, expected) in cases {
            assert_eq!(common_type(&a, &b), expected, "{a} and {b}");
            assert_eq!(common_type(&b, &a), expected, "{b} and {a}");
        }
    }

    #[test]
    fn structs_gain_and_widen_fields_by_name() {
        let stored = record(&[("b", Utf8), ("a", Int64)]);
        let column: ArrayRef = Arc::new(Int32Array::from(vec![7]));
        let arriving: ArrayRef = Arc::new(StructArray::try_from(vec![("a", column)]).unwrap());
        assert_eq!(common_type(&stored, arriving.data_type()), Some(stored.clone()));
        let widened = widen_array(&arriving, &stored).unwrap();
        assert!(widened.as_struct().column(0).is_null(0));
        assert_eq!(widened.as_struct().column(1).as_primitive::<Int64Type>().value(0), 7);
    }
}
