//! Arrow to Parquet, with the columns of all row groups encoded in parallel.

use std::collections::HashSet;

use anyhow::Result;
use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use bytes::Bytes;
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves,
};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::ParquetMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use rayon::prelude::*;

use crate::keys::hash_keys;
use crate::text_bounds::text_statistics;

const SAMPLE_ROWS: usize = 1024;
pub(crate) const GROUP_ROWS: usize = 128 << 10;

/// Columns on which readers can skip within a file.
#[derive(Default)]
pub(crate) struct Hints {
    /// They get bounds for each page.
    pub sorted: Vec<String>,
    /// They get bloom filters.
    pub keys: Vec<String>,
}

/// A Parquet file that grows by row groups.
pub(crate) struct Encoder {
    schema: SchemaRef,
    leaves: Vec<usize>,
    file: SerializedFileWriter<Vec<u8>>,
    factory: ArrowRowGroupWriterFactory,
}

impl Encoder {
    /// `schema` carries the field ids, and `leaves` is each field's number of Parquet columns.
    /// The sample decides which columns get a dictionary.
    pub(crate) fn new(
        schema: SchemaRef,
        leaves: Vec<usize>,
        sample: &[RecordBatch],
        hints: &Hints,
    ) -> Result<Self> {
        // Iceberg's Java readers fail on an unsigned column, even on the row id, which they hide.
        let signed = schema.fields().iter().map(|field| match field.data_type() {
            DataType::UInt64 => field.as_ref().clone().with_data_type(DataType::Int64),
            _ => field.as_ref().clone(),
        });
        let signed = Schema::new(signed.collect::<Vec<_>>());
        let options = ArrowWriterOptions::new()
            .with_parquet_schema(ArrowSchemaConverter::new().convert(&signed)?)
            .with_properties(properties(&schema, sample, hints)?)
            .with_skip_arrow_metadata(true);
        let (file, factory) =
            ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options)?
                .into_serialized_writer()?;
        Ok(Self { schema, leaves, file, factory })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.file.bytes_written()
    }

    pub(crate) fn groups(&self) -> usize {
        self.file.flushed_row_groups().len()
    }

    /// Each row group is a list of batches.
    pub(crate) fn write(&mut self, groups: &[Vec<RecordBatch>]) -> Result<()> {
        let mut tasks = Vec::new();
        for (index, batches) in groups.iter().enumerate() {
            let mut writers =
                self.factory.create_column_writers(self.groups() + index)?.into_iter();
            for (column, leaves) in self.leaves.iter().enumerate() {
                tasks.push((batches, column, writers.by_ref().take(*leaves).collect::<Vec<_>>()));
            }
        }
        let schema = &self.schema;
        let chunks = tasks.into_par_iter().with_max_len(1).map(|(batches, column, mut writers)| {
            for batch in batches {
                let leaves = compute_leaves(schema.field(column), batch.column(column))?;
                writers
                    .iter_mut()
                    .zip(&leaves)
                    .try_for_each(|(writer, leaf)| writer.write(leaf))?;
            }
            let closed = writers.into_iter().map(|writer| writer.close());
            let mut chunks = closed.collect::<parquet::errors::Result<Vec<_>>>()?;
            let chunk = &mut chunks[0].close_mut().metadata;
            if *schema.field(column).data_type() == DataType::Utf8 && chunk.statistics().is_none() {
                let statistics =
                    text_statistics(batches.iter().map(|batch| batch.column(column).as_string()));
                *chunk = chunk.clone().into_builder().set_statistics(statistics).build()?;
            }
            Ok(chunks)
        });
        let chunks: Vec<Vec<ArrowColumnChunk>> = chunks.collect::<parquet::errors::Result<_>>()?;

        let bytes: u64 = chunks.iter().flatten().map(|chunk| chunk.close().bytes_written).sum();
        self.file.inner_mut().reserve(bytes as usize + (chunks.len() << 10));
        let mut columns = chunks.into_iter();
        for _ in groups {
            let mut group = self.file.next_row_group()?;
            for chunk in columns.by_ref().take(self.leaves.len()).flatten() {
                chunk.append_to_row_group(&mut group)?;
            }
            group.close()?;
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<(Bytes, ParquetMetaData)> {
        let footer = self.file.finish()?;
        Ok((std::mem::take(self.file.inner_mut()).into(), footer))
    }
}

fn properties(
    schema: &SchemaRef,
    sample: &[RecordBatch],
    hints: &Hints,
) -> Result<WriterProperties> {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(1)?))
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_max_row_group_row_count(Some(GROUP_ROWS))
        .set_write_batch_size(4096);
    let sample = sample.iter().max_by_key(|batch| batch.num_rows()).into_iter();
    for (field, array) in schema.fields().iter().zip(sample.flat_map(RecordBatch::columns)) {
        let path = || vec![field.name().clone()].into();
        properties = match field.data_type() {
            // Only the hidden row id: older Spark readers fail on delta encodings.
            DataType::UInt64 => properties
                .set_column_dictionary_enabled(path(), false)
                .set_column_encoding(path(), Encoding::DELTA_BINARY_PACKED),
            DataType::Dictionary(..) => properties,
            nested if nested.is_nested() => properties,
            DataType::Utf8 => properties
                .set_column_dictionary_enabled(path(), repeats(array)?)
                .set_column_statistics_enabled(path(), EnabledStatistics::None),
            _ => properties.set_column_dictionary_enabled(path(), repeats(array)?),
        };
    }
    for name in &hints.sorted {
        properties = properties
            .set_column_statistics_enabled(vec![name.clone()].into(), EnabledStatistics::Page);
    }
    for name in &hints.keys {
        properties = properties.set_column_bloom_filter_fpp(vec![name.clone()].into(), 0.01);
    }
    Ok(properties.build())
}

/// Whether a dictionary would pay for the time it takes to build.
fn repeats(array: &ArrayRef) -> Result<bool> {
    let rows = array.len().min(SAMPLE_ROWS);
    let sample = array.slice((array.len() - rows) / 2, rows);
    let distinct: HashSet<u64> = hash_keys(&[sample], rows)?.into_iter().collect();
    Ok(distinct.len() * 4 <= rows * 3)
}
