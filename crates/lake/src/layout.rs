//! How a table's rows are split into partitions and ordered in files.

use std::sync::Arc;

use anyhow::{Result, bail};
use arrow::array::{Array, ArrayRef, AsArray, Date32Array, Int32Array, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Date32Type, Decimal128Type, Int32Type, Int64Type};
use chrono::{Datelike, NaiveDate};
use serde::{Deserialize, Serialize};

use crate::scalar::shortest_big_endian;
use crate::shape::{Column, Kind};

const MICROS_PER_HOUR: i64 = 3_600_000_000;

/// Entries that name a column which the table lacks take effect when it appears.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub partition_by: Vec<Partition>,
    pub sort_by: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub column: String,
    pub transform: Transform,
}

/// Iceberg's partition transforms. Those of time cut instants in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transform {
    Identity,
    Hour,
    Day,
    Month,
    Year,
    Bucket(u32),
    Truncate(u32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PartitionField {
    pub source_id: i32,
    pub transform: Transform,
    /// The type of the partition's values.
    pub kind: Kind,
}

impl Layout {
    pub(crate) fn resolve(&self, columns: &[Column]) -> Result<Vec<PartitionField>> {
        let mut fields = Vec::new();
        for Partition { column: name, transform } in &self.partition_by {
            let Some(column) = columns.iter().find(|column| column.name == *name) else { continue };
            let Some(kind) = transform.result_kind(&column.kind) else {
                let found = column.kind.arrow(false);
                bail!("cannot partition by {transform} of {name}, whose type is {found}")
            };
            fields.push(PartitionField { source_id: column.id, transform: *transform, kind });
        }
        Ok(fields)
    }
}

impl std::fmt::Display for Transform {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Bucket(count) => write!(formatter, "bucket[{count}]"),
            Self::Truncate(width) => write!(formatter, "truncate[{width}]"),
            plain => formatter.write_str(&format!("{plain:?}").to_lowercase()),
        }
    }
}

impl Transform {
    fn result_kind(self, source: &Kind) -> Option<Kind> {
        let instant = matches!(source, Kind::Timestamp | Kind::Timestamptz);
        let dated = instant || *source == Kind::Date;
        let exact = matches!(source, Kind::Int | Kind::Long | Kind::Decimal(..) | Kind::String);
        match self {
            Self::Identity if dated || exact || *source == Kind::Boolean => Some(source.clone()),
            Self::Truncate(1..) if exact => Some(source.clone()),
            Self::Bucket(1..) if dated || exact => Some(Kind::Int),
            Self::Hour if instant => Some(Kind::Int),
            Self::Day if dated => Some(Kind::Date),
            Self::Month | Self::Year if dated => Some(Kind::Int),
            _ => None,
        }
    }

    /// Each row's partition value.
    pub fn apply(self, values: &ArrayRef) -> Result<ArrayRef> {
        let longs =
            || cast(values, &DataType::Int64).map(|a| a.as_primitive::<Int64Type>().clone());
        let days = || -> Result<Date32Array> {
            Ok(match values.as_primitive_opt::<Date32Type>() {
                Some(days) => days.clone(),
                None => longs()?.unary(|micros| micros.div_euclid(24 * MICROS_PER_HOUR) as i32),
            })
        };
        let months = || -> Result<Int32Array> {
            Ok(days()?.unary_opt(|day| {
                let date = NaiveDate::from_epoch_days(day)?;
                Some((date.year() - 1970) * 12 + date.month0() as i32)
            }))
        };
        Ok(match (self, values.data_type()) {
            (Self::Identity, _) => values.clone(),
            (Self::Hour, _) => Arc::new(
                longs()?.unary::<_, Int32Type>(|micros| micros.div_euclid(MICROS_PER_HOUR) as i32),
            ),
            (Self::Day, _) => Arc::new(days()?),
            (Self::Month, _) => Arc::new(months()?),
            (Self::Year, _) => Arc::new(months()?.unary::<_, Int32Type>(|m| m.div_euclid(12))),
            (Self::Bucket(count), data_type) => {
                let bucket = |bytes: &[u8]| ((murmur3(bytes) & i32::MAX as u32) % count) as i32;
                Arc::new(match data_type {
                    DataType::Utf8 => Int32Array::from_unary(values.as_string::<i32>(), |text| {
                        bucket(text.as_bytes())
                    }),
                    DataType::Decimal128(..) => values
                        .as_primitive::<Decimal128Type>()
                        .unary(|number| bucket(&shortest_big_endian(number))),
                    _ => longs()?.unary(|number| bucket(&number.to_le_bytes())),
                })
            }
            (Self::Truncate(width), DataType::Utf8) => {
                let prefixes = values.as_string::<i32>().iter().map(|text| {
                    let text = text?;
                    Some(
                        text.char_indices().nth(width as usize).map_or(text, |(at, _)| &text[..at]),
                    )
                });
                Arc::new(prefixes.collect::<StringArray>())
            }
            (Self::Truncate(width), DataType::Decimal128(..)) => Arc::new(
                values
                    .as_primitive::<Decimal128Type>()
                    .unary::<_, Decimal128Type>(|n| n.wrapping_sub(n.rem_euclid(width.into())))
                    .with_data_type(values.data_type().clone()),
            ),
            (Self::Truncate(width), _) => Arc::new(
                longs()?.unary::<_, Int64Type>(|n| n.wrapping_sub(n.rem_euclid(width.into()))),
            ),
        })
    }
}

/// The 32-bit MurmurHash3 with seed 0, which Iceberg prescribes for buckets.
fn murmur3(bytes: &[u8]) -> u32 {
    let scramble = |block: &[u8]| {
        let word = block.iter().rev().fold(0_u32, |word, byte| word << 8 | u32::from(*byte));
        word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593)
    };
    let blocks = bytes.chunks_exact(4);
    let rest = scramble(blocks.remainder());
    let mut hash = blocks.fold(0_u32, |hash, block| {
        (hash ^ scramble(block)).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
    });
    hash ^= rest ^ bytes.len() as u32;
    hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    hash ^ hash >> 16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_are_those_of_the_iceberg_specification() {
        assert_eq!(murmur3(&34_i64.to_le_bytes()), 2_017_239_379);
        assert_eq!(murmur3(b"iceberg"), 1_210_000_089);
        assert_eq!(murmur3(&shortest_big_endian(1420)) as i32, -500_754_589);
    }
}
