//! Parquet input, brought to the types that tables have.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use arrow::array::{
    Array, ArrayRef, AsArray, ListArray, MapArray, RecordBatch, RecordBatchOptions, StructArray,
    make_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    DataType, Field, FieldRef, Fields, Schema, TimeUnit, TimestampMicrosecondType,
    TimestampNanosecondType,
};
use lakefeed_project::ColumnType;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::basic::Type;
use parquet::file::reader::ChunkReader;

use crate::column::Summary;
use crate::infer::MOST_FIELDS;
use crate::shape::{Kind, Node, UTC, map_type};
use crate::{ColumnNames, Decoded, TableDecoder, common_type, widen_array};

const BATCH_BYTES: u64 = 8 << 20;
const MOST_BATCH_ROWS: u64 = 65_536;

/// The file's batches as it stores them, for [`TableDecoder::parquet`].
pub fn read_parquet<R: ChunkReader + 'static>(
    file: R,
) -> Result<impl Iterator<Item = Result<RecordBatch>>> {
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    let mut found = ArrowReaderMetadata::load(&file, options)?;
    // Read as nanoseconds, which is the default, INT96 wraps around beyond the year 2262.
    let leaves = found.parquet_schema().columns();
    if leaves.iter().any(|leaf| leaf.physical_type() == Type::INT96) {
        let mut is_int96 = leaves.iter().map(|leaf| leaf.physical_type() == Type::INT96);
        let fields = found.schema().fields().iter().map(|it| in_micros(it, &mut is_int96));
        let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        let options = ArrowReaderOptions::new().with_schema(schema);
        found = ArrowReaderMetadata::try_new(found.metadata().clone(), options)?;
    }
    let groups = found.metadata().row_groups().iter();
    let row_bytes = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max();
    let rows = (BATCH_BYTES / row_bytes.unwrap_or(1).max(1) as u64).clamp(1, MOST_BATCH_ROWS);
    let empty = RecordBatch::new_empty(found.schema().clone());
    let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, found);
    let mut batches = builder.with_batch_size(rows as usize).build()?.peekable();
    let only_columns = batches.peek().is_none().then_some(Ok(empty));
    Ok(batches.map(|batch| Ok(batch?)).chain(only_columns))
}

fn in_micros(field: &FieldRef, is_int96: &mut impl Iterator<Item = bool>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::List(inner) => DataType::List(in_micros(inner, is_int96)),
        DataType::Map(inner, sorted) => DataType::Map(in_micros(inner, is_int96), *sorted),
        DataType::Struct(inner) => {
            DataType::Struct(inner.iter().map(|field| in_micros(field, is_int96)).collect())
        }
        _ if is_int96.next() == Some(true) => DataType::Timestamp(TimeUnit::Microsecond, None),
        other => other.clone(),
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}

impl TableDecoder {
    /// A batch that does not fit is an error, and leaves the shape as it was.
    pub fn parquet(&mut self, batch: &RecordBatch) -> Result<Decoded> {
        ensure!(batch.num_columns() <= MOST_FIELDS, "the file has over {MOST_FIELDS} columns");
        let (before, mut root) = (self.root.fields(), self.root.clone());
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for (field, array) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let index = root.bind(field.name());
            let column = &mut root.children[index];
            let array = (self.conform(column, array))
                .with_context(|| format!("field `{}`", field.name()))?;
            if let Some(array) = array {
                fields.push(Field::new(&column.name, array.data_type().clone(), true));
                arrays.push(array);
            }
        }
        self.root = root;
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        let schema = Arc::new(Schema::new(fields));
        let batch = RecordBatch::try_new_with_options(schema, arrays, &options)?;
        Ok(Decoded { outputs: self.outputs(&before, vec![batch]), rejects: Vec::new() })
    }

    fn conform(&self, column: &mut Node, array: &ArrayRef) -> Result<Option<ArrayRef>> {
        let has_values = array.logical_null_count() < array.len();
        if *array.data_type() == DataType::Null || (!has_values && column.kind != Kind::Unknown) {
            return Ok(None);
        }
        let array = plain(array)?;
        let declared = self.options.columns.get(&column.name).map(|declared| &declared.0);
        if let Some(declared) = declared {
            return exactly(&array, declared).map(Some);
        }
        let common = Self::meet(column, array.data_type()).map_err(|reason| anyhow!(reason))?;
        column.become_like(&Node::declared(&common));
        release(column, has_values);
        Ok(Some(widen_array(&array, &column.data_type().unwrap_or(common))?))
    }
}

/// Lets later JSON or CSV widen the column, within what its type alone proves to be safe.
fn release(node: &mut Node, has_values: bool) {
    let whole_digits = match node.kind {
        Kind::Int32 => 10,
        Kind::Int64 => 19,
        Kind::Decimal(digits, scale) => digits - scale,
        _ => 0,
    };
    (node.fixed, node.spelling) = Default::default();
    node.settle(&Summary { has_values, whole_digits, children: Vec::new() });
    node.children.iter_mut().for_each(|child| release(child, has_values));
}

fn cast(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(cast_with_options(array, to, &CastOptions { safe: false, ..Default::default() })?)
}

/// Casts to a declared type, unless that would round or cut a value, or guess what it means.
fn exactly(array: &ArrayRef, declared: &DataType) -> Result<ArrayRef> {
    let from = array.data_type();
    let (found, wanted) = (ColumnType(from.clone()), ColumnType(declared.clone()));
    let kind = |of: &DataType| (of.is_numeric(), of.is_temporal(), *of == DataType::Boolean);
    let is_written_time = *from == DataType::Utf8 && declared.is_temporal();
    let is_alike = kind(from) == kind(declared) || *declared == DataType::Utf8 || is_written_time;
    ensure!(is_alike, "expected {wanted}, found {found}");
    let changed = widen_array(array, declared)?;
    let is_safe = common_type(from, declared).as_ref() == Some(declared)
        || is_written_time
        || declared.is_floating();
    let survives = is_safe || widen_array(&changed, from)?.as_ref() == array.as_ref();
    ensure!(survives, "{wanted} would change some values of this {found}");
    Ok(changed)
}

/// The same values in the nearest type that a table can have. Nanoseconds are dropped.
fn plain(array: &ArrayRef) -> Result<ArrayRef> {
    use DataType::*;
    let nulls = array.nulls().cloned();
    let to = match array.data_type() {
        Int8 | Int16 | UInt8 | UInt16 => Int32,
        UInt32 | Duration(_) => Int64,
        UInt64 => Decimal128(20, 0),
        Float16 => Float32,
        Decimal32(digits, scale) | Decimal64(digits, scale) => Decimal128(*digits, *scale),
        Decimal256(digits @ ..=38, scale) => Decimal128(*digits, *scale),
        Null | Decimal256(..) | Interval(_) | LargeUtf8 | Utf8View => Utf8,
        FixedSizeBinary(_) | LargeBinary | BinaryView => Binary,
        Date64 => Date32,
        Time32(_) | Time64(_) => Time64(TimeUnit::Microsecond),
        Timestamp(unit, zone) => return timestamps(array, *unit, zone.is_some()),
        List(_) => {
            let list = array.as_list::<i32>();
            let values = plain(list.values())?;
            let element = Arc::new(Field::new("element", values.data_type().clone(), true));
            return Ok(Arc::new(ListArray::try_new(
                element,
                list.offsets().clone(),
                values,
                nulls,
            )?));
        }
        Struct(fields) => {
            let arrays =
                array.as_struct().columns().iter().map(plain).collect::<Result<Vec<_>>>()?;
            let mut names = ColumnNames::default();
            let fields = fields.iter().zip(&arrays).map(|(field, array)| {
                Field::new(names.column(field.name()), array.data_type().clone(), true)
            });
            return Ok(Arc::new(StructArray::try_new(fields.collect(), arrays, nulls)?));
        }
        Map(..) => {
            let map = array.as_map();
            let (keys, values) = (plain(map.keys())?, plain(map.values())?);
            let data_type = map_type(keys.data_type().clone(), values.data_type().clone());
            let Map(entry, _) = data_type else { unreachable!("a map's type") };
            let Struct(pair) = entry.data_type().clone() else { unreachable!("a map's entry") };
            let entries = StructArray::try_new(pair, vec![keys, values], None)?;
            let offsets = map.offsets().clone();
            return Ok(Arc::new(MapArray::try_new(entry, offsets, entries, nulls, false)?));
        }
        _ => return Ok(array.clone()),
    };
    cast(array, &to)
}

fn timestamps(array: &ArrayRef, unit: TimeUnit, zoned: bool) -> Result<ArrayRef> {
    let relabel = |array: &dyn Array, data_type: DataType| -> Result<ArrayRef> {
        Ok(make_array(array.to_data().into_builder().data_type(data_type).build()?))
    };
    let naive = relabel(array, DataType::Timestamp(unit, None))?;
    let micros: ArrayRef = match naive.as_primitive_opt::<TimestampNanosecondType>() {
        Some(nanos) => {
            Arc::new(nanos.unary::<_, TimestampMicrosecondType>(|it| it.div_euclid(1000)))
        }
        None => cast(&naive, &DataType::Timestamp(TimeUnit::Microsecond, None))?,
    };
    relabel(&micros, DataType::Timestamp(TimeUnit::Microsecond, zoned.then(|| UTC.into())))
}
