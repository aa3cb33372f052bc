//! The way from one version of a table to another.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::compute::{filter_record_batch, not};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use lakefeed_lake::{Batches, IdSet, ROW_ID, Table, conform};
use uuid::Uuid;

/// The column that a table without a key gains as its key. Equal rows differ in it.
pub const ROW_ID_COLUMN: &str = "_row_id";
/// The id that Parquet files give the row id.
const ROW_ID_FIELD: i32 = 2_147_483_447;
const BATCH_ROWS: usize = 16 << 10;
const PART_ROWS: usize = 2 << 20;

/// A table at one snapshot, as a sink sees it: always with a key.
#[derive(Clone, Debug)]
pub struct TableVersion {
    table: Table,
    /// Positions in the table's own schema, or [`ROW_ID`].
    columns: Vec<usize>,
    schema: SchemaRef,
    field_ids: Vec<i32>,
    key: Vec<usize>,
}

/// What takes a target from the version that it has to a newer one.
#[derive(Clone, Debug)]
pub struct Step {
    /// Differs between a lake and its adopted copy, whose snapshot numbers are unrelated.
    pub lake_id: Uuid,
    /// The snapshot of `after`. It rises from step to step and is the same when one is repeated.
    pub snapshot: u64,
    /// That of the last step that succeeded, or zero.
    pub previous_snapshot: u64,
    /// What the target holds, unless that is unknown, as it is at first.
    pub before: Option<TableVersion>,
    pub after: TableVersion,
    /// The target is to be replaced by the rows of `after`. Otherwise `before` is known and has
    /// the same key, and columns were at most added, dropped, renamed or promoted.
    pub is_copy: bool,
}

/// Rows that were inserted (only `after`), deleted (only `before`) or updated (both, row by row).
/// Each side has the columns of [`Step::after`].
pub struct Change {
    /// Counts up from zero. When a step is repeated, each part has the same changes.
    pub part: usize,
    pub before: Option<RecordBatch>,
    pub after: Option<RecordBatch>,
}

impl TableVersion {
    /// `key` names columns that are unique together, or none.
    pub fn new(table: Table, key: &[String]) -> Self {
        let (mut columns, mut field_ids) = (table.all_columns(), table.field_ids());
        let mut fields = table.schema().fields().to_vec();
        let key: Option<Vec<_>> =
            key.iter().map(|name| table.schema().index_of(name).ok()).collect();
        let key = key.filter(|key| !key.is_empty()).unwrap_or_else(|| {
            let mut name = ROW_ID_COLUMN.to_owned();
            while table.schema().index_of(&name).is_ok() {
                name.push('_');
            }
            fields.push(Arc::new(Field::new(name, DataType::Int64, false)));
            columns.push(ROW_ID);
            field_ids.push(ROW_ID_FIELD);
            vec![columns.len() - 1]
        });
        Self { table, columns, schema: Arc::new(Schema::new(Fields::from(fields))), field_ids, key }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Each column's id. It survives a rename or promotion; a column added again gets a new one.
    pub fn field_ids(&self) -> &[i32] {
        &self.field_ids
    }

    /// The positions of the columns that tell rows apart. They may hold NULL, which equals itself.
    pub fn key(&self) -> &[usize] {
        &self.key
    }

    /// The position of the column with this id.
    pub fn position_of(&self, field_id: i32) -> Option<usize> {
        self.field_ids.iter().position(|id| *id == field_id)
    }

    /// All rows, in bounded batches.
    pub fn rows(&self) -> Batches {
        self.read(self.table.ids(), self)
    }

    /// Whether a target that holds `older` can follow by changes.
    pub fn follows(&self, older: &Self) -> bool {
        let key = |version: &Self| -> Vec<_> {
            let column = |at: &usize| (version.field_ids[*at], version.schema.field(*at).clone());
            version.key.iter().map(column).collect()
        };
        // A column whose type changed has a new id under its old name, and new values in old rows.
        let is_retyped = |(field, id): (&Arc<Field>, &i32)| {
            older.position_of(*id).is_none() && older.schema.index_of(field.name()).is_ok()
        };
        self.table.uuid() == older.table.uuid()
            && key(self) == key(older)
            && !self.schema.fields().iter().zip(&self.field_ids).any(is_retyped)
    }

    /// These rows with the columns of `shown`.
    fn read(&self, ids: &IdSet, shown: &Self) -> Batches {
        let places: Vec<_> = shown.field_ids.iter().map(|id| self.position_of(*id)).collect();
        let schema = shown.schema.clone();
        let batches = self.table.read(ids, &self.columns).flat_map(move |batch| {
            match batch.and_then(|batch| arrange(&batch, &places, &schema)) {
                Ok(batch) => slices(&batch).map(Ok).collect(),
                Err(error) => vec![Err(error)],
            }
        });
        Box::new(batches)
    }

    /// For each of these rows, the id of the row that has its key here.
    fn successors(&self, rows: &RecordBatch) -> Result<Vec<Option<u64>>> {
        if self.columns[self.key[0]] == ROW_ID {
            return Ok(vec![None; rows.num_rows()]);
        }
        let keys: Vec<ArrayRef> = self.key.iter().map(|at| rows.column(*at).clone()).collect();
        self.table.find_one(&self.key, &keys)
    }

    fn take(&self, ids: &[u64]) -> Result<RecordBatch> {
        let places: Vec<_> = (0..self.columns.len()).map(Some).collect();
        arrange(&self.table.take(ids, &self.columns)?, &places, &self.schema)
    }
}

impl Step {
    /// `schema.name`
    pub fn name(&self) -> &str {
        self.after.table.name()
    }

    /// Whether a target with rows of that snapshot got them from a future that the lake no longer
    /// has, as happens when a backup is restored in place.
    pub fn is_lost_future(&self, snapshot: u64) -> bool {
        self.before.is_some() && snapshot > self.previous_snapshot && snapshot != self.snapshot
    }

    /// The new name of a column that the step renames, if there is one.
    pub fn renamed_column(&self) -> Option<&str> {
        let before = self.before.as_ref()?;
        let columns = self.after.schema.fields().iter().zip(&self.after.field_ids);
        let mut kept =
            columns.filter_map(|(field, id)| Some((field.name(), before.position_of(*id)?)));
        kept.find(|(name, at)| before.schema.field(*at).name() != *name)
            .map(|(name, _)| name.as_str())
    }

    /// The rows that are new or updated; for a copy, all.
    pub fn added(&self) -> Batches {
        self.after.read(&self.ids().0, &self.after)
    }

    /// How many rows are new or updated, and how many are deleted or updated.
    pub fn counts(&self) -> (u64, u64) {
        let (added, removed) = self.ids();
        (added.len(), removed.len())
    }

    /// Visits the changes in bounded batches. No key occurs twice, so their order does not matter.
    /// A copy has only insertions.
    pub fn for_each_change<E: From<anyhow::Error>>(
        &self,
        mut visit: impl FnMut(Change) -> Result<(), E>,
    ) -> Result<(), E> {
        let ((mut inserted, removed), mut part) = (self.ids(), 0);
        for (before, ids) in
            self.before.iter().flat_map(|it| parts(&removed).map(move |ids| (it, ids)))
        {
            for rows in before.read(&ids, &self.after) {
                let rows = rows?;
                let successors = self.after.successors(&rows)?;
                let (updated, deleted) = split(&rows, &successors)?;
                let successors: Vec<u64> = successors.into_iter().flatten().collect();
                if !successors.is_empty() {
                    let after = Some(self.after.take(&successors)?);
                    visit(Change { part, before: Some(updated), after })?;
                    inserted = inserted.minus(&successors.into_iter().collect());
                }
                if deleted.num_rows() > 0 {
                    visit(Change { part, before: Some(deleted), after: None })?;
                }
            }
            // A small step is one part.
            part += usize::from(ids.len() as usize == PART_ROWS);
        }
        for ids in parts(&inserted) {
            for rows in self.after.read(&ids, &self.after) {
                visit(Change { part, before: None, after: Some(rows?) })?;
            }
            part += 1;
        }
        Ok(())
    }

    /// Those added, and those removed.
    fn ids(&self) -> (IdSet, IdSet) {
        match self.before.as_ref().filter(|_| !self.is_copy) {
            Some(before) => {
                let changes = self.after.table.changes_since(&before.table);
                (changes.added, changes.removed)
            }
            None => (self.after.table.ids().clone(), IdSet::default()),
        }
    }
}

fn parts(ids: &IdSet) -> impl Iterator<Item = IdSet> + '_ {
    let mut rest = ids.iter();
    std::iter::repeat_with(move || rest.by_ref().take(PART_ROWS).collect::<IdSet>())
        .take_while(|part| !part.is_empty())
}

fn slices(batch: &RecordBatch) -> impl Iterator<Item = RecordBatch> + '_ {
    let rows = batch.num_rows();
    (0..rows).step_by(BATCH_ROWS).map(move |start| batch.slice(start, BATCH_ROWS.min(rows - start)))
}

/// The rows that have a successor, and the others.
fn split(rows: &RecordBatch, successors: &[Option<u64>]) -> Result<(RecordBatch, RecordBatch)> {
    let has_one = BooleanArray::from_iter(successors.iter().map(|id| Some(id.is_some())));
    Ok((filter_record_batch(rows, &has_one)?, filter_record_batch(rows, &not(&has_one)?)?))
}

/// Each of the schema's columns from its place in the batch, or NULL if it has none.
fn arrange(
    batch: &RecordBatch,
    places: &[Option<usize>],
    schema: &SchemaRef,
) -> Result<RecordBatch> {
    let columns = places.iter().zip(schema.fields()).map(|(place, field)| match place {
        Some(place) => conform(batch.column(*place), field.data_type()),
        None => Ok(new_null_array(field.data_type(), batch.num_rows())),
    });
    Ok(RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?)
}
