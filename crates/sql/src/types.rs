//! The mapping between the lake's few types and the many that SQL can produce.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use arrow::error::ArrowError;

pub(crate) const UTC: &str = "+00:00";

/// Rebuilds a type with `leaf` applied to each type in it that is not nested.
fn map_leaves(
    data_type: &DataType,
    leaf: &dyn Fn(&DataType) -> Option<DataType>,
) -> Option<DataType> {
    let child = |name: &str, field: &Field| {
        Some(Field::new(name, map_leaves(field.data_type(), leaf)?, true))
    };
    Some(match data_type {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item)
        | DataType::FixedSizeList(item, _) => DataType::List(child("element", item)?.into()),
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|f| child(f.name(), f)).collect::<Option<_>>()?)
        }
        DataType::Map(entries, _) => {
            let DataType::Struct(pair) = entries.data_type() else { return None };
            let key = child("key", &pair[0])?.with_nullable(false);
            let pair = DataType::Struct(Fields::from(vec![key, child("value", &pair[1])?]));
            DataType::Map(Field::new("key_value", pair, false).into(), false)
        }
        DataType::Dictionary(_, values) => map_leaves(values, leaf)?,
        DataType::RunEndEncoded(_, values) => map_leaves(values.data_type(), leaf)?,
        other => leaf(other)?,
    })
}

/// The lake type that shows a value best to a reader, if there is one.
pub(crate) fn lake_type(data_type: &DataType) -> Option<DataType> {
    map_leaves(data_type, &lake_leaf)
}

fn lake_leaf(data_type: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match data_type {
        Boolean | Int32 | Int64 | Float32 | Float64 | Date32 | Utf8 | Binary => data_type.clone(),
        Int8 | Int16 | UInt8 | UInt16 => Int32,
        UInt32 | UInt64 => Int64,
        Float16 => Float32,
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => {
            let digits = precision.saturating_add((*scale).min(0).unsigned_abs());
            Decimal128(digits.min(38), (*scale).clamp(0, 38))
        }
        Date64 => Date32,
        Time32(_) | Time64(_) => Time64(TimeUnit::Microsecond),
        Timestamp(_, zone) => Timestamp(TimeUnit::Microsecond, zone.as_ref().map(|_| UTC.into())),
        Null | LargeUtf8 | Utf8View | Interval(_) | Duration(_) => Utf8,
        LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
        _ => return None,
    })
}

/// A lake type from which [`convert`] restores the value exactly, if there is one.
pub(crate) fn state_type(data_type: &DataType) -> Option<DataType> {
    use DataType::*;
    map_leaves(data_type, &|leaf| match leaf {
        Timestamp(TimeUnit::Nanosecond, _) | Time64(_) | Duration(_) | Date64 => Some(Int64),
        Time32(_) => Some(Int32),
        UInt64 => Some(Decimal128(20, 0)),
        Interval(_) | Decimal256(..) => None,
        other => lake_leaf(other),
    })
}

/// A table as SQL sees it: instants are in the project's time zone, which decides their date.
pub(crate) fn sql_schema(stored: &Schema, zone: &Arc<str>) -> SchemaRef {
    let in_zone = |leaf: &DataType| match leaf {
        DataType::Timestamp(unit, Some(_)) => Some(DataType::Timestamp(*unit, Some(zone.clone()))),
        other => Some(other.clone()),
    };
    schema_of(stored.fields().iter().map(|field| {
        let data_type = map_leaves(field.data_type(), &in_zone);
        (field.name(), data_type.unwrap_or_else(|| field.data_type().clone()))
    }))
}

/// A schema of nullable fields without metadata.
pub(crate) fn schema_of<N: Into<String>>(
    columns: impl IntoIterator<Item = (N, DataType)>,
) -> SchemaRef {
    let field = |(name, data_type): (N, DataType)| Field::new(name, data_type, true);
    Arc::new(Schema::new(columns.into_iter().map(field).collect::<Fields>()))
}

/// Casts, and fails on a value that does not fit.
pub(crate) fn convert(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    match to {
        _ if array.data_type() == to => Ok(array.clone()),
        DataType::Null => Ok(new_null_array(to, array.len())),
        _ => cast_with_options(array, to, &CastOptions { safe: false, ..Default::default() }),
    }
}

/// Makes a batch of `schema` from columns in its order, converting those of another type.
pub(crate) fn assemble(
    schema: &SchemaRef,
    columns: &[ArrayRef],
    rows: usize,
) -> Result<RecordBatch, ArrowError> {
    let converted = columns.iter().zip(schema.fields()).map(|(c, f)| convert(c, f.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(
        schema.clone(),
        converted.collect::<Result<_, _>>()?,
        &options,
    )
}

/// Gives a batch another schema with the same columns in the same order.
pub fn conform(schema: &SchemaRef, batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    assemble(schema, batch.columns(), batch.num_rows())
}
