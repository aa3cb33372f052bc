//! The Parquet of base files and log blocks.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, ConvertedType, Type as Physical, ZstdLevel};
use parquet::file::properties::WriterProperties;
use parquet::schema::types::{ColumnPath, SchemaDescriptor, Type, TypePtr};

use super::columns::decimal_bytes;
use super::shape::{FILE_NAME_COLUMN, KEY_COLUMN, Shape};

const BATCH_ROWS: usize = 8192;
const GROUP_ROWS: usize = 256 << 10;
const SEQUENCE_COLUMN: usize = 1;

/// Writes rows that have the columns of [`Shape::stored`].
pub(super) struct Encoder {
    writer: ArrowWriter<Vec<u8>>,
    file_name: String,
    pub rows: usize,
}

impl Encoder {
    pub(super) fn new(shape: &Shape, file_name: String) -> Result<Self> {
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_max_row_group_row_count(Some(GROUP_ROWS));
        for unique in [SEQUENCE_COLUMN, KEY_COLUMN] {
            let path = ColumnPath::from(shape.stored.field(unique).name().as_str());
            properties = properties.set_column_dictionary_enabled(path, false);
        }
        let plain = ArrowSchemaConverter::new().convert(&shape.stored)?;
        let options = ArrowWriterOptions::new()
            .with_properties(properties.build())
            .with_skip_arrow_metadata(true)
            .with_parquet_schema(SchemaDescriptor::new(as_avro_has_it(&plain.root_schema_ptr())?));
        let writer = ArrowWriter::try_new_with_options(Vec::new(), shape.stored.clone(), options)?;
        Ok(Self { writer, file_name, rows: 0 })
    }

    /// Replaces the column that names the file.
    pub(super) fn write(&mut self, rows: RecordBatch) -> Result<()> {
        let (schema, mut columns, count) = rows.into_parts();
        columns[FILE_NAME_COLUMN] = repeated(&self.file_name, count);
        self.rows += count;
        Ok(self.writer.write(&RecordBatch::try_new(schema, columns)?)?)
    }

    pub(super) fn finish(self) -> Result<Bytes> {
        Ok(self.writer.into_inner()?.into())
    }
}

pub(super) fn repeated(text: &str, count: usize) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(std::iter::repeat_n(text, count)))
}

/// Hudi takes a file's schema through Avro, whose decimals are bytes and never integers.
fn as_avro_has_it(node: &TypePtr) -> Result<TypePtr> {
    let info = node.get_basic_info();
    let node = if node.is_group() {
        let fields = node.get_fields().iter().map(as_avro_has_it).collect::<Result<_>>()?;
        let group = Type::group_type_builder(info.name())
            .with_logical_type(info.logical_type_ref().cloned())
            .with_fields(fields);
        if info.has_repetition() { group.with_repetition(info.repetition()) } else { group }
            .build()?
    } else if info.converted_type() == ConvertedType::DECIMAL {
        Type::primitive_type_builder(info.name(), Physical::FIXED_LEN_BYTE_ARRAY)
            .with_repetition(info.repetition())
            .with_logical_type(info.logical_type_ref().cloned())
            .with_length(decimal_bytes(node.get_precision() as u8))
            .with_precision(node.get_precision())
            .with_scale(node.get_scale())
            .build()?
    } else {
        return Ok(node.clone());
    };
    Ok(Arc::new(node))
}

/// One column, or else all.
pub(super) fn read(content: Bytes, column: Option<usize>) -> Result<ParquetRecordBatchReader> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(content)?;
    let columns = column.map_or_else(ProjectionMask::all, |column| {
        ProjectionMask::roots(builder.parquet_schema(), [column])
    });
    Ok(builder.with_projection(columns).with_batch_size(BATCH_ROWS).build()?)
}
