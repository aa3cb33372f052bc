//! Groups whose aggregates merge with their changes.
//!
//! The changes are aggregated first, which absorbs hot keys, and each touched group is then merged
//! with its row in a hidden table: the keys, each aggregate's columns, and the number of input rows.
//! A distinct aggregate has a table that counts each value, and sees only values that come or go.

use std::sync::Arc;

use anyhow::{Result, ensure};
use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{filter, interleave, is_not_null, take};
use arrow::datatypes::{DataType, Field, Int64Type, Schema, UInt32Type};
use itertools::{Either, Itertools};
use lakefeed_lake::Draft;
use parking_lot::Mutex;

use super::folds::{Fold, Function};
use super::keys::{Equal, Groups, KeySet, pick};
use super::node::{Life, Node, Seek, Want};
use super::parallel;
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
    keys: KeySet,
    rows: Vec<i64>,
}

/// The changes that have not been merged yet.
struct Pending {
    groups: Counts,
    folds: Vec<Fold>,
    /// One for each of [`Aggregation::distinct_arguments`], by group number and value.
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
    fn new(keys: Schema) -> Result<Self> {
        Ok(Self { keys: KeySet::new(keys)?, rows: Vec::new() })
    }

    /// Returns each row's key number, and how many keys there are.
    fn add(&mut self, keys: &[ArrayRef], rows: usize, sign: i64) -> Result<(&[usize], usize)> {
        let (numbers, count) = self.keys.insert(keys, rows)?;
        self.rows.resize(count, 0);
        numbers.iter().for_each(|number| self.rows[*number] += sign);
        Ok((numbers, count))
    }

    fn size_bytes(&self) -> usize {
        self.keys.size_bytes() + size_of_val(self.rows.as_slice())
    }

    /// The group number, value and growth of each value whose count has changed.
    fn changed_values(self) -> Result<(Vec<u32>, ArrayRef, Vec<i64>)> {
        let changed: Vec<_> =
            (0..).zip(&self.rows).filter(|(_, n)| **n != 0).map(|(at, _)| at).collect();
        let keys = pick(&self.keys.into_keys()?, &changed)?;
        let groups = keys[0].as_primitive::<UInt32Type>().values().to_vec();
        Ok((groups, keys[1].clone(), self.rows.into_iter().filter(|rows| *rows != 0).collect()))
    }
}

/// The distinct values that have come (`sign` 1) or gone (`sign` -1), with their group numbers.
struct Crossing {
    argument: usize,
    values: ArrayRef,
    groups: Vec<usize>,
    sign: i64,
}

impl Touched {
    /// `rows` says by how many rows each key has grown.
    fn new(keys: Vec<ArrayRef>, mut rows: Vec<i64>, table: &Draft) -> Result<Self> {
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
        Ok(Self { keys, rows, stored_keys, ids, stored })
    }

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
        let schema = &self.input.schema;
        let values = |argument: usize| {
            let group = Field::new("group", DataType::UInt32, false);
            Counts::new(Schema::new(vec![group, schema.field(argument).clone()]))
        };
        Ok(Pending {
            groups: Counts::new(schema.project(&Vec::from_iter(0..self.key_count))?)?,
            folds: self.calls.iter().map(|call| call.function.start()).try_collect()?,
            values: self.distinct_arguments().into_iter().map(values).try_collect()?,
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
        let (groups, count) =
            pending.groups.add(&rows.columns()[..self.key_count], rows.num_rows(), sign)?;
        for (call, fold) in self.calls.iter().zip(&mut pending.folds) {
            if !call.distinct {
                fold.add(rows.column(call.argument), groups, count, sign)?;
            }
        }
        for (values, argument) in pending.values.iter_mut().zip(self.distinct_arguments()) {
            let numbers = UInt32Array::from_iter_values(groups.iter().map(|group| *group as u32));
            let present = is_not_null(rows.column(argument))?;
            let keys = [filter(&numbers, &present)?, filter(rows.column(argument), &present)?];
            if !keys[0].is_empty() {
                values.add(&keys, keys[0].len(), sign)?;
            }
        }
        Ok(())
    }

    /// Updates the counts of one argument's distinct values.
    fn merge_values(
        argument: usize,
        counts: Counts,
        group_keys: &[ArrayRef],
        table: &mut Draft,
    ) -> Result<Vec<Crossing>> {
        if counts.rows.iter().all(|rows| *rows == 0) {
            return Ok(Vec::new());
        }
        let (groups, values, rows) = counts.changed_values()?;
        let touched =
            Touched::new([pick(group_keys, &groups)?, vec![values.clone()]].concat(), rows, table)?;
        touched.write(Vec::new(), table)?;
        let crossing = |(crossed, sign): (Vec<u32>, i64)| {
            let groups = crossed.iter().map(|at| groups[*at as usize] as usize).collect();
            Ok(Crossing {
                argument,
                values: take(&values, &UInt32Array::from(crossed), None)?,
                groups,
                sign,
            })
        };
        touched.crossings().into_iter().map(crossing).collect()
    }

    fn merge(&self, pending: Pending, tick: &Tick, tables: &mut [Draft]) -> Result<()> {
        let Pending { groups, mut folds, values } = pending;
        if groups.rows.is_empty() {
            return Ok(());
        }
        let (keys, count) = (groups.keys.into_keys()?, groups.rows.len());
        let threads =
            parallel::threads_for(tick.session, values.iter().map(|v| v.rows.len()).sum());
        // Each table is met on a thread of its own. That of the groups has no distinct values.
        let values = self.distinct_arguments().into_iter().zip(values).map(Some);
        let jobs = [None].into_iter().chain(values).zip(tables.iter_mut()).collect();
        let met = parallel::map(threads, jobs, |(values, table)| match values {
            None => Touched::new(keys.clone(), groups.rows.clone(), table).map(Either::Left),
            Some((argument, counts)) => {
                Self::merge_values(argument, counts, &keys, table).map(Either::Right)
            }
        })?;
        let (mut touched, crossings): (Vec<_>, Vec<_>) =
            met.into_iter().partition_map(|either| either);
        let touched = touched.remove(0);
        for crossing in crossings.iter().flatten() {
            for (call, fold) in self.calls.iter().zip(&mut folds) {
                if call.distinct && call.argument == crossing.argument {
                    fold.add(&crossing.values, &crossing.groups, count, crossing.sign)?;
                }
            }
        }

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
