//! A table's rows into data files, by partition and in order.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{concat, interleave_record_batch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use arrow::row::{RowConverter, Rows, SortField};
use parquet::file::metadata::ParquetMetaData;
use rayon::prelude::*;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use crate::conform::{batch_of, conform_batch, row_bytes};
use crate::data_file::{ColumnMeta, DataFile, FileMeta, ROW_ID_FIELD};
use crate::encode::encode;
use crate::scalar::Scalar;
use crate::shape::{Shape, with_field_id};
use crate::table::{ROW_ID, Table};

const GROUP_ROWS: usize = 128 << 10;
const GROUP_BYTES: usize = 64 << 20;

/// The rows of one file. The last column of each batch is the row id.
struct Piece {
    partition: Vec<Option<Scalar>>,
    batches: Vec<RecordBatch>,
}

/// Writes the table's live rows as `shape` has them, with their ids.
pub(crate) fn write_files(table: &Table, shape: &Shape) -> Result<Vec<Arc<DataFile>>> {
    let columns = [table.all_columns(), vec![ROW_ID]].concat();
    let id_field = Field::new(row_id_name(shape), DataType::UInt64, false);
    let schema = |with_ids: bool, id_field: Field| {
        let fields = shape.columns.iter().map(|column| column.arrow(with_ids));
        Arc::new(Schema::new(fields.chain([id_field]).collect::<Vec<_>>()))
    };
    let plain = schema(false, id_field.clone());
    let stored = schema(true, with_field_id(id_field, ROW_ID_FIELD));
    let reshape = |batch: Result<RecordBatch>| {
        let mut batch = batch?;
        let ids = batch.remove_column(batch.num_columns() - 1);
        let rows = conform_batch(&batch, shape.schema())?;
        batch_of(plain.clone(), [rows.columns(), &[ids]].concat(), rows.num_rows())
    };

    let (mut files, mut batches, mut bytes) = (Vec::new(), Vec::new(), 0);
    let parts = table.parts();
    let mut waves = parts.chunks(rayon::current_num_threads() * 2).peekable();
    while let Some(wave) = waves.next() {
        let read = wave.par_iter().map(|part| part.read(&columns)?.map(reshape).collect());
        for batch in read.collect::<Result<Vec<Vec<_>>>>()?.into_iter().flatten() {
            bytes += row_bytes(&batch);
            batches.push(batch);
        }
        if !batches.is_empty() && (bytes > 2 * table.lake().draft_bytes() || waves.peek().is_none())
        {
            let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
            let group_rows = (GROUP_BYTES / bytes.div_ceil(rows)).clamp(1, GROUP_ROWS);
            let written = arrange(shape, std::mem::take(&mut batches), group_rows)?
                .into_par_iter()
                .map(|piece| write_file(table, shape, &stored, piece, group_rows));
            files.extend(written.collect::<Result<Vec<_>>>()?);
            bytes = 0;
        }
    }
    Ok(files)
}

/// A name that none of the table's columns has.
fn row_id_name(shape: &Shape) -> String {
    let mut name = String::from("_lakefeed_row_id");
    while shape.columns.iter().any(|column| column.name == name) {
        name.push('_');
    }
    name
}

fn arrange(shape: &Shape, batches: Vec<RecordBatch>, group_rows: usize) -> Result<Vec<Piece>> {
    let whole = |column: usize| {
        concat(&batches.iter().map(|batch| batch.column(column).as_ref()).collect::<Vec<_>>())
    };
    let mut partitions = Vec::new();
    for field in &shape.partitions {
        let column = shape.position_of(field.source_id).expect("partitions follow the columns");
        partitions.push(field.transform.apply(&whole(column)?)?);
    }
    let sort_by = shape.layout.sort_by.iter().filter_map(|name| shape.schema().index_of(name).ok());
    let order = sort_by.map(whole).collect::<Result<Vec<_>, _>>()?;
    let partition_at = |row| partitions.iter().map(|values| Scalar::at(values, row)).collect();

    let spots: Vec<(usize, usize)> = match partitions.is_empty() && order.is_empty() {
        true => return Ok(vec![Piece { partition: Vec::new(), batches }]),
        false => batches
            .iter()
            .enumerate()
            .flat_map(|(index, batch)| (0..batch.num_rows()).map(move |row| (index, row)))
            .collect(),
    };
    let (partition_keys, order) = (comparable(&partitions)?, comparable(&order)?);
    let mut members: BTreeMap<&[u8], Vec<usize>> = BTreeMap::new();
    for row in 0..spots.len() {
        let key = partition_keys.as_ref().map_or(&[][..], |keys| keys.row(row).data());
        members.entry(key).or_default().push(row);
    }
    if members.len() == 1 && order.is_none() {
        return Ok(vec![Piece { partition: partition_at(0), batches }]);
    }
    let sources: Vec<&RecordBatch> = batches.iter().collect();
    let piece = |(_, mut rows): (_, Vec<usize>)| {
        if let Some(order) = &order {
            rows.par_sort_by_key(|row| order.row(*row));
        }
        let gather = |rows: &[usize]| {
            interleave_record_batch(
                &sources,
                &rows.iter().map(|row| spots[*row]).collect::<Vec<_>>(),
            )
        };
        let batches = rows.par_chunks(group_rows).map(gather).collect::<Result<_, _>>()?;
        Ok(Piece { partition: partition_at(rows[0]), batches })
    };
    members.into_par_iter().map(piece).collect()
}

fn comparable(columns: &[ArrayRef]) -> Result<Option<Rows>> {
    if columns.is_empty() {
        return Ok(None);
    }
    let fields = columns.iter().map(|column| SortField::new(column.data_type().clone()));
    Ok(Some(RowConverter::new(fields.collect())?.convert_columns(columns)?))
}

/// Cuts batches into lists of exactly `group_rows` rows, but for the last.
fn into_groups(batches: &[RecordBatch], group_rows: usize) -> Vec<Vec<RecordBatch>> {
    let (mut groups, mut rows) = (Vec::<Vec<_>>::new(), 0);
    for batch in batches {
        let mut start = 0;
        while start < batch.num_rows() {
            let length = (group_rows - rows % group_rows).min(batch.num_rows() - start);
            groups.resize_with(rows / group_rows + 1, Vec::new);
            groups[rows / group_rows].push(batch.slice(start, length));
            (start, rows) = (start + length, rows + length);
        }
    }
    groups
}

fn write_file(
    table: &Table,
    shape: &Shape,
    stored: &SchemaRef,
    piece: Piece,
    group_rows: usize,
) -> Result<Arc<DataFile>> {
    let groups = into_groups(&piece.batches, group_rows);
    let leaves: Vec<usize> = shape.columns.iter().map(|c| c.kind.leaves()).chain([1]).collect();
    let (bytes, footer) = encode(stored, &leaves, &groups)?;

    let ids = piece.batches.iter().map(|batch| batch.column(shape.columns.len()));
    let ids = ids.flat_map(|ids| ids.as_primitive::<UInt64Type>().values().iter().copied());
    let (first, last) =
        ids.clone().fold((u64::MAX, 0), |(min, max), id| (min.min(id), max.max(id)));
    let rows = footer.file_metadata().num_rows() as u64;
    let file = DataFile::new(FileMeta {
        path: format!("{}/data/{}.parquet", table.folder(), Uuid::new_v4().simple()),
        bytes: bytes.len() as u64,
        checksum: xxh3_64(&bytes),
        rows,
        group_rows: group_rows as u64,
        ids: first..last + 1,
        consecutive: last + 1 - first == rows && ids.is_sorted(),
        partition: piece.partition,
        columns: column_metadata(shape, &leaves, &footer),
    });

    let hot: Vec<i32> = table.identity.hot_fields.lock().iter().copied().collect();
    let warm = || {
        for (group, batches) in groups.iter().enumerate() {
            for (field, column) in hot.iter().filter_map(|f| Some((*f, shape.position_of(*f)?))) {
                file.keep(table.lake(), group, field, compact_copy(batches, column)?)?;
            }
        }
        anyhow::Ok(())
    };
    let (put, warmed) = rayon::join(|| table.lake().location().put(&file.meta.path, bytes), warm);
    put.and(warmed).map(|()| file)
}

/// One array that shares no buffer with the batches, which would otherwise all stay in memory.
fn compact_copy(batches: &[RecordBatch], column: usize) -> Result<ArrayRef> {
    let mut arrays: Vec<_> = batches.iter().map(|batch| batch.column(column).clone()).collect();
    // A lone array would come back from `concat` as it is.
    arrays.push(arrays[0].slice(0, 0));
    Ok(concat(&arrays.iter().map(|array| array.as_ref()).collect::<Vec<_>>())?)
}

fn column_metadata(
    shape: &Shape,
    leaves: &[usize],
    footer: &ParquetMetaData,
) -> BTreeMap<i32, ColumnMeta> {
    let describe = |index: usize| {
        let (column, leaf) = (&shape.columns[index], leaves[..index].iter().sum());
        let (mut nulls, mut bounds) = (0, Vec::new());
        for group in footer.row_groups() {
            let statistics = group.column(leaf).statistics()?;
            let group_nulls = statistics.null_count_opt()?;
            nulls += group_nulls;
            if group_nulls < group.num_rows() as u64 {
                bounds.push(Scalar::bounds(statistics, &column.kind));
            }
        }
        let bounds = bounds
            .into_iter()
            .collect::<Option<Vec<_>>>()
            .and_then(|bounds| bounds.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))));
        Some((column.id, ColumnMeta { nulls, bounds }))
    };
    (0..shape.columns.len())
        .filter(|index| !shape.schema().field(*index).data_type().is_nested())
        .filter_map(describe)
        .collect()
}
