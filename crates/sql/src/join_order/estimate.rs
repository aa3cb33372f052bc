//! How many rows a plan gives, and how many values each of its columns has.

use std::rc::Rc;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use itertools::Itertools;

use super::sample::Sampler;
use crate::scan::LakeTable;

/// The share of rows that is taken to pass a test which was not tried on a sample.
pub(super) const PASSING: f64 = 0.25;
/// The rows of what is no lake table, such as a table function.
const UNKNOWN_ROWS: f64 = 1000.0;
const ELEMENTS_PER_LIST: f64 = 4.0;

/// The values of a column before any filter.
#[derive(Clone)]
pub(super) enum Values {
    /// Sampled only if a join or a group asks.
    Stored(Rc<Sampler>, usize),
    About(f64),
}

#[derive(Clone)]
pub(super) struct Estimated {
    pub plan: Arc<LogicalPlan>,
    pub rows: f64,
    /// The rows that it would have without its filters.
    pub unfiltered_rows: f64,
    pub columns: Vec<Values>,
}

impl Estimated {
    /// Columns beyond those that are known count as unique.
    pub(super) fn new(
        plan: LogicalPlan,
        [rows, unfiltered_rows]: [f64; 2],
        mut columns: Vec<Values>,
    ) -> Self {
        let rows = rows.max(1.0);
        let unfiltered_rows = unfiltered_rows.max(rows);
        columns.resize(plan.schema().fields().len(), Values::About(unfiltered_rows));
        Self { plan: plan.into(), rows, unfiltered_rows, columns }
    }

    /// An expression over one column is taken to have as many values as the column.
    pub(super) fn values(&self, expr: &Expr) -> Values {
        let only = expr.column_refs().into_iter().exactly_one().ok();
        let position = only.and_then(|column| self.plan.schema().maybe_index_of_column(column));
        position.map_or(Values::About(self.unfiltered_rows), |at| self.columns[at].clone())
    }

    pub(super) fn distinct(&self, expr: &Expr) -> f64 {
        match self.values(expr) {
            Values::Stored(sampler, column) => sampler.distinct(column).max(1.0),
            Values::About(count) => count,
        }
    }

    /// Of any plan but a join, given its inputs.
    pub(super) fn of(state: &dyn Session, plan: LogicalPlan, inputs: &[Self]) -> Self {
        let input = match (&plan, inputs) {
            (LogicalPlan::TableScan(scan), _) if let Some(scan) = Self::scan(state, scan) => {
                return scan;
            }
            (_, [input]) => input,
            (_, []) => {
                let rows = plan.max_rows().map_or(UNKNOWN_ROWS, |rows| rows as f64);
                return Self::new(plan, [rows; 2], Vec::new());
            }
            _ => {
                let rows = inputs.iter().map(|input| input.rows).sum();
                return Self::new(plan, [rows; 2], inputs[0].columns.clone());
            }
        };
        let values = |exprs: &[Expr]| exprs.iter().map(|expr| input.values(expr)).collect();
        let (mut rows, mut columns) = ([input.rows, input.unfiltered_rows], input.columns.clone());
        match &plan {
            LogicalPlan::Projection(projection) => columns = values(&projection.expr),
            LogicalPlan::Filter(filter) if !is_filtered_scan(&filter.input) => {
                rows[0] *= PASSING.powi(split_conjunction(&filter.predicate).len() as i32);
            }
            LogicalPlan::Aggregate(node) => {
                let groups: f64 = node.group_expr.iter().map(|key| input.distinct(key)).product();
                (rows, columns) = (rows.map(|rows| rows.min(groups)), values(&node.group_expr));
            }
            LogicalPlan::Unnest(_) => {
                (rows, columns) = (rows.map(|rows| rows * ELEMENTS_PER_LIST), Vec::new());
            }
            _ => {}
        }
        rows[0] = plan.max_rows().map_or(rows[0], |most| rows[0].min(most as f64));
        Self::new(plan, rows, columns)
    }

    fn scan(state: &dyn Session, scan: &TableScan) -> Option<Self> {
        let provider = source_as_provider(&scan.source).ok()?;
        let table = provider.downcast_ref::<LakeTable>()?.table();
        let sampler = Rc::new(Sampler::new(table.clone(), provider.schema()));
        let all = sampler.rows();
        // What fails here is the query's to report, if it meets the same rows.
        let passing = |filter| sampler.passing(state, filter).unwrap_or(all * PASSING);
        let rows = conjunction(scan.filters.iter().cloned()).map_or(all, passing);
        let columns = scan.projection.clone().unwrap_or_else(|| table.all_columns());
        let columns = columns.into_iter().map(|at| Values::Stored(sampler.clone(), at)).collect();
        Some(Self::new(LogicalPlan::TableScan(scan.clone()), [rows, all], columns))
    }
}

/// A filter above such a scan repeats the tests that the scan's estimate has counted.
fn is_filtered_scan(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::TableScan(scan) => !scan.filters.is_empty(),
        LogicalPlan::Projection(projection) => is_filtered_scan(&projection.input),
        _ => false,
    }
}

/// How many combinations of values some pairs of equal keys have. One in so many pairs of rows match.
pub(super) fn key_space<'a>(
    [left, right]: [&Estimated; 2],
    keys: impl Iterator<Item = (&'a Expr, &'a Expr)>,
) -> f64 {
    let each = keys.map(|(own, other)| left.distinct(own).max(right.distinct(other))).collect_vec();
    // The columns of a compound key are seldom independent.
    let together = left.unfiltered_rows.min(right.unfiltered_rows).min(each.iter().product());
    each.into_iter().fold(together, f64::max)
}
