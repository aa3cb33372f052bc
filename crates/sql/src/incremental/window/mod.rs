//! The common window functions, for many partitions at once. DataFusion works on one partition,
//! and for most functions one row, at a time.

mod calls;

use std::ops::Range;

use anyhow::Result;
use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{LexicographicalComparator, SortColumn, SortOptions};
use arrow::datatypes::SchemaRef;
use itertools::Itertools;

pub(super) use self::calls::{Call, Edge, Function};
use super::keys::{Equal, Groups, pick};
use super::node::{Projector, evaluate};
use crate::types::assemble;

/// Calls that share their partitions and order.
pub(super) struct Window {
    pub partition_by: Projector,
    pub order_by: Projector,
    pub directions: Vec<SortOptions>,
    pub calls: Vec<Call>,
    /// The input's columns, then one for each call.
    pub schema: SchemaRef,
}

pub(super) enum Stage {
    Window(Window),
    Project(Projector),
}

/// Where a row stands among the sorted rows.
#[derive(Clone)]
struct Place {
    partition: Range<u32>,
    /// The rows that tie with it, itself included.
    peers: Range<u32>,
}

/// Runs the stages on whole partitions.
pub(super) fn run(stages: &[Stage], rows: RecordBatch) -> Result<RecordBatch> {
    stages.iter().try_fold(rows, |rows, stage| match stage {
        Stage::Window(window) => window.apply(&rows),
        Stage::Project(projector) => projector.apply(&rows),
    })
}

impl Window {
    fn apply(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let (order, places) = self.sort(rows)?;
        let sorted = match order.is_sorted() {
            true => rows.clone(),
            false => assemble(rows.schema_ref(), &pick(rows.columns(), &order)?, order.len())?,
        };
        let mut columns = sorted.columns().to_vec();
        for (call, field) in self.calls.iter().zip(&self.schema.fields()[rows.num_columns()..]) {
            let arguments: Vec<ArrayRef> =
                call.arguments.iter().map(|argument| evaluate(argument, &sorted)).try_collect()?;
            columns.push(call.evaluate(&arguments, &places, field.data_type())?);
        }
        Ok(assemble(&self.schema, &columns, order.len())?)
    }

    /// The rows partition by partition, each in its order.
    fn sort(&self, rows: &RecordBatch) -> Result<(Vec<u32>, Vec<Place>)> {
        let count = rows.num_rows();
        let groups = Groups::new(self.partition_by.apply(rows)?.columns().to_vec(), count)?;
        let by = self.order_by.apply(rows)?;
        let sort_columns = by.columns().iter().zip(&self.directions).map(|(values, options)| {
            SortColumn { values: values.clone(), options: Some(*options) }
        });
        let comparator = LexicographicalComparator::try_new(&sort_columns.collect_vec())?;
        let equal = Equal::new(by.columns(), by.columns())?;
        let needs_peers = self.calls.iter().any(Call::needs_peers);
        let ties = |a: &u32, b: &u32| !needs_peers || equal.rows(*a as usize, *b as usize);

        let (mut order, mut places) = (Vec::with_capacity(count), Vec::with_capacity(count));
        let members = groups.members();
        for group in 0..groups.count() as u32 {
            let start = order.len();
            order.extend_from_slice(members.of(&group));
            // This sort is quick on rows that arrive in order, as events mostly do.
            order[start..].sort_by(|a, b| comparator.compare(*a as usize, *b as usize));
            let partition = start as u32..order.len() as u32;
            for peers in order[start..].chunk_by(ties) {
                let end = places.len() + peers.len();
                let peers = places.len() as u32..end as u32;
                places.resize(end, Place { partition: partition.clone(), peers });
            }
        }
        Ok((order, places))
    }
}
