//! What a few batches of a table say about all of it.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::DFSchema;
use datafusion::common::cast::as_boolean_array;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use itertools::Itertools;
use lakefeed_lake::{Part, Table};
use rayon::prelude::*;

use crate::prune::Pruner;
use crate::types::conform;

const SAMPLED_PARTS: usize = 4;
const ROWS_PER_PART: usize = 8 << 10;

pub(super) struct Sampler {
    table: Table,
    schema: SchemaRef,
    distinct: RefCell<HashMap<usize, f64>>,
}

impl Sampler {
    /// `schema` is the table's as SQL sees it.
    pub(super) fn new(table: Table, schema: SchemaRef) -> Self {
        Self { table, schema, distinct: RefCell::default() }
    }

    pub(super) fn rows(&self) -> f64 {
        self.table.rows() as f64
    }

    /// About how many rows pass a filter.
    pub(super) fn passing(&self, state: &dyn Session, filter: Expr) -> Result<f64> {
        let filter = unnormalize_col(filter);
        let pruner = Pruner::new(state, &self.table, &self.schema, filter.clone())?;
        let parts = pruner.narrow(self.table.parts())?;
        let candidates = self.rows().min(parts.iter().map(Part::stored_rows).sum::<usize>() as f64);
        let used = filter.column_refs().into_iter().map(|used| self.schema.index_of(&used.name));
        let rows = self.sample(&parts, &used.collect::<Result<Vec<_>, _>>()?)?;
        let test = state.create_physical_expr(filter, &DFSchema::try_from(rows.schema())?)?;
        let passed = test.evaluate(&rows)?.into_array(rows.num_rows())?;
        // That no sampled row passes does not show that none does.
        let passed = (as_boolean_array(&passed)?.true_count() as f64).max(0.5);
        Ok(candidates * passed / rows.num_rows().max(1) as f64)
    }

    /// About how many values a column has.
    pub(super) fn distinct(&self, column: usize) -> f64 {
        let count = || self.count_distinct(column).unwrap_or(self.rows());
        *self.distinct.borrow_mut().entry(column).or_insert_with(count)
    }

    /// The more values two halves of the sample share, the fewer there are in all. Unlike the
    /// repeats within one half, this is not misled by equal values that are stored together.
    fn count_distinct(&self, column: usize) -> Result<f64> {
        let rows = self.sample(&self.table.parts(), &[column])?;
        let mut hashes = vec![0; rows.num_rows()];
        create_hashes(rows.columns(), &RandomState::default(), &mut hashes)?;
        let (first, second) = hashes.split_at(hashes.len() / 2);
        let [first, second] = [first, second].map(HashSet::<_, RandomState>::from_iter);
        let shared = first.intersection(&second).count() as f64;
        let seen = (first.len() + second.len()) as f64 - shared;
        let if_none_recur = self.rows() * seen / hashes.len().max(1) as f64;
        let by_overlap = (first.len() * second.len()) as f64 / shared;
        Ok(by_overlap.min(if_none_recur).max(seen))
    }

    /// The first rows of a few parts, which are spread evenly over the stored rows.
    fn sample(&self, parts: &[Part], columns: &[usize]) -> Result<RecordBatch> {
        let schema = Arc::new(self.schema.project(columns)?);
        let ends = parts.iter().scan(0, |end, part| {
            *end += part.stored_rows();
            Some(*end)
        });
        let ends = ends.collect_vec();
        let step = ends.last().map_or(0, |all| all / SAMPLED_PARTS);
        let picked =
            (0..SAMPLED_PARTS).map(|n| ends.partition_point(|end| *end <= n * step + step / 2));
        let picked = picked.dedup().filter_map(|at| parts.get(at)).collect_vec();
        let first_rows = picked.par_iter().map(|part| {
            let Some(rows) = part.read(columns)?.next().transpose()? else { return Ok(None) };
            Ok(Some(conform(&schema, &rows.slice(0, rows.num_rows().min(ROWS_PER_PART)))?))
        });
        let batches: Vec<_> = first_rows.collect::<Result<_>>()?;
        Ok(concat_batches(&schema, batches.iter().flatten())?)
    }
}
