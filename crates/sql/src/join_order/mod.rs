//! Chooses the order of a query's joins, and which side of each is hashed, from samples of its
//! tables. DataFusion alone joins in the order that the query was written in.
//!
//! The plans of incremental models are left as written, since their state must not depend on data.

mod estimate;
mod graph;
mod narrow;
mod sample;

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Projection};
use itertools::Itertools;

use self::estimate::{Estimated, PASSING, key_space};
use self::graph::Graph;

/// Up to here, one shared hash table costs less than sending each row to a partition's own.
const SHARED_TABLE_ROWS: usize = 2 << 20;
const SHARED_TABLE_BYTES: usize = 64 << 20;

/// The settings for running a plan that [`order_joins`] made.
pub(crate) fn keep_order(state: &mut SessionState) {
    let options = &mut state.config_mut().options_mut().optimizer;
    options.join_reordering = false;
    options.hash_join_single_partition_threshold_rows = SHARED_TABLE_ROWS;
    options.hash_join_single_partition_threshold = SHARED_TABLE_BYTES;
}

/// Takes an optimized plan. It reads from the lake.
pub(crate) fn order_joins(state: &SessionState, plan: LogicalPlan) -> Result<LogicalPlan> {
    let ordered = plan.transform_down_with_subqueries(|plan| {
        if !matches!(plan, LogicalPlan::Join(_)) {
            return Ok(Transformed::no(plan));
        }
        let plan = tokio::task::block_in_place(|| arrange(state, &plan).map(|it| it.plan))?;
        let plan = Arc::unwrap_or_clone(plan);
        Ok(Transformed::new(plan, true, TreeNodeRecursion::Jump))
    });
    Ok(ordered?.data)
}

/// The same rows and columns, with the joins in their best order.
fn arrange(state: &SessionState, plan: &LogicalPlan) -> Result<Estimated> {
    let LogicalPlan::Join(join) = plan else {
        let inputs: Vec<_> = plan.inputs().iter().map(|it| arrange(state, it)).try_collect()?;
        let mut arranged = inputs.iter().map(|input| input.plan.as_ref().clone());
        let plan = plan
            .clone()
            .map_children(|own| Ok(Transformed::yes(arranged.next().unwrap_or(own))))?;
        let plan =
            plan.data.map_subqueries(|query| order_joins(state, query).map(Transformed::yes))?;
        return Ok(Estimated::of(state, plan.data, &inputs));
    };
    let joined = match Graph::of(plan) {
        Some(graph) => graph.join(state, plan.schema())?,
        None => {
            let sides = [arrange(state, &join.left)?, arrange(state, &join.right)?];
            let space = key_space(sides.each_ref(), join.on.iter().map(|(l, r)| (l, r)));
            let rows = joined_rows(join, [sides[0].rows, sides[1].rows], space);
            join_sides(join, sides, rows)?
        }
    };
    let columns = plan.schema().columns().into_iter().map(Expr::Column).collect_vec();
    let values = columns.iter().map(|column| joined.values(column)).collect();
    let as_written = Projection::try_new_with_schema(columns, joined.plan, plan.schema().clone())?;
    let rows = [joined.rows, joined.unfiltered_rows];
    Ok(Estimated::new(LogicalPlan::Projection(as_written), rows, values))
}

fn joined_rows(join: &Join, [left, right]: [f64; 2], key_space: f64) -> f64 {
    let pairs = left * right / key_space;
    let unmatched = |own: f64| (own - pairs).max(own * PASSING);
    match join.join_type {
        JoinType::Inner => pairs,
        JoinType::Left => pairs.max(left),
        JoinType::Right => pairs.max(right),
        JoinType::Full => pairs.max(left).max(right),
        JoinType::LeftSemi => pairs.min(left),
        JoinType::RightSemi => pairs.min(right),
        // A further condition leaves it open how many rows match.
        JoinType::LeftAnti if join.filter.is_none() => unmatched(left),
        JoinType::RightAnti if join.filter.is_none() => unmatched(right),
        JoinType::LeftAnti | JoinType::LeftMark => left,
        JoinType::RightAnti | JoinType::RightMark => right,
    }
}

/// Joins two sides in the manner of `like`, with the smaller on the left, which is hashed.
fn join_sides(like: &Join, mut sides: [Estimated; 2], rows: f64) -> Result<Estimated> {
    let (mut on, mut kind) = (like.on.clone(), like.join_type);
    if sides[1].rows < sides[0].rows && !like.null_aware {
        sides.reverse();
        on.iter_mut().for_each(|(left, right)| std::mem::swap(left, right));
        kind = kind.swap();
    }
    let [left, right] = sides.each_ref().map(|side| side.plan.clone());
    let Join { filter, join_constraint, null_equality, null_aware, .. } = like.clone();
    let join =
        Join::try_new(left, right, on, filter, kind, join_constraint, null_equality, null_aware)?;
    let shown = match kind {
        JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => &sides[..1],
        JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => &sides[1..],
        _ => &sides[..],
    };
    let columns = shown.iter().flat_map(|side| side.columns.clone()).collect();
    let unfiltered_rows = shown.iter().map(|side| side.unfiltered_rows).fold(rows, f64::max);
    Ok(Estimated::new(LogicalPlan::Join(join), [rows, unfiltered_rows], columns))
}

/// Drops the columns that nothing reads any more.
fn keep_columns(input: Estimated, needed: &HashSet<&Column>) -> Result<Estimated> {
    let schema = input.plan.schema();
    let kept = needed.iter().filter_map(|column| schema.maybe_index_of_column(column));
    let kept = kept.sorted().dedup().collect_vec();
    let columns = kept.iter().map(|at| Expr::from(schema.qualified_field(*at))).collect();
    let values = kept.iter().map(|at| input.columns[*at].clone()).collect();
    let plan = LogicalPlan::Projection(Projection::try_new(columns, input.plan.clone())?);
    Ok(Estimated::new(plan, [input.rows, input.unfiltered_rows], values))
}
