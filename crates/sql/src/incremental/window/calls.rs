//! One window function over sorted rows.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, Int64Array, UInt32Array, UInt64Array, make_comparator};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{SortOptions, is_not_null, take};
use arrow::datatypes::DataType;
use datafusion::physical_expr::PhysicalExpr;

use super::Place;
use crate::error::evaluation;
use crate::totals::Totals;
use crate::types::convert;

pub(in crate::incremental) enum Function {
    RowNumber,
    Rank,
    DenseRank,
    /// The value so many rows ahead, or else the second argument.
    Shift(i64),
    FirstValue,
    LastValue,
    Count,
    Sum(Totals),
    Extreme {
        largest: bool,
    },
}

/// The first or the last row of a frame.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::incremental) enum Edge {
    Partition,
    Peers,
    Ahead(i64),
}

pub(in crate::incremental) struct Call {
    pub function: Function,
    pub arguments: Vec<Arc<dyn PhysicalExpr>>,
    pub frame: [Edge; 2],
}

impl Call {
    pub(in crate::incremental) fn needs_peers(&self) -> bool {
        matches!(self.function, Function::Rank | Function::DenseRank)
            || self.frame.contains(&Edge::Peers)
    }

    /// Neither end of a frame lies before that of the row before.
    fn frame(&self, row: u32, Place { partition, peers }: &Place) -> Range<usize> {
        let at = |rows: i64| {
            rows.saturating_add(row.into()).clamp(partition.start.into(), partition.end.into())
        };
        let start = match self.frame[0] {
            Edge::Partition => partition.start as usize,
            Edge::Peers => peers.start as usize,
            Edge::Ahead(rows) => at(rows) as usize,
        };
        let end = match self.frame[1] {
            Edge::Partition => partition.end as usize,
            Edge::Peers => peers.end as usize,
            Edge::Ahead(rows) => at(rows.saturating_add(1)) as usize,
        };
        start..end.max(start)
    }

    pub(super) fn evaluate(
        &self,
        arguments: &[ArrayRef],
        places: &[Place],
        output: &DataType,
    ) -> Result<ArrayRef> {
        let rows = || (0..places.len() as u32).zip(places);
        let frames = rows().map(|(row, place)| self.frame(row, place));
        let number = |row: u32, place: &Place| u64::from(row - place.partition.start + 1);
        let picks: UInt32Array = match &self.function {
            Function::RowNumber => return Ok(ranks(rows().map(|(row, place)| number(row, place)))),
            Function::Rank => {
                return Ok(ranks(places.iter().map(|place| number(place.peers.start, place))));
            }
            Function::DenseRank => {
                let mut rank = 0;
                return Ok(ranks(rows().map(|(row, place)| {
                    rank *= u64::from(row != place.partition.start);
                    rank += u64::from(row == place.peers.start);
                    rank
                })));
            }
            Function::Count => return Ok(counts(&arguments[0], frames)),
            Function::Sum(totals) => {
                let sums = totals.over_frames(&arguments[0], frames);
                return sums.and_then(|sums| sums.values()).map_err(evaluation);
            }
            Function::Shift(ahead) => {
                let shifted = rows().map(|(row, place)| {
                    let other = u32::try_from(ahead.saturating_add(row.into())).ok();
                    other.filter(|other| place.partition.contains(other))
                });
                shifted.collect()
            }
            Function::FirstValue => frames.map(|mut rows| rows.next().map(|n| n as u32)).collect(),
            Function::LastValue => frames.map(|rows| rows.last().map(|n| n as u32)).collect(),
            Function::Extreme { largest } => extremes(&arguments[0], frames, *largest)?,
        };
        let values = convert(&take(&arguments[0], &picks, None)?, output)?;
        match arguments.get(1) {
            Some(default) => Ok(zip(&is_not_null(&picks)?, &values, &convert(default, output)?)?),
            None => Ok(values),
        }
    }
}

fn ranks(ranks: impl Iterator<Item = u64>) -> ArrayRef {
    Arc::new(UInt64Array::from(ranks.collect::<Vec<_>>()))
}

fn counts(values: &ArrayRef, frames: impl Iterator<Item = Range<usize>>) -> ArrayRef {
    let nulls = values.logical_nulls();
    let mut before = vec![0; values.len() + 1];
    for row in 0..values.len() {
        before[row + 1] = before[row] + i64::from(nulls.as_ref().is_none_or(|n| n.is_valid(row)));
    }
    Arc::new(Int64Array::from_iter_values(frames.map(|rows| before[rows.end] - before[rows.start])))
}

/// The row that has the best value of each frame.
fn extremes(
    values: &ArrayRef,
    frames: impl Iterator<Item = Range<usize>>,
    largest: bool,
) -> Result<UInt32Array> {
    let compare = make_comparator(values, values, SortOptions::new(largest, false))?;
    // The rows that no later one beats, the best first.
    let (mut leaders, mut entered) = (VecDeque::new(), 0);
    let best = frames.map(|frame| {
        for row in entered..frame.end {
            while leaders.pop_back_if(|last| compare(row, *last).is_le()).is_some() {}
            leaders.push_back(row);
        }
        entered = frame.end;
        while leaders.pop_front_if(|first| *first < frame.start).is_some() {}
        leaders.front().map(|row| *row as u32)
    });
    Ok(best.collect())
}
