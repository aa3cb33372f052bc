//! Single values in metadata: column bounds and partition values.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Int32Array, Int64Array, StringArray,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use parquet::file::statistics::Statistics;
use serde::{Deserialize, Serialize};

use crate::shape::Kind;

/// Booleans, dates, times and decimals are their underlying integer. Floats have no bounds here,
/// since NaN escapes them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Scalar {
    #[serde(rename = "n")]
    Number(i128),
    #[serde(rename = "s")]
    Text(String),
}

impl Scalar {
    pub(crate) fn at(array: &dyn Array, row: usize) -> Option<Self> {
        if array.is_null(row) {
            return None;
        }
        Some(match array.data_type() {
            DataType::Utf8 => Self::Text(array.as_string::<i32>().value(row).into()),
            DataType::Decimal128(..) => {
                Self::Number(array.as_primitive::<Decimal128Type>().value(row))
            }
            _ => {
                let long = cast(&array.slice(row, 1), &DataType::Int64).ok()?;
                Self::Number(long.as_primitive::<Int64Type>().value(0).into())
            }
        })
    }

    /// Parquet rounds a shortened maximum up, so these bounds hold.
    pub(crate) fn bounds(statistics: &Statistics, kind: &Kind) -> Option<(Self, Self)> {
        fn both<T>(
            statistics: &parquet::file::statistics::ValueStatistics<T>,
            scalar: impl Fn(&T) -> Option<Scalar>,
        ) -> Option<(Scalar, Scalar)> {
            Some((scalar(statistics.min_opt()?)?, scalar(statistics.max_opt()?)?))
        }
        match (statistics, kind) {
            (Statistics::Boolean(values), _) => both(values, |v| Some(Self::Number((*v).into()))),
            (Statistics::Int32(values), _) => both(values, |v| Some(Self::Number((*v).into()))),
            (Statistics::Int64(values), _) => both(values, |v| Some(Self::Number((*v).into()))),
            (Statistics::ByteArray(values), Kind::String) => {
                both(values, |text| Some(Self::Text(text.as_utf8().ok()?.into())))
            }
            (Statistics::FixedLenByteArray(values), Kind::Decimal(..)) => both(values, |bytes| {
                let (first, rest) = bytes.data().split_first()?;
                let shift = |number: i128, byte: &u8| number << 8 | i128::from(*byte);
                Some(Self::Number(rest.iter().fold(i128::from(*first as i8), shift)))
            }),
            _ => None,
        }
    }

    pub(crate) fn to_array(&self, kind: &Kind) -> Option<ArrayRef> {
        let array: ArrayRef = match (self, kind) {
            (Self::Text(text), _) => Arc::new(StringArray::from(vec![text.as_str()])),
            (Self::Number(n), Kind::Boolean) => Arc::new(BooleanArray::from(vec![*n != 0])),
            (Self::Number(n), Kind::Int | Kind::Date) => {
                Arc::new(Int32Array::from(vec![*n as i32]))
            }
            (Self::Number(n), Kind::Decimal(..)) => {
                Arc::new(Decimal128Array::from(vec![*n]).with_data_type(kind.arrow(false)))
            }
            (Self::Number(n), _) => Arc::new(Int64Array::from(vec![*n as i64])),
        };
        cast(&array, &kind.arrow(false)).ok()
    }

    /// Iceberg's binary form of a single value.
    pub(crate) fn to_bytes(&self, kind: &Kind) -> Vec<u8> {
        match (self, kind) {
            (Self::Text(text), _) => text.clone().into_bytes(),
            (Self::Number(n), Kind::Boolean) => vec![*n as u8],
            (Self::Number(n), Kind::Int | Kind::Date) => (*n as i32).to_le_bytes().into(),
            (Self::Number(n), Kind::Decimal(..)) => shortest_big_endian(*n),
            (Self::Number(n), _) => (*n as i64).to_le_bytes().into(),
        }
    }
}

pub(crate) fn shortest_big_endian(number: i128) -> Vec<u8> {
    let sign_bits = if number < 0 { number.leading_ones() } else { number.leading_zeros() };
    number.to_be_bytes()[(sign_bits as usize - 1) / 8..].into()
}
