//! Window functions. Those over the same partitions share one step, also through projections.

use anyhow::Result;
use arrow::compute::SortOptions;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::expr::{NullTreatment, WindowFunction};
use datafusion::logical_expr::{
    self, Expr, ExprSchemable, LogicalPlan, WindowFrameBound, WindowFrameUnits, lit,
};
use itertools::Itertools;

use super::{Lowering, Stored, list, numbered, projector, types_of};
use crate::incremental::window::{Call, Edge, Function, Stage, Window};
use crate::ties::{columns, window_call};
use crate::totals::Totals;

/// The expressions by which every call of a window node partitions.
fn partition_keys(window: &logical_expr::Window) -> Vec<Expr> {
    let each = window.window_expr.iter().map(|expr| {
        window_call(expr).map(|call| call.params.partition_by.clone()).unwrap_or_default()
    });
    let common = each.reduce(|all, own| all.into_iter().filter(|key| own.contains(key)).collect());
    common.unwrap_or_default()
}

/// For each column of a window, a projection or an alias, the input column that it repeats.
fn repeated(plan: &LogicalPlan) -> Option<(&LogicalPlan, Vec<Option<Expr>>)> {
    let all = |input| columns(input).into_iter().map(Some).collect();
    Some(match plan {
        LogicalPlan::Window(window) => (&window.input, all(&window.input)),
        LogicalPlan::SubqueryAlias(alias) => (&alias.input, all(&alias.input)),
        LogicalPlan::Projection(projection) => {
            let plain = projection.expr.iter().map(|expr| expr.clone().unalias());
            (&projection.input, plain.map(|it| it.try_as_col().is_some().then_some(it)).collect())
        }
        _ => return None,
    })
}

/// The next window down that has the same partitions, and its keys.
fn window_below<'a>(
    plan: &'a LogicalPlan,
    keys: &[Expr],
) -> Option<(&'a logical_expr::Window, Vec<Expr>)> {
    if let LogicalPlan::Window(window) = plan {
        return (partition_keys(window) == keys).then(|| (window, keys.to_vec()));
    }
    let (input, origins) = repeated(plan)?;
    let origin =
        |key: &Expr| origins[plan.schema().maybe_index_of_column(key.try_as_col()?)?].clone();
    window_below(input, &keys.iter().map(origin).collect::<Option<Vec<_>>>()?)
}

/// Where a column of `input` is among those of `top`, which stands on it.
fn position_in(top: &LogicalPlan, input: &LogicalPlan, column: usize) -> Option<usize> {
    if std::ptr::eq(top, input) {
        return Some(column);
    }
    let (below, origins) = repeated(top)?;
    let column = Expr::from(below.schema().qualified_field(position_in(below, input, column)?));
    origins.iter().position(|origin| origin.as_ref() == Some(&column))
}

fn edge(bound: &WindowFrameBound, units: WindowFrameUnits) -> Option<Edge> {
    use WindowFrameBound::{CurrentRow, Following, Preceding};
    let count = |rows: &u64| i64::try_from(*rows).ok();
    Some(match (bound, units == WindowFrameUnits::Rows) {
        _ if bound.is_unbounded() => Edge::Partition,
        (CurrentRow, true) => Edge::Ahead(0),
        (CurrentRow, false) => Edge::Peers,
        (Preceding(ScalarValue::UInt64(Some(rows))), true) => Edge::Ahead(-count(rows)?),
        (Following(ScalarValue::UInt64(Some(rows))), true) => Edge::Ahead(count(rows)?),
        _ => return None,
    })
}

impl Lowering<'_> {
    pub(super) fn window(
        &mut self,
        plan: &LogicalPlan,
        window: &logical_expr::Window,
    ) -> Result<Stored> {
        let keys = partition_keys(window);
        let (mut lowest, mut input_keys) = (window, keys.clone());
        while let Some(below) = window_below(&lowest.input, &input_keys) {
            (lowest, input_keys) = below;
        }
        let input = lowest.input.as_ref();
        let label = format!("window over {}: recomputes each touched partition", list(&keys));
        let stages = self.stages(plan, input);
        let stored = self.recompute(plan, input, [&input_keys, &keys], stages, label)?;
        let position = |column: &usize| position_in(plan, input, *column);
        let key = stored.key.as_ref().and_then(|key| key.iter().map(position).collect());
        Ok(Stored { key, ..stored })
    }

    /// The operators from `input` up to `top`, unless one has a call that only DataFusion knows.
    fn stages(&self, top: &LogicalPlan, input: &LogicalPlan) -> Option<Vec<Stage>> {
        if std::ptr::eq(top, input) {
            return Some(Vec::new());
        }
        let (below, _) = repeated(top)?;
        let (mut stages, names) = (self.stages(below, input)?, below.schema());
        match top {
            LogicalPlan::Window(window) => {
                stages.push(Stage::Window(self.window_stage(window, names)?));
            }
            LogicalPlan::Projection(projection) => {
                let expressions = self.physicals(&projection.expr, names).ok()?;
                stages.push(Stage::Project(projector(expressions, names.inner()).ok()?));
            }
            _ => {}
        }
        Some(stages)
    }

    fn window_stage(&self, window: &logical_expr::Window, names: &DFSchema) -> Option<Window> {
        let written: Vec<_> = window.window_expr.iter().map(window_call).collect::<Option<_>>()?;
        let each = written.iter().map(|call| (&call.params.partition_by, &call.params.order_by));
        let (partition_by, order) = each.dedup().exactly_one().ok()?;
        let order_by = order.iter().map(|sort| sort.expr.clone()).collect_vec();
        let calls: Vec<_> =
            written.iter().map(|call| self.window_call(call, names)).collect::<Option<_>>()?;
        // Equal floats may differ in their bits.
        let is_exact = |key: &Expr| {
            key.get_type(names).is_ok_and(|found| !found.is_floating() && !found.is_nested())
        };
        let needs_peers = calls.iter().any(Call::needs_peers);
        if !partition_by.iter().chain(order_by.iter().filter(|_| needs_peers)).all(is_exact) {
            return None;
        }
        let project =
            |keys: &[Expr]| projector(self.physicals(keys, names).ok()?, names.inner()).ok();
        Some(Window {
            partition_by: project(partition_by)?,
            order_by: project(&order_by)?,
            directions: order.iter().map(|by| SortOptions::new(!by.asc, by.nulls_first)).collect(),
            schema: numbered(types_of(window.schema.as_arrow())),
            calls,
        })
    }

    fn window_call(&self, call: &WindowFunction, names: &DFSchema) -> Option<Call> {
        let (params, name) = (&call.params, call.fun.name());
        let skips_nulls = params.null_treatment == Some(NullTreatment::IgnoreNulls);
        if params.distinct || params.filter.is_some() || skips_nulls {
            return None;
        }
        let mut arguments = params.args.clone();
        let input = || params.args.first()?.get_type(names).ok();
        let function = match (name, &params.args[..]) {
            ("row_number", []) => Function::RowNumber,
            ("rank", []) => Function::Rank,
            ("dense_rank", []) => Function::DenseRank,
            ("lag" | "lead", [_, rest @ ..]) => {
                let rows = if rest.is_empty() { lit(1i64) } else { arguments.remove(1) };
                let Expr::Literal(ScalarValue::Int64(Some(rows)), _) = rows else { return None };
                Function::Shift(if name == "lag" { rows.checked_neg()? } else { rows })
            }
            ("first_value", [_]) => Function::FirstValue,
            ("last_value", [_]) => Function::LastValue,
            ("count", [_]) => Function::Count,
            ("sum" | "avg", [_]) => {
                let output = Expr::from(call.clone()).get_type(names).ok()?;
                Function::Sum(Totals::new(&input()?, &output, name == "avg")?)
            }
            ("min" | "max", [_]) if !input()?.is_nested() => {
                Function::Extreme { largest: name == "max" }
            }
            _ => return None,
        };
        let frame = &params.window_frame;
        Some(Call {
            function,
            arguments: self.physicals(&arguments, names).ok()?,
            frame: [edge(&frame.start_bound, frame.units)?, edge(&frame.end_bound, frame.units)?],
        })
    }
}
