//! Deciding which rows of a batch go in and which stored rows go out.

use std::collections::HashMap;

use anyhow::Result;
use arrow::array::{
    Array, ArrayRef, BooleanBufferBuilder, RecordBatch, UInt32Array, new_null_array,
};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::{concat, interleave, take, take_arrays};
use lakefeed_formats::Records;
use lakefeed_lake::{Lake, Table};

use crate::INGESTED_AT;
use crate::deletions::Deletions;
use crate::reduce::{Changes, Outcome, Rule, Version, Versions, first_rows, reduce};

/// What a batch does to a table.
pub(crate) struct Effect {
    /// The batch, with its unchanged values filled in.
    pub rows: RecordBatch,
    pub kept: BooleanBuffer,
    pub removed: Vec<u64>,
    pub repeats: u64,
    /// Rows that lack a part of their key.
    pub keyless: Vec<usize>,
    /// Rows that lack a value and have no earlier version to take it from.
    pub orphans: Vec<usize>,
}

pub(crate) struct Keying<'a> {
    pub lake: &'a Lake,
    pub key: &'a [String],
    pub keeps_first: bool,
    /// The column whose greatest value wins. Without one, the order of the log decides.
    pub decided_by: Option<&'a str>,
    /// The column whose value is remembered with a deleted key.
    pub marked_by: Option<&'a str>,
    pub deletions: &'a mut Deletions,
}

impl Keying<'_> {
    /// The records have the table's columns. The `ignored` ones have no effect.
    pub fn apply(
        self,
        table: &Table,
        records: Records,
        ignored: Option<&BooleanBuffer>,
    ) -> Result<Effect> {
        let Records { rows, deleted, unchanged } = &records;
        let count = rows.num_rows();
        let positions = self.key.iter().map(|column| table.schema().index_of(column).ok());
        let Some(positions) = positions.collect::<Option<Vec<_>>>() else {
            let (kept, keyless) = (BooleanBuffer::new_unset(count), (0..count).collect());
            return Ok(Effect { kept, keyless, ..Effect::append(records.rows) });
        };
        let keys = rows.project(&positions)?.columns().to_vec();
        let whole_keys =
            keys.iter().fold(None, |all, key| NullBuffer::union(all.as_ref(), key.nulls()));
        let keyless = whole_keys.filter(|all| all.null_count() > 0).map(|all| !all.inner());
        let skipped = keyless.iter().chain(ignored).cloned().reduce(|all, mask| &all | &mask);
        let first_rows = first_rows(&keys, count)?;
        let stored = table.find_one(&positions, &keys)?;

        // A version column that has not been seen yet is NULL everywhere, so every change ties.
        let decided_by = self.decided_by.and_then(|column| table.schema().index_of(column).ok());
        let marked_by = self.marked_by.and_then(|column| rows.column_by_name(column));
        let markers = marked_by.map(|version| self.deletions.find(&keys, version));
        let markers = markers.transpose()?.flatten();
        let mut rule = match decided_by {
            Some(column) => Rule::Latest(versions(table, rows, column, &stored, markers.as_ref())?),
            None if self.keeps_first => Rule::First,
            None => Rule::Last,
        };
        let partial = any_of(unchanged);
        let changes = Changes {
            first_rows: &first_rows,
            stored: &stored,
            skipped: skipped.as_ref(),
            deleted: deleted.as_ref(),
            partial: partial.as_ref(),
        };
        let outcome = reduce(&changes, &mut rule);

        if let Some((ids, _)) = &markers {
            let changed = outcome.deleted_keys.iter().map(|first| *first as usize);
            self.deletions.forget(changed.chain(outcome.kept.set_indices()).filter_map(|r| ids[r]));
        }
        if let Some(version) = marked_by.filter(|_| !outcome.deleted_keys.is_empty()) {
            let firsts = UInt32Array::from(outcome.deleted_keys.clone());
            let version = deleted_versions(&outcome, &rule, version, &first_rows)?;
            self.deletions.remember(self.lake, take_arrays(&keys, &firsts, None)?, version)?;
        }
        Ok(Effect {
            rows: fill_unchanged(table, &records, &outcome.previous)?,
            kept: outcome.kept,
            removed: outcome.removed,
            repeats: outcome.repeats,
            keyless: keyless.iter().flat_map(BooleanBuffer::set_indices).collect(),
            orphans: outcome.orphans,
        })
    }
}

impl Effect {
    fn append(rows: RecordBatch) -> Self {
        let kept = BooleanBuffer::new_set(rows.num_rows());
        let (removed, keyless, orphans) = Default::default();
        Self { rows, kept, removed, repeats: 0, keyless, orphans }
    }

    /// Without a key, a delete removes one equal row, and an update is a delete and an insert.
    pub fn without_key(
        table: &Table,
        records: Records,
        ignored: Option<&BooleanBuffer>,
    ) -> Result<Self> {
        let count = records.rows.num_rows();
        let deletes = |row| records.deleted.as_ref().is_some_and(|mask| mask.value(row));
        let partial = any_of(&records.unchanged);
        let partial = partial.iter().flat_map(BooleanBuffer::set_indices);
        let (updates, orphans): (Vec<_>, _) =
            partial.filter(|row| !deletes(*row)).partition(|row| *row > 0 && deletes(row - 1));
        let previous = updates.iter().map(|row| (*row as u32, Version::Row(*row as u32 - 1)));
        let rows = fill_unchanged(table, &records, &previous.collect::<Vec<_>>())?;
        if records.deleted.is_none() && orphans.is_empty() {
            return Ok(Self::append(rows));
        }
        if let Some(ignored) = ignored {
            let adds = |row| !ignored.value(row) && orphans.binary_search(&row).is_err();
            let kept = BooleanBuffer::collect_bool(count, adds);
            return Ok(Self { kept, orphans, ..Self::append(rows) });
        }

        let mut columns = table.all_columns();
        columns.retain(|column| table.schema().field(*column).name() != INGESTED_AT);
        let values = rows.project(&columns)?.columns().to_vec();
        let mut kept = BooleanBufferBuilder::new(count);
        let mut added = HashMap::<u32, Vec<usize>>::new();
        let mut owed = HashMap::<u32, usize>::new();
        for (row, first) in first_rows(&values, count)?.into_iter().enumerate() {
            let adds = !deletes(row) && orphans.binary_search(&row).is_err();
            kept.append(adds);
            if adds {
                added.entry(first).or_default().push(row);
            } else if deletes(row) {
                match added.get_mut(&first).and_then(Vec::pop) {
                    Some(equal) => kept.set_bit(equal, false),
                    None => *owed.entry(first).or_default() += 1,
                }
            }
        }
        let (firsts, mut owed): (Vec<u32>, Vec<usize>) = owed.into_iter().unzip();
        let mut removed = Vec::new();
        if !firsts.is_empty() {
            let found =
                table.find(&columns, &take_arrays(&values, &UInt32Array::from(firsts), None)?)?;
            for (probe, id) in found.probes.into_iter().zip(found.ids) {
                if let Some(left) = owed[probe as usize].checked_sub(1) {
                    owed[probe as usize] = left;
                    removed.push(id);
                }
            }
        }
        Ok(Self { kept: kept.finish(), removed, orphans, ..Self::append(rows) })
    }
}

fn any_of(masks: &[(String, BooleanBuffer)]) -> Option<BooleanBuffer> {
    masks.iter().map(|(_, mask)| mask.clone()).reduce(|all, mask| &all | &mask)
}

fn versions(
    table: &Table,
    rows: &RecordBatch,
    column: usize,
    stored: &[Option<u64>],
    markers: Option<&(Vec<Option<u64>>, ArrayRef)>,
) -> Result<Versions> {
    let ids: Vec<u64> = stored.iter().flatten().copied().collect();
    let of_stored = table.take(&ids, &[column])?;
    let mut values = vec![rows.column(column).as_ref(), of_stored.column(0).as_ref()];
    let mut positions = rows.num_rows() as u32..;
    let mut bars: Vec<_> = stored.iter().map(|id| id.and_then(|_| positions.next())).collect();
    if let Some((ids, of_deleted)) = markers {
        values.push(of_deleted);
        for (bar, _) in bars.iter_mut().zip(ids).filter(|(_, id)| id.is_some()) {
            *bar = bar.or(positions.next());
        }
    }
    Versions::new(concat(&values)?, bars)
}

/// The version that each deleted key had reached.
fn deleted_versions(
    outcome: &Outcome,
    rule: &Rule,
    column: &ArrayRef,
    first_rows: &[u32],
) -> Result<ArrayRef> {
    let firsts = outcome.deleted_keys.iter().map(|first| *first as usize);
    let (values, positions): (_, UInt32Array) = match rule {
        Rule::Latest(versions) => (&versions.values, firsts.map(|f| versions.bars[f]).collect()),
        Rule::Last | Rule::First => {
            let mut last_rows = first_rows.to_vec();
            (0..).zip(first_rows).for_each(|(row, first)| last_rows[*first as usize] = row);
            (column, firsts.map(|first| last_rows[first]).collect())
        }
    };
    Ok(take(values, &positions, None)?)
}

/// Gives each partial row its missing values from the version before it.
fn fill_unchanged(
    table: &Table,
    records: &Records,
    previous: &[(u32, Version)],
) -> Result<RecordBatch> {
    if previous.is_empty() {
        return Ok(records.rows.clone());
    }
    let (schema, mut columns, count) = records.rows.clone().into_parts();
    for (name, mask) in &records.unchanged {
        let Ok(column) = schema.index_of(name) else { continue };
        let mut picks: Vec<_> = (0..count).map(|row| (0, row)).collect();
        let mut ids = Vec::new();
        for (row, version) in previous.iter().filter(|(row, _)| mask.value(*row as usize)) {
            picks[*row as usize] = match *version {
                Version::Row(earlier) => picks[earlier as usize],
                Version::Stored(id) => {
                    ids.push(id);
                    (1, ids.len() - 1)
                }
            };
        }
        let stored = match ids.is_empty() {
            true => new_null_array(columns[column].data_type(), 0),
            false => table.take(&ids, &[column])?.column(0).clone(),
        };
        columns[column] = interleave(&[&columns[column] as &dyn Array, &stored], &picks)?;
    }
    Ok(RecordBatch::try_new(schema, columns)?)
}
