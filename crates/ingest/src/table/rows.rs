//! The path of rows into a table.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Datum, RecordBatch, UInt32Array, UInt64Array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::eq;
use arrow::compute::{filter, filter_record_batch, take, take_record_batch};
use arrow::datatypes::{TimestampMicrosecondType, UInt64Type};
use arrow::util::display::array_value_to_string;
use lakefeed_formats::Records;
use lakefeed_lake::{IdSet, ROW_ID, Table, conform, conform_batch};
use lakefeed_project::Keep;
use lakefeed_sources::DeadLetter;

use super::{TableWork, Tick};
use crate::INGESTED_AT;
use crate::columns::{ensure_fits, with_declared};
use crate::keyed::{Effect, Keying};
use crate::letters::{DECODED_DELETE, DECODED_PART, DECODED_ROW, json_rows};
use crate::piece::{Piece, extend, value_at};

/// Smaller batches wait for the next ones, as the fixed cost of each outweighs a copy.
const SMALL_BATCH_ROWS: usize = 2048;
const JOINED_BATCH_ROWS: usize = 16 << 10;
const REWRITE_BATCH_ROWS: usize = 16 << 10;

impl TableWork {
    pub fn push(&mut self, tick: &mut Tick, piece: Piece) -> Result<()> {
        let is_small = piece.rows() < SMALL_BATCH_ROWS;
        if !is_small || self.pending.last().is_some_and(|last| !last.can_join(&piece)) {
            self.settle(tick)?;
        }
        self.counts.received += piece.rows() as u64;
        self.pending_rows += piece.rows();
        self.pending.push(piece);
        if !is_small || self.pending_rows >= JOINED_BATCH_ROWS {
            self.settle(tick)?;
        }
        Ok(())
    }

    /// Applies the rows that wait.
    pub fn settle(&mut self, tick: &mut Tick) -> Result<()> {
        self.pending_rows = 0;
        let Some(mut piece) = Piece::join(std::mem::take(&mut self.pending))? else {
            return Ok(());
        };
        let arriving = &piece.records.rows;
        self.admit(arriving.schema_ref().fields())?;
        if piece.rows() == 0 {
            return Ok(());
        }
        if self.draft.rows() == 0 && piece.rows() >= tick.keyless_limit && !piece.replayed {
            self.ensure_key_exists(&with_declared(self.draft.schema(), &self.options))?;
        }
        for (name, declared) in &self.options.columns {
            if let Some(values) = arriving.column_by_name(name) {
                ensure_fits(name, values, &declared.0)?;
            }
        }
        let (schema, mut columns, _) = conform_batch(arriving, self.draft.schema())?.into_parts();
        columns[schema.index_of(INGESTED_AT)?] = piece.stamp_array();
        piece.records.rows = RecordBatch::try_new(schema, columns)?;
        if self.options.guards_drift() && !tick.is_database && !piece.replayed {
            self.watch(&piece);
        }
        self.apply(tick, &piece, !self.has_distinct_keys)
    }

    fn watch(&mut self, piece: &Piece) {
        let Records { rows, deleted, unchanged } = &piece.records;
        let meaningless = deleted.iter().chain(unchanged.iter().map(|(_, mask)| mask));
        let upserts = meaningless.fold(BooleanBuffer::new_set(piece.rows()), |all, m| &all & &!m);
        let key = &self.memo.key;
        let place = |row| {
            let values = key.iter().filter_map(|name| {
                let value = array_value_to_string(rows.column_by_name(name)?, row).ok()?;
                Some(format!(", {name} {value}"))
            });
            place_of(piece, row).to_owned() + &values.collect::<String>()
        };
        self.memo.guard.saw_rows(&self.name, rows, &upserts, &self.readers, place);
    }

    fn window_micros(&self) -> Option<i64> {
        self.options.dedupe_window.map(|window| window.0.as_micros() as i64)
    }

    /// The stored rows that an arriving one can meet.
    fn visible(&self, tick: &Tick) -> Cow<'_, Table> {
        let floor = self.window_micros().map(|window| self.memo.window.floor(tick.clock, window));
        let expired = floor.map(|floor| {
            let oldest = self.draft.ids().iter().next().unwrap_or(floor);
            IdSet::from(oldest.min(floor)..floor)
        });
        let replaced = self.replacement.as_ref().map(|replacement| replacement.unmatched());
        let hidden = expired.iter().chain(replaced).filter(|ids| !ids.is_empty());
        hidden.fold(Cow::Borrowed(self.draft.table()), |table, ids| {
            Cow::Owned(table.only(&table.ids().minus(ids)))
        })
    }

    /// The piece has the table's columns.
    fn apply(&mut self, tick: &mut Tick, piece: &Piece, by_key: bool) -> Result<()> {
        let records = piece.records.clone();
        let table = self.visible(tick).into_owned();
        let by_stamp = |wanted: bool| wanted.then_some(INGESTED_AT);
        let (decided_by, marked_by) = match &self.memo.keep {
            Keep::First => (None, None),
            Keep::Last => {
                (by_stamp(piece.replayed), by_stamp(tick.has_letters && !tick.is_database))
            }
            Keep::LatestBy(column) => (Some(column.as_str()), Some(column.as_str())),
        };
        let ignored = piece.records.deleted.as_ref().filter(|_| self.options.ignore_deletes);
        let effect = if self.memo.key.is_empty() || !by_key {
            Effect::without_key(&table, records, ignored)?
        } else {
            let keying = Keying {
                lake: tick.lake,
                key: &self.memo.key,
                keeps_first: self.memo.keep == Keep::First,
                decided_by,
                marked_by,
                deletions: &mut self.deletions,
            };
            keying.apply(&table, records, ignored)?
        };
        // Changing a draft is cheaper while nothing shares its parts.
        drop(table);
        self.counts.repeats += effect.repeats;
        self.draft.remove(&effect.removed.iter().copied().collect());
        self.reject_rows(tick, piece, &effect)?;
        self.add(tick, piece, &select(&effect.rows, &effect.kept)?, &effect.kept)
    }

    /// `kept` tells which rows of the piece these are.
    fn add(
        &mut self,
        tick: &Tick,
        piece: &Piece,
        rows: &RecordBatch,
        kept: &BooleanBuffer,
    ) -> Result<()> {
        let pairs = match &mut self.replacement {
            Some(replacement) if !replacement.unmatched().is_empty() => {
                Some(replacement.pair(&self.draft, rows)?)
            }
            _ => None,
        };
        let mut ids = match &pairs {
            Some(pairs) => {
                let is_new = BooleanBuffer::collect_bool(pairs.len(), |row| pairs[row].is_none());
                self.draft.append(&select(rows, &is_new)?)?
            }
            None => self.draft.append(rows)?,
        };
        if let Some(window) = self.window_micros().filter(|_| !ids.is_empty()) {
            self.memo.window.mark(tick.clock, ids.end, window);
        }

        let (mut start, mut kept_before) = (0, 0);
        for (end, origin) in &piece.origins {
            let count = kept.slice(start, end - start).count_set_bits();
            let ranges: Vec<Range<u64>> = match &pairs {
                Some(pairs) => {
                    let pairs = pairs[kept_before..][..count].iter();
                    pairs.filter_map(|id| id.or_else(|| ids.next())).map(|id| id..id + 1).collect()
                }
                None => {
                    let first = ids.start + kept_before as u64;
                    Vec::from_iter(Some(first..first + count as u64))
                }
            };
            if let Some(origin) = origin {
                self.origins.add(tick.head, origin, ranges)?;
            }
            (start, kept_before) = (*end, kept_before + count);
        }
        Ok(())
    }

    fn reject_rows(&mut self, tick: &mut Tick, piece: &Piece, effect: &Effect) -> Result<()> {
        if effect.keyless.is_empty() && effect.orphans.is_empty() {
            return Ok(());
        }
        let Records { rows, deleted, unchanged } = &piece.records;
        let rejected: Vec<usize> = effect.keyless.iter().chain(&effect.orphans).copied().collect();
        let positions = UInt64Array::from_iter_values(rejected.iter().map(|row| *row as u64));
        let mut values = take_record_batch(rows, &positions)?;
        values.remove_column(rows.schema_ref().index_of(INGESTED_AT)?);
        let mut next_row = 0;
        for (index, (row, json)) in rejected.into_iter().zip(json_rows(&values, false)?).enumerate()
        {
            let is_null = |name: &&String| rows.column_by_name(name).is_none_or(|c| c.is_null(row));
            let left_out = unchanged.iter().find(|(_, mask)| mask.value(row)).map(|(name, _)| name);
            let (field, reason) = match self.memo.key.iter().find(is_null) {
                Some(name) if index < effect.keyless.len() => {
                    (Some(name.clone()), format!("the key `{name}` is missing or NULL"))
                }
                _ => (
                    left_out.cloned(),
                    "it leaves out a value as unchanged, and the table has no earlier version"
                        .into(),
                ),
            };
            let context = match deleted {
                _ if left_out.is_some() => DECODED_PART,
                Some(mask) if mask.value(row) => DECODED_DELETE,
                _ => DECODED_ROW,
            };
            let record = DeadLetter {
                table: Some(self.name.clone()),
                position: place_of(piece, row).into(),
                reason,
                field,
                raw: json.into(),
                context: Some(context.into()),
                origin: value_at(&piece.origins, row).clone(),
                rows_before: row,
            };
            // The guard has counted these rows already, and must see what lies between the bad.
            self.memo.guard.saw_good(row.saturating_sub(next_row));
            next_row = row + 1;
            self.reject(tick, record, *value_at(&piece.stamps, row), piece.replayed);
        }
        Ok(())
    }

    /// Stores every row anew in its order of arrival, with its stamp and origin.
    pub(super) fn rewrite(
        &mut self,
        tick: &mut Tick,
        constant: Option<(&str, ArrayRef)>,
        by_key: bool,
    ) -> Result<()> {
        let old = self.visible_to_rewrite();
        let origins = self.origins.take_all(tick.head)?;
        self.draft.remove(old.ids());
        let mut remaining = old.ids().iter();
        loop {
            let ids: Vec<u64> = remaining.by_ref().take(REWRITE_BATCH_ROWS).collect();
            if ids.is_empty() {
                return Ok(());
            }
            let (schema, mut columns, count) = old.take(&ids, &old.all_columns())?.into_parts();
            if let Some((name, value)) = &constant {
                let column = &mut columns[schema.index_of(name)?];
                let repeated = take(value, &UInt32Array::from(vec![0; count]), None)?;
                *column = conform(&repeated, column.data_type())?;
            }
            let rows = RecordBatch::try_new(schema, columns)?;
            let (mut stamps, mut runs) = (Vec::new(), Vec::new());
            let stored_stamps = rows[INGESTED_AT].as_primitive::<TimestampMicrosecondType>();
            for (row, id) in ids.iter().enumerate() {
                extend(&mut stamps, row + 1, stored_stamps.value(row));
                let found = origins.get(origins.partition_point(|(ids, _)| ids.end <= *id));
                let origin = found.filter(|(ids, _)| ids.contains(id)).map(|(_, origin)| origin);
                extend(&mut runs, row + 1, origin);
            }
            let origins = runs.into_iter().map(|(end, origin)| (end, origin.cloned())).collect();
            let span = self.name.as_str().into();
            let piece = Piece { records: rows.into(), stamps, origins, span, replayed: false };
            self.apply(tick, &piece, by_key)?;
        }
    }

    /// The rows that a replacement has not met yet are left to it.
    fn visible_to_rewrite(&self) -> Table {
        match &self.replacement {
            Some(replacement) => self.draft.only(&self.draft.ids().minus(replacement.unmatched())),
            None => self.draft.table().clone(),
        }
    }
}

fn place_of(piece: &Piece, row: usize) -> &str {
    value_at(&piece.origins, row).as_deref().unwrap_or(&piece.span)
}

fn select(rows: &RecordBatch, mask: &BooleanBuffer) -> Result<RecordBatch> {
    if mask.count_set_bits() == rows.num_rows() {
        return Ok(rows.clone());
    }
    Ok(filter_record_batch(rows, &BooleanArray::new(mask.clone(), None))?)
}

/// A scan, since an index on a column of few values would be one long chain.
pub(super) fn with_value(table: &Table, column: usize, value: &dyn Datum) -> Result<IdSet> {
    let mut all = IdSet::default();
    for batch in table.scan(&[column, ROW_ID]) {
        let batch = batch?;
        let ids = filter(batch.column(1), &eq(batch.column(0), value)?)?;
        all = all.union(&ids.as_primitive::<UInt64Type>().values().iter().copied().collect());
    }
    Ok(all)
}
