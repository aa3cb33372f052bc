//! Makes a model's result depend on its input rows alone, not on the order they are read in.
//! Wherever SQL leaves a choice among rows, their values decide.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{
    Distinct, DistinctOn, Expr, ExprSchemable, FetchType, Limit, LogicalPlan, LogicalPlanBuilder,
    Projection, SkipType, Sort, SortExpr, Window, WindowFrameBound, WindowFrameUnits, col, lit,
};
use itertools::Itertools;

use crate::semantics::one_zero;

/// Aggregates whose result shows the order of their input.
const ORDERED_AGGREGATES: [&str; 5] =
    ["array_agg", "string_agg", "first_value", "last_value", "nth_value"];

/// Takes an optimized plan, in which only the columns that matter are left to compare.
pub(crate) fn break_ties(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewritten = plan.transform_up_with_subqueries(|plan| {
        Ok(Transformed::yes(match plan {
            LogicalPlan::Limit(limit) => order_limit(limit)?,
            LogicalPlan::Window(window) => order_window(window)?,
            LogicalPlan::Aggregate(mut aggregate) => {
                for call in &mut aggregate.aggr_expr {
                    order_aggregate(call, &aggregate.input);
                }
                LogicalPlan::Aggregate(aggregate)
            }
            other => other,
        }))
    });
    Ok(rewritten?.data)
}

/// Turns `DISTINCT ON` into the first row of each partition. As DataFusion plans it, each column
/// would break ties by itself, and a result could mix the values of several rows.
pub(crate) fn rank_distinct_on(plan: LogicalPlan) -> Result<LogicalPlan> {
    const PLACE: &str = "__place";
    let rewritten = plan.transform_up_with_subqueries(|plan| {
        let LogicalPlan::Distinct(Distinct::On(distinct)) = plan else {
            return Ok(Transformed::no(plan));
        };
        let DistinctOn { on_expr, select_expr, sort_expr, input, schema } = distinct;
        let mut by_keys = sort_expr.unwrap_or_default();
        let within = by_keys.split_off(on_expr.len().min(by_keys.len()));
        let keys = on_expr.into_iter().map(|key| one_zero(key.unalias(), input.schema())).collect();
        let mut place = WindowFunction::new(row_number_udwf(), Vec::new());
        (place.params.partition_by, place.params.order_by) = (keys, within);
        let mut firsts = LogicalPlanBuilder::from(input)
            .window([Expr::from(place).alias(PLACE)])?
            .filter(col(PLACE).eq(lit(1u64)))?;
        if !by_keys.is_empty() {
            firsts = firsts.sort(by_keys)?;
        }
        let named = select_expr.into_iter().zip(schema.iter()).map(|(expr, (table, field))| {
            expr.unalias().alias_qualified(table.cloned(), field.name())
        });
        Ok(Transformed::yes(firsts.project(named)?.build()?))
    });
    Ok(rewritten?.data)
}

fn is_sortable(data_type: &DataType) -> bool {
    match data_type {
        DataType::Map(..) | DataType::Union(..) | DataType::Null => false,
        DataType::List(item) => is_sortable(item.data_type()),
        DataType::Struct(fields) => fields.iter().all(|field| is_sortable(field.data_type())),
        _ => true,
    }
}

fn extend_order(order: &mut Vec<SortExpr>, by: impl IntoIterator<Item = Expr>, on: &LogicalPlan) {
    for expr in by {
        let sortable = expr.get_type(on.schema()).is_ok_and(|found| is_sortable(&found));
        if sortable && order.iter().all(|sort| sort.expr != expr) {
            order.push(expr.sort(true, false));
        }
    }
}

pub(crate) fn columns(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

fn is_sorted(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Projection(projection) => is_sorted(&projection.input),
        LogicalPlan::SubqueryAlias(alias) => is_sorted(&alias.input),
        other => matches!(other, LogicalPlan::Sort(_)),
    }
}

/// Leaves the limit directly above a sort on every column.
fn order_limit(mut limit: Limit) -> Result<LogicalPlan> {
    let mut sort = match limit.input.as_ref().clone() {
        LogicalPlan::Sort(sort) => sort,
        above_sort if is_sorted(&above_sort) => {
            let moved = above_sort.map_children(|input| {
                order_limit(Limit { input: input.into(), ..limit.clone() }).map(Transformed::yes)
            });
            return Ok(moved?.data);
        }
        _ => Sort { expr: Vec::new(), input: limit.input.clone(), fetch: None },
    };
    extend_order(&mut sort.expr, columns(&sort.input), &sort.input);
    if let (SkipType::Literal(skip), FetchType::Literal(Some(fetch))) =
        (limit.get_skip_type()?, limit.get_fetch_type()?)
    {
        sort.fetch = Some(skip.saturating_add(fetch));
    }
    if !sort.expr.is_empty() {
        limit.input = Arc::new(LogicalPlan::Sort(sort));
    }
    Ok(LogicalPlan::Limit(limit))
}

fn order_aggregate(expr: &mut Expr, input: &LogicalPlan) {
    if let Expr::AggregateFunction(mut call) = expr.clone().unalias_nested().data
        && ORDERED_AGGREGATES.contains(&call.func.name())
    {
        extend_order(&mut call.params.order_by, [call.params.args[0].clone()], input);
        let name = expr.schema_name().to_string();
        *expr = Expr::AggregateFunction(call).alias(name);
    }
}

pub(crate) fn window_call(expr: &Expr) -> Option<&WindowFunction> {
    match expr {
        Expr::Alias(alias) => window_call(&alias.expr),
        Expr::WindowFunction(call) => Some(call),
        _ => None,
    }
}

/// Orders the peers of a call that tells them apart. Others, such as `rank`, must see them as equal.
fn order_peers(expr: &Expr, input: &LogicalPlan) -> Expr {
    let Some(mut call) = window_call(expr).cloned() else { return expr.clone() };
    let frame = &mut call.params.window_frame;
    let whole = frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
    let name = call.fun.name();
    let by_position = match name {
        "rank" | "dense_rank" | "percent_rank" | "cume_dist" => false,
        "row_number" | "ntile" | "lag" | "lead" => true,
        "first_value" if frame.start_bound.is_unbounded() => {
            frame.units == WindowFrameUnits::Rows
                || whole
                || frame.end_bound == WindowFrameBound::CurrentRow
        }
        _ if whole => ORDERED_AGGREGATES.contains(&name),
        _ => frame.units == WindowFrameUnits::Rows,
    };
    if !by_position {
        return expr.clone();
    }
    if frame.units != WindowFrameUnits::Rows {
        *frame = datafusion::logical_expr::WindowFrame::new((!whole).then_some(true));
    }
    let partition = call.params.partition_by.clone();
    let others = columns(input).into_iter().filter(|column| !partition.contains(column));
    extend_order(&mut call.params.order_by, others, input);
    Expr::from(call).alias(expr.schema_name().to_string())
}

/// The calls of one node must share their order, so each order gets a node.
fn order_window(window: Window) -> Result<LogicalPlan> {
    let mut calls: Vec<_> =
        window.window_expr.iter().map(|call| order_peers(call, &window.input)).collect();
    let order = |expr: &Expr| {
        window_call(expr).map(|c| (c.params.partition_by.clone(), c.params.order_by.clone()))
    };
    if calls.iter().map(order).all_equal() {
        return Ok(LogicalPlan::Window(Window { window_expr: calls, ..window }));
    }
    let mut plan = LogicalPlanBuilder::from(window.input);
    while let Some(first) = calls.first().map(order) {
        plan = plan.window(calls.extract_if(.., |call| order(call) == first).collect_vec())?;
    }
    Ok(LogicalPlan::Projection(Projection::new_from_schema(plan.build()?.into(), window.schema)))
}
