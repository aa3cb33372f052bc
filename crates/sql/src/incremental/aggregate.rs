//! Groups whose aggregates merge with their changes.
//!
//! The changes are aggregated first, which absorbs hot keys, and each touched group is then merged
//! with its row in a hidden table: the keys, each aggregate's columns, and the number of input rows.
//! A distinct aggregate has a table that counts each value, and sees only values that come or go.

use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::compute::interleave;
use arrow::datatypes::{DataType, Int64Type};
use itertools::Itertools;
use lakefeed_lake::Draft;
use parking_lot::Mutex;

use super::folds::{Fold, Function};
use super::keys::{Equal, Groups, KeySet, pick, select};
use super::node::{Life, Node, Seek, Want};
use super::source::Tick;
use super::store::{MISSING_ROW, as_stored};
use crate::types::{assemble, convert};

pub(super) struct Call {
    pub function: Function,
    /// A column of the input.
    pub argument: usize,
    pub distinct: bool,
    pub output: DataType,
}

impl Call {
    /// The types of its columns in the table, its value first.
    pub(super) fn columns(&self) -> Vec<DataType> {
        [vec![self.output.clone()], self.function.extra_columns()].concat()
    }
}

pub(super) struct Aggregation {
    /// The keys, then the arguments.
    pub input: Node,
    pub key_count: usize,
    pub calls: Vec<Call>,
}

/// By how many rows each key has grown.
struct Counts {
    columns: Vec<usize>,
    keys: KeySet,
    rows: Vec<i64>,
}

/// The changes that have not been merged yet.
struct Pending {
    groups: Counts,
    folds: Vec<Fold>,
    /// One for each of [`Aggregation::distinct_arguments`].
    values: Vec<Counts>,
}

/// Touched keys beside their stored rows.
struct Touched {
    keys: Vec<ArrayRef>,
    /// The number of input rows that each key now has.
    rows: Vec<i64>,
    /// The keys that have a stored row, with its id and its columns after the keys.
    stored_keys: Vec<u32>,
    ids: Vec<u64>,
    stored: Vec<ArrayRef>,
}

impl Counts {
    fn new(input: &Node, columns: Vec<usize>) -> Result<Self> {
        Ok(Self { keys: KeySet::new(input.schema.project(&columns)?)?, columns, rows: Vec::new() })
    }

    /// Returns each row's key number, and how many keys there are.
    fn add(&mut self, keys: &[ArrayRef], rows: usize, sign: i64) -> Result<(&[usize], usize)> {
        let (numbers, count) = self.keys.insert(keys, rows)?;
        self.rows.resize(count, 0);
        numbers.iter().for_each(|number| self.rows[*number] += sign);
        Ok((numbers, count))
    }

    fn add_rows(&mut self, rows: &RecordBatch, sign: i64) -> Result<(&[usize], usize)> {
        self.add(&select(rows.columns(), &self.columns), rows.num_rows(), sign)
    }

    fn size_bytes(&self) -> usize {
        self.keys.size_bytes() + size_of_val(self.rows.as_slice())
    }

    fn meet(self, table: &Draft) -> Result<Touched> {
        let (keys, mut rows) = (self.keys.into_keys()?, self.rows);
        let key_columns = Vec::from_iter(0..keys.len());
        let found = match keys.is_empty() {
            true => vec![table.ids().iter().next()],
            false => table.find_one(&key_columns, &as_stored(table, &key_columns, &keys)?)?,
        };
        let (stored_keys, ids): (Vec<u32>, Vec<u64>) =
            (0..).zip(found).filter_map(|(key, id)| Some((key, id?))).unzip();
        let stored = table.take(&ids, &table.all_columns()[keys.len()..])?.columns().to_vec();
        let old_rows = stored[stored.len() - 1].as_primitive::<Int64Type>().values();
        stored_keys.iter().zip(old_rows).for_each(|(key, old)| rows[*key as usize] += old);
        ensure!(rows.iter().all(|rows| *rows >= 0), MISSING_ROW);
        Ok(Touched { keys, rows, stored_keys, ids, stored })
    }
}

impl Touched {
    /// Without GROUP BY there is one row even for no input.
    fn exists(&self, key: usize) -> bool {
        self.rows[key] > 0 || self.keys.is_empty()
    }

    /// Stores these columns for each key, where they differ from what is there.
    fn write(&self, mut columns: Vec<ArrayRef>, table: &mut Draft) -> Result<()> {
        columns.push(Arc::new(Int64Array::from(self.rows.clone())));
        let row = assemble(table.schema(), &[&self.keys[..], &columns].concat(), self.rows.len())?;
        let mut wanted: Vec<_> = (0..self.rows.len()).map(|key| self.exists(key)).collect();
        let equal = Equal::new(&row.columns()[self.keys.len()..], &self.stored)?;
        let mut outdated = Vec::with_capacity(self.ids.len());
        for (at, (key, id)) in self.stored_keys.iter().zip(&self.ids).enumerate() {
            match equal.rows(*key as usize, at) {
                true => wanted[*key as usize] = false,
                false => outdated.push(*id),
            }
        }
        table.remove(&outdated.into_iter().collect());
        table.append(&arrow::compute::filter_record_batch(&row, &wanted.into())?).map(drop)
    }

    /// The keys that have come (`sign` 1) and those that have gone (`sign` -1).
    fn crossings(&self) -> [(Vec<u32>, i64); 2] {
        let mut existed = vec![false; self.rows.len()];
        self.stored_keys.iter().for_each(|key| existed[*key as usize] = true);
        [(true, 1), (false, -1)].map(|(exists, sign)| {
            let crossed = |key: &u32| {
                existed[*key as usize] != exists && (self.rows[*key as usize] > 0) == exists
            };
            ((0..self.rows.len() as u32).filter(crossed).collect(), sign)
        })
    }
}

impl Aggregation {
    /// The input columns whose distinct values are counted, in the order of their tables.
    pub(super) fn distinct_arguments(&self) -> Vec<usize> {
        self.calls.iter().filter(|call| call.distinct).map(|call| call.argument).unique().collect()
    }

    fn pending(&self) -> Result<Pending> {
        let counts = |extra: Option<usize>| {
            Counts::new(&self.input, (0..self.key_count).chain(extra).collect())
        };
        Ok(Pending {
            groups: counts(None)?,
            folds: self.calls.iter().map(|call| call.function.start()).try_collect()?,
            values: self.distinct_arguments().into_iter().map(Some).map(counts).try_collect()?,
        })
    }

    /// `tables` are the groups, then the distinct values.
    pub(super) fn refresh(&self, tick: &Tick, full: bool, tables: &mut [Draft]) -> Result<()> {
        let mut pending = self.pending()?;
        if full && self.key_count == 0 {
            pending.groups.add(&[], 0, 0)?;
        }
        let working = Mutex::new((pending, tables));
        let add = |rows: RecordBatch, life: Life| {
            let (pending, tables) = &mut *working.lock();
            self.add(pending, &rows, if life == Life::ADDED { 1 } else { -1 })?;
            let counts = pending.values.iter().chain([&pending.groups]).map(Counts::size_bytes);
            let bytes: usize = counts.chain(pending.folds.iter().map(Fold::size_bytes)).sum();
            if bytes > tick.session.buffer_bytes() {
                self.merge(std::mem::replace(pending, self.pending()?), tick, tables)?;
            }
            Ok(())
        };
        match full {
            true => self.input.read(tick, None, Want::After, &add)?,
            false => self.input.changes(tick, &add)?,
        }
        let (pending, tables) = working.into_inner();
        self.merge(pending, tick, tables)
    }

    fn add(&self, pending: &mut Pending, rows: &RecordBatch, sign: i64) -> Result<()> {
        let (groups, count) = pending.groups.add_rows(rows, sign)?;
        for (call, fold) in self.calls.iter().zip(&mut pending.folds) {
            if !call.distinct {
                fold.add(rows.column(call.argument), groups, count, sign)?;
            }
        }
        pending.values.iter_mut().try_for_each(|values| values.add_rows(rows, sign).map(drop))
    }

    fn merge(&self, pending: Pending, tick: &Tick, tables: &mut [Draft]) -> Result<()> {
        let Pending { mut groups, mut folds, values } = pending;
        if groups.rows.is_empty() {
            return Ok(());
        }
        let value_tables = self.distinct_arguments().into_iter().zip(&mut tables[1..]);
        for (values, (argument, table)) in values.into_iter().zip(value_tables) {
            if values.rows.is_empty() {
                continue;
            }
            let touched = values.meet(table)?;
            touched.write(Vec::new(), table)?;
            for (crossed, sign) in touched.crossings() {
                let crossed = pick(&touched.keys, &crossed)?;
                let (keys, value) = (&crossed[..self.key_count], &crossed[self.key_count]);
                let (numbers, count) = groups.add(keys, value.len(), 0)?;
                for (call, fold) in self.calls.iter().zip(&mut folds) {
                    if call.distinct && call.argument == argument {
                        fold.add(value, numbers, count, sign)?;
                    }
                }
            }
        }

        let touched = groups.meet(&tables[0])?;
        let mut stale = vec![false; touched.rows.len()];
        let mut stored = touched.stored.iter();
        let mut merged = Vec::new();
        for (call, fold) in self.calls.iter().zip(folds) {
            let types = call.columns();
            let own = types.iter().zip(&mut stored).map(|(to, column)| convert(column, to));
            let own: Vec<_> = own.try_collect()?;
            merged.push(fold.finish(&own, &touched.stored_keys, &mut stale)?);
        }
        let stale = (0..).zip(stale).filter(|(at, stale)| *stale && touched.exists(*at as usize));
        let stale: Vec<u32> = stale.map(|(at, _)| at).collect();
        if !stale.is_empty() {
            self.find_extremes(tick, &touched, &stale, &mut merged)?;
        }
        touched.write(merged.concat(), &mut tables[0])
    }

    /// Reads all rows of the groups whose minimum or maximum has left.
    fn find_extremes(
        &self,
        tick: &Tick,
        touched: &Touched,
        stale: &[u32],
        merged: &mut [Vec<ArrayRef>],
    ) -> Result<()> {
        let seek =
            Seek { columns: (0..self.key_count).collect(), keys: pick(&touched.keys, stale)? };
        let groups = Groups::new(seek.keys.clone(), stale.len())?;
        let extremes = self.calls.iter().zip(merged);
        let extremes =
            extremes.filter(|(call, _)| matches!(call.function, Function::Extreme { .. }));
        let folds =
            extremes.map(|(call, merged)| Ok((call.argument, call.function.start()?, merged)));
        let folds = Mutex::new(folds.collect::<Result<Vec<_>>>()?);
        self.input.read_keys(tick, &seek, Want::After, &|rows, _| {
            let numbers = groups.find(&rows.columns()[..self.key_count], rows.num_rows())?;
            let numbers: Vec<_> = numbers.into_iter().map(|number| number as usize).collect();
            folds.lock().iter_mut().try_for_each(|(argument, fold, _)| {
                fold.add(rows.column(*argument), &numbers, stale.len(), 1)
            })
        })?;
        let mut picks: Vec<_> = (0..touched.rows.len()).map(|group| (0, group)).collect();
        stale.iter().enumerate().for_each(|(at, group)| picks[*group as usize] = (1, at));
        for (_, fold, merged) in folds.into_inner() {
            let fresh =
                fold.finish(&[merged[0].slice(0, 0)], &[], &mut vec![false; stale.len()])?;
            merged[0] = interleave(&[merged[0].as_ref(), fresh[0].as_ref()], &picks)?;
        }
        Ok(())
    }
}
