//! A table at one snapshot.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch, UInt64Array, new_null_array};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::conform::{conform, row_bytes};
use crate::data_file::{DataFile, FileInfo};
use crate::ids::IdSet;
use crate::index::KeyIndex;
use crate::lake::Lake;
use crate::layout::Layout;
use crate::shape::Shape;

/// Stands for the row id (`UInt64`, named `_row_id`) in a list of column positions.
pub const ROW_ID: usize = usize::MAX;

/// Neighbours in the tail are merged while they are smaller than this.
const SMALL_BATCH_ROWS: usize = 4096;
const SMALL_BATCH_BYTES: usize = 4 << 20;

/// An immutable value that is cheap to clone. Holding one keeps its tail in memory.
#[derive(Clone)]
pub struct Table {
    pub(crate) identity: Arc<Identity>,
    pub(crate) shape: Arc<Shape>,
    pub(crate) version: u64,
    /// Rises when all stored rows are rewritten, which outdates any upkeep in progress.
    pub(crate) generation: u64,
    pub(crate) live: IdSet,
    pub(crate) files: Arc<Files>,
    /// Ordered by id.
    pub(crate) tail: Arc<Vec<TailBatch>>,
}

/// The field ids and types of an index's columns.
pub(crate) type IndexKey = Vec<(i32, DataType)>;

/// What all versions of a table share.
pub(crate) struct Identity {
    pub lake: Lake,
    pub name: String,
    pub uuid: Uuid,
    /// Never goes back, even for a discarded draft, so an id means the same row in every index.
    pub next_id: AtomicU64,
    pub indexes: Mutex<HashMap<IndexKey, Arc<KeyIndex>>>,
    /// Columns that were looked up, and so go to the row cache as files are written.
    pub hot_fields: Mutex<BTreeSet<i32>>,
}

/// Files ordered by their first id.
#[derive(Default)]
pub(crate) struct Files {
    pub list: Vec<Arc<DataFile>>,
    pub starts: Vec<u64>,
    /// For each file, the end of the ids in it and those before it.
    pub reach: Vec<u64>,
}

/// Rows with consecutive ids, some of which may be dead.
#[derive(Clone)]
pub(crate) struct TailBatch {
    pub first_id: u64,
    pub shape: Arc<Shape>,
    pub rows: RecordBatch,
    pub bytes: usize,
}

/// The difference between two versions of a table. Read added rows from the newer one and removed
/// rows from the older.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    pub added: IdSet,
    pub removed: IdSet,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.removed.is_empty()
    }
}

impl Files {
    pub(crate) fn new(files: impl IntoIterator<Item = Arc<DataFile>>) -> Arc<Self> {
        let mut list: Vec<_> = files.into_iter().collect();
        list.sort_by_key(|file| file.meta.ids.start);
        let reach = list.iter().scan(0, |reach, file| {
            *reach = file.meta.ids.end.max(*reach);
            Some(*reach)
        });
        let starts = list.iter().map(|file| file.meta.ids.start).collect();
        Arc::new(Self { reach: reach.collect(), starts, list })
    }
}

impl TailBatch {
    pub(crate) fn new(first_id: u64, shape: Arc<Shape>, rows: RecordBatch) -> Self {
        Self { first_id, shape, bytes: row_bytes(&rows), rows }
    }

    pub(crate) fn ids(&self) -> Range<u64> {
        self.first_id..self.first_id + self.rows.num_rows() as u64
    }

    /// A column as `shape` has it.
    pub(crate) fn column(&self, shape: &Shape, column: usize) -> Result<ArrayRef> {
        if column == ROW_ID {
            return Ok(Arc::new(UInt64Array::from_iter_values(self.ids())));
        }
        if std::ptr::eq(shape, &*self.shape) {
            return Ok(self.rows.column(column).clone());
        }
        let data_type = shape.schema().field(column).data_type();
        match self.shape.position_of(shape.columns[column].id) {
            Some(stored) => conform(self.rows.column(stored), data_type),
            None => Ok(new_null_array(data_type, self.rows.num_rows())),
        }
    }
}

impl Table {
    pub(crate) fn new(lake: &Lake, name: &str, uuid: Uuid) -> Self {
        let identity = Identity {
            lake: lake.clone(),
            name: name.into(),
            uuid,
            // Zero marks an empty slot in an index.
            next_id: AtomicU64::new(1),
            indexes: Mutex::default(),
            hot_fields: Mutex::default(),
        };
        Self {
            identity: Arc::new(identity),
            shape: Arc::default(),
            version: 0,
            generation: 0,
            live: IdSet::default(),
            files: Arc::default(),
            tail: Arc::default(),
        }
    }

    /// `schema.name`
    pub fn name(&self) -> &str {
        &self.identity.name
    }

    /// Differs from that of an earlier table of the same name, whose row ids are unrelated.
    pub fn uuid(&self) -> Uuid {
        self.identity.uuid
    }

    pub fn schema(&self) -> &SchemaRef {
        self.shape.schema()
    }

    /// Each column's id. It survives a rename or promotion; a column added again gets a new one.
    pub fn field_ids(&self) -> Vec<i32> {
        self.shape.columns.iter().map(|column| column.id).collect()
    }

    pub fn layout(&self) -> &Layout {
        &self.shape.layout
    }

    /// The snapshot that last changed it; for a draft, that of the table it started from.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn rows(&self) -> u64 {
        self.live.len()
    }

    pub fn ids(&self) -> &IdSet {
        &self.live
    }

    pub fn tail_bytes(&self) -> usize {
        self.tail.iter().map(|batch| batch.bytes).sum()
    }

    pub fn files(&self) -> Vec<FileInfo> {
        self.files.list.iter().map(|file| file.info()).collect()
    }

    /// A table whose schema starts with `_` is internal, and not published to other engines.
    pub fn is_hidden(&self) -> bool {
        self.name().starts_with('_')
    }

    /// Both must have the same [`Self::uuid`].
    pub fn changes_since(&self, older: &Self) -> Changes {
        let (removed, added) = older.live.differences(&self.live);
        Changes { added, removed }
    }

    /// A view of those rows that are in `ids`, to scan or search.
    pub fn only(&self, ids: &IdSet) -> Self {
        Self { live: ids.intersection(&self.live), ..self.clone() }
    }

    pub fn all_columns(&self) -> Vec<usize> {
        (0..self.shape.columns.len()).collect()
    }

    /// The schema of batches that are read with these columns.
    pub fn projected(&self, columns: &[usize]) -> SchemaRef {
        if columns.iter().copied().eq(0..self.shape.columns.len()) {
            return self.schema().clone();
        }
        let field = |column: &usize| match *column {
            ROW_ID => Arc::new(Field::new("_row_id", DataType::UInt64, false)),
            column => self.schema().fields()[column].clone(),
        };
        Arc::new(Schema::new(columns.iter().map(field).collect::<Fields>()))
    }

    pub(crate) fn lake(&self) -> &Lake {
        &self.identity.lake
    }

    pub(crate) fn folder(&self) -> String {
        table_folder(self.name())
    }

    pub(crate) fn add_files(&mut self, files: &[Arc<DataFile>]) {
        if !files.is_empty() {
            self.files = Files::new(self.files.list.iter().chain(files).cloned());
        }
    }

    /// Adds to the tail, merging small batches that start at or after `merge_from_id`, so that
    /// many small ticks leave few batches and each row is copied only a few times.
    pub(crate) fn push_tail(&mut self, mut batch: TailBatch, merge_from_id: u64) -> Result<()> {
        let tail = Arc::make_mut(&mut self.tail);
        while let Some(last) = tail.last()
            && last.first_id >= merge_from_id
            && last.ids().end == batch.first_id
            && Arc::ptr_eq(&last.shape, &batch.shape)
            && last.rows.num_rows() <= 2 * batch.rows.num_rows()
            && last.rows.num_rows().max(batch.rows.num_rows()) < SMALL_BATCH_ROWS
            && last.bytes + batch.bytes < SMALL_BATCH_BYTES
        {
            batch.rows = concat_batches(batch.shape.schema(), [&last.rows, &batch.rows])?;
            (batch.first_id, batch.bytes) = (last.first_id, last.bytes + batch.bytes);
            tail.pop();
        }
        tail.push(batch);
        Ok(())
    }
}

pub(crate) fn table_folder(name: &str) -> String {
    format!("tables/{}", name.replacen('.', "/", 1))
}

impl std::fmt::Debug for Table {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} at version {}", self.name(), self.version)
    }
}
