//! One Parquet file of a table, and the row cache over it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, AsArray, new_null_array};
use arrow::datatypes::{DataType, UInt64Type};
use bytes::Bytes;
use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::file::metadata::{PageIndexPolicy, RowGroupMetaData};
use serde::{Deserialize, Serialize};

use crate::conform::conform;
use crate::lake::Lake;
use crate::positions::Positions;
use crate::scalar::Scalar;
use crate::scratch::Lease;
use crate::shape::Kind;
use crate::stretches::Stretches;

/// Outside the Iceberg schema and above any id in it, so other readers hide the column.
pub(crate) const ROW_ID_FIELD: i32 = 2_147_483_447;

/// A column to read: its field id and its type today.
pub(crate) type Wanted = (i32, DataType);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileMeta {
    /// From the lake's root.
    pub path: String,
    pub created_at: DateTime<Utc>,
    pub bytes: u64,
    /// Where the footer starts.
    pub data_bytes: u64,
    pub checksum: u64,
    pub rows: u64,
    /// The rows of each row group but the last, which may have fewer.
    pub group_rows: u64,
    /// Spans the ids in the file.
    pub ids: Range<u64>,
    /// The file holds every id of its span, in order.
    pub consecutive: bool,
    pub partition: Vec<Option<Scalar>>,
    /// By field id, for columns that are not nested.
    pub columns: BTreeMap<i32, ColumnMeta>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ColumnMeta {
    pub nulls: u64,
    pub bounds: Option<(Scalar, Scalar)>,
}

#[derive(Clone, Debug)]
pub struct FileInfo {
    /// From the lake's root.
    pub path: String,
    pub created_at: DateTime<Utc>,
    pub bytes: u64,
    /// Dead ones included.
    pub rows: u64,
}

pub(crate) struct DataFile {
    pub meta: FileMeta,
    content: OnceLock<Content>,
    positions: OnceLock<Positions>,
    /// By row group and field id.
    pub cache: Mutex<HashMap<(usize, i32), CachedColumn>>,
}

pub(crate) type CachedColumn = (ArrayRef, Option<Lease>);

pub(crate) struct Content {
    /// The whole file, if it is local.
    pub mapped: Option<Bytes>,
    pub footer: ArrowReaderMetadata,
}

impl ColumnMeta {
    /// Of one Parquet column over some row groups.
    pub(crate) fn of(groups: &[RowGroupMetaData], leaf: usize, kind: &Kind) -> Option<Self> {
        let (mut nulls, mut bounds) = (0, Vec::new());
        for group in groups {
            let statistics = group.column(leaf).statistics()?;
            let group_nulls = statistics.null_count_opt()?;
            nulls += group_nulls;
            if group_nulls < group.num_rows() as u64 {
                bounds.push(Scalar::bounds(statistics, kind));
            }
        }
        let bounds = bounds.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default();
        Some(Self { nulls, bounds: bounds.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))) })
    }
}

impl DataFile {
    pub(crate) fn new(meta: FileMeta) -> Arc<Self> {
        let positions = match meta.consecutive {
            true => OnceLock::from(Positions::consecutive(meta.ids.start)),
            false => OnceLock::new(),
        };
        Arc::new(Self { meta, content: OnceLock::new(), positions, cache: Mutex::default() })
    }

    pub(crate) fn info(&self) -> FileInfo {
        let FileMeta { created_at, bytes, rows, .. } = self.meta;
        FileInfo { path: self.meta.path.clone(), created_at, bytes, rows }
    }

    pub(crate) fn groups(&self) -> usize {
        self.meta.rows.div_ceil(self.meta.group_rows) as usize
    }

    pub(crate) fn rows_in(&self, group: usize) -> usize {
        self.meta.group_rows.min(self.meta.rows - group as u64 * self.meta.group_rows) as usize
    }

    pub(crate) fn is_open(&self) -> bool {
        self.content.get().is_some()
    }

    pub(crate) fn content(&self, lake: &Lake) -> Result<&Content> {
        if let Some(content) = self.content.get() {
            return Ok(content);
        }
        let (location, meta) = (lake.location(), &self.meta);
        let mapped = location.folder.as_ref().map(|_| location.get(&meta.path)).transpose()?;
        let footer =
            Stretches::fetch(lake, meta, &mapped, std::iter::once(meta.data_bytes..meta.bytes))?;
        let options = ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Optional);
        let footer =
            ArrowReaderMetadata::load(&footer, options).with_context(|| damaged(&meta.path))?;
        Ok(self.content.get_or_init(|| Content { mapped, footer }))
    }

    /// Decodes columns of one row group, in batches. One that the file lacks is NULL.
    pub(crate) fn decode(
        &self,
        lake: &Lake,
        group: usize,
        rows: &Range<usize>,
        wanted: Vec<Wanted>,
        batch_rows: usize,
    ) -> Result<impl Iterator<Item = Result<(usize, Vec<ArrayRef>)>> + Send + use<>> {
        let content = self.content(lake)?;
        let descriptor = content.footer.parquet_schema();
        let stored = descriptor.root_schema().get_fields().iter().map(|f| f.get_basic_info().id());
        let (roots, fields): (Vec<usize>, Vec<i32>) = stored
            .enumerate()
            .filter(|(_, stored)| wanted.iter().any(|(field, _)| field == stored))
            .unzip();
        let projection = ProjectionMask::roots(descriptor, roots);
        let chunks = content.footer.metadata().row_group(group).columns().iter().enumerate();
        let ranges =
            chunks.filter(|(leaf, _)| projection.leaf_included(*leaf)).map(|(_, chunk)| {
                let (start, length) = chunk.byte_range();
                start..start + length
            });
        let bytes = Stretches::fetch(lake, &self.meta, &content.mapped, ranges)?;
        let reader =
            ParquetRecordBatchReaderBuilder::new_with_metadata(bytes, content.footer.clone())
                .with_projection(projection)
                .with_row_groups(vec![group])
                .with_batch_size(batch_rows);
        let reader = match rows.len() == self.rows_in(group) {
            true => reader.build()?,
            false => reader.with_offset(rows.start).with_limit(rows.len()).build()?,
        };
        let path = self.meta.path.clone();
        Ok(reader.map(move |batch| {
            let batch = batch.with_context(|| damaged(&path))?;
            let column = |(field, data_type): &Wanted| match fields.iter().position(|f| f == field)
            {
                Some(index) => conform(batch.column(index), data_type),
                None => Ok(new_null_array(data_type, batch.num_rows())),
            };
            Ok((batch.num_rows(), wanted.iter().map(column).collect::<Result<_>>()?))
        }))
    }

    fn decode_column(&self, lake: &Lake, group: usize, wanted: &Wanted) -> Result<ArrayRef> {
        let rows = self.rows_in(group);
        let mut batches = self.decode(lake, group, &(0..rows), vec![wanted.clone()], rows)?;
        Ok(batches.next().with_context(|| damaged(&self.meta.path))??.1.remove(0))
    }

    pub(crate) fn cached(&self, group: usize, (field, data_type): &Wanted) -> Option<ArrayRef> {
        let array = self.cache.lock().get(&(group, *field))?.0.clone();
        (array.data_type() == data_type).then_some(array)
    }

    /// A row group's column from the row cache, which it enters if need be.
    pub(crate) fn column(&self, lake: &Lake, group: usize, wanted: &Wanted) -> Result<ArrayRef> {
        if let Some(array) = self.cached(group, wanted) {
            return Ok(array);
        }
        let (array, lease) = lake.scratch().keep_array(self.decode_column(lake, group, wanted)?)?;
        self.cache.lock().insert((group, wanted.0), (array.clone(), lease));
        Ok(array)
    }

    /// The row ids in file order.
    pub(crate) fn ids(&self, lake: &Lake) -> Result<Vec<u64>> {
        if self.meta.consecutive {
            return Ok(self.meta.ids.clone().collect());
        }
        let mut ids = Vec::with_capacity(self.meta.rows as usize);
        for group in 0..self.groups() {
            let column = self.decode_column(lake, group, &(ROW_ID_FIELD, DataType::UInt64))?;
            ids.extend_from_slice(column.as_primitive::<UInt64Type>().values());
        }
        Ok(ids)
    }

    #[inline]
    pub(crate) fn positions(&self, lake: &Lake) -> Result<&Positions> {
        if let Some(positions) = self.positions.get() {
            return Ok(positions);
        }
        let positions = Positions::new(self.ids(lake)?, &self.meta.ids);
        Ok(self.positions.get_or_init(|| positions))
    }
}

fn damaged(path: &str) -> String {
    format!("cannot decode {path} in the lake")
}

impl std::fmt::Debug for DataFile {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.meta.path)
    }
}
