//! The aggregates whose value follows from their old value and the changes.

use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, make_comparator};
use arrow::compute::{SortOptions, interleave};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use datafusion::logical_expr::{AggregateUDF, EmitTo, GroupsAccumulator};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::Column;

use crate::error::evaluation;
use crate::totals::Totals;
use crate::types::{convert, schema_of};

/// An aggregate as planned.
pub(super) enum Function {
    Count,
    Sum(Totals),
    Extreme { call: Arc<AggregateFunctionExpr>, largest: bool },
}

impl Function {
    /// `None` if the aggregate has to see all rows of a group again.
    pub(super) fn new(
        udf: &Arc<AggregateUDF>,
        input: &DataType,
        output: &DataType,
    ) -> Option<Self> {
        match udf.name() {
            "count" => Some(Self::Count),
            "sum" | "avg" => Totals::new(input, output, udf.name() == "avg").map(Self::Sum),
            "min" | "max" | "bool_and" | "bool_or" => {
                let compared = if input.is_floating() { DataType::Int64 } else { input.clone() };
                let call =
                    AggregateExprBuilder::new(udf.clone(), vec![Arc::new(Column::new("x", 0))]);
                let call =
                    call.schema(schema_of([("x", compared)])).alias("extreme").build().ok()?;
                let supported = call.groups_accumulator_supported() && !input.is_nested();
                let largest = matches!(udf.name(), "max" | "bool_or");
                supported.then(|| Self::Extreme { call: call.into(), largest })
            }
            _ => None,
        }
    }

    /// The columns that are stored for it after its value.
    pub(super) fn extra_columns(&self) -> Vec<DataType> {
        match self {
            Self::Sum(totals) => {
                totals.state_types()[usize::from(totals.is_own_state())..].to_vec()
            }
            _ => Vec::new(),
        }
    }

    pub(super) fn start(&self) -> Result<Fold> {
        Ok(match self {
            Self::Count => Fold::Count(Vec::new()),
            Self::Sum(totals) => Fold::Sum(totals.clone()),
            Self::Extreme { call, largest } => {
                let compared = call.field().data_type().clone();
                let [mut added, mut removed] =
                    [call.create_groups_accumulator()?, call.create_groups_accumulator()?];
                // Until it has seen a NULL, an accumulator takes every group to have a value.
                widen(added.as_mut(), &compared, 1)?;
                widen(removed.as_mut(), &compared, 1)?;
                Fold::Extreme { added, removed, compared, largest: *largest }
            }
        })
    }
}

/// What the changes so far do to one aggregate, by group.
pub(super) enum Fold {
    Count(Vec<i64>),
    Sum(Totals),
    Extreme {
        added: Box<dyn GroupsAccumulator>,
        removed: Box<dyn GroupsAccumulator>,
        compared: DataType,
        largest: bool,
    },
}

/// Makes room for this many groups, by adding a NULL.
fn widen(extremes: &mut dyn GroupsAccumulator, values: &DataType, groups: usize) -> Result<()> {
    Ok(extremes.update_batch(&[arrow::array::new_null_array(values, 1)], &[0], None, groups)?)
}

/// Flips a float's bits to an integer of the same order, or back, so that NaN has a place too.
fn ordered_bits(bits: i64) -> i64 {
    bits ^ (((bits >> 63) as u64) >> 1) as i64
}

fn comparable(values: &ArrayRef) -> Result<ArrayRef> {
    if !values.data_type().is_floating() {
        return Ok(values.clone());
    }
    let wide = convert(values, &DataType::Float64)?;
    let bits = |value: f64| ordered_bits(value.to_bits() as i64);
    Ok(Arc::new(wide.as_primitive::<Float64Type>().unary::<_, Int64Type>(bits)))
}

fn restore(values: ArrayRef, original: &DataType) -> Result<ArrayRef> {
    if !original.is_floating() {
        return Ok(values);
    }
    let float = |bits: i64| f64::from_bits(ordered_bits(bits) as u64);
    let wide: Float64Array = values.as_primitive::<Int64Type>().unary(float);
    Ok(convert(&(Arc::new(wide) as ArrayRef), original)?)
}

impl Fold {
    /// Adds values to their groups (`sign` 1), or takes them out (`sign` -1).
    pub(super) fn add(
        &mut self,
        values: &ArrayRef,
        groups: &[usize],
        group_count: usize,
        sign: i64,
    ) -> Result<()> {
        match self {
            Self::Count(counts) => {
                counts.resize(group_count, 0);
                match values.logical_nulls() {
                    Some(nulls) => {
                        nulls.valid_indices().for_each(|row| counts[groups[row]] += sign)
                    }
                    None => groups.iter().for_each(|group| counts[*group] += sign),
                }
            }
            Self::Sum(totals) => {
                totals.resize(group_count);
                totals.add(values, |row| groups[row], sign).map_err(evaluation)?;
            }
            Self::Extreme { added, removed, .. } => {
                let side = if sign > 0 { added } else { removed };
                side.update_batch(&[comparable(values)?], groups, None, group_count)?;
            }
        }
        Ok(())
    }

    /// Merges with the stored columns of the groups `stored_groups`, and returns the columns to
    /// store for all groups. Where a group's extreme has left, it is marked in `stale`.
    pub(super) fn finish(
        self,
        stored: &[ArrayRef],
        stored_groups: &[u32],
        stale: &mut [bool],
    ) -> Result<Vec<ArrayRef>> {
        let group_count = stale.len();
        match self {
            Self::Count(mut counts) => {
                counts.resize(group_count, 0);
                let old = stored[0].as_primitive::<Int64Type>().values();
                stored_groups.iter().zip(old).for_each(|(group, n)| counts[*group as usize] += n);
                Ok(vec![Arc::new(Int64Array::from(counts))])
            }
            Self::Sum(mut totals) => {
                totals.resize(group_count);
                let state = &stored[stored.len() - 2..];
                totals.merge(state, |row| stored_groups[row] as usize).map_err(evaluation)?;
                let mut columns = vec![totals.values().map_err(evaluation)?];
                columns.extend(match totals.is_own_state() {
                    true => vec![totals.counts()],
                    false => totals.state(),
                });
                Ok(columns)
            }
            Self::Extreme { added, removed, compared, largest } => {
                let best = |mut side: Box<dyn GroupsAccumulator>| -> Result<ArrayRef> {
                    widen(side.as_mut(), &compared, group_count)?;
                    Ok(side.evaluate(EmitTo::All)?)
                };
                let (added, removed, old) = (best(added)?, best(removed)?, comparable(&stored[0])?);
                // The better value sorts first, and NULL last.
                let order = SortOptions { descending: largest, nulls_first: false };
                let added_to_old = make_comparator(&added, &old, order)?;
                let removed_to_old = make_comparator(&removed, &old, order)?;
                let mut picks: Vec<_> = (0..group_count).map(|group| (0, group)).collect();
                for (row, group) in stored_groups.iter().map(|g| *g as usize).enumerate() {
                    if added_to_old(group, row).is_gt() {
                        picks[group] = (1, row);
                        stale[group] |= removed_to_old(group, row).is_le();
                    }
                }
                let merged = interleave(&[added.as_ref(), old.as_ref()], &picks)?;
                Ok(vec![restore(merged, stored[0].data_type())?])
            }
        }
    }

    pub(super) fn size_bytes(&self) -> usize {
        match self {
            Self::Count(counts) => size_of_val(counts.as_slice()),
            Self::Sum(totals) => totals.size_bytes(),
            Self::Extreme { added, removed, .. } => added.size() + removed.size(),
        }
    }
}
