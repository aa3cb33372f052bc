//! Window functions and top-N.

use anyhow::{Result, bail};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Filter, Limit, LogicalPlan, Operator, SkipType, Window, lit};

use super::{Lowering, Stored, list, numbered, place_keys, project, projector, types_of};
use crate::incremental::Rule;
use crate::incremental::fragment::Fragment;
use crate::incremental::node::Node;
use crate::incremental::recompute::Recompute;
use crate::ties::{columns, window_call};

/// The expressions by which every call of a window node partitions.
fn partition_keys(window: &Window) -> Vec<Expr> {
    let each = window.window_expr.iter().map(|expr| {
        window_call(expr).map(|call| call.params.partition_by.clone()).unwrap_or_default()
    });
    let common = each.reduce(|all, own| all.into_iter().filter(|key| own.contains(key)).collect());
    common.unwrap_or_default()
}

/// The highest value that a predicate lets a column have.
fn upper_bound(predicate: &Expr, column: &Expr) -> Option<u64> {
    split_conjunction(predicate).into_iter().find_map(|part| {
        let Expr::BinaryExpr(test) = part else { return None };
        let Expr::Literal(value, _) = test.right.as_ref() else { return None };
        let ScalarValue::UInt64(Some(value)) = value.cast_to(&DataType::UInt64).ok()? else {
            return None;
        };
        let bounds = matches!(test.op, Operator::Eq | Operator::LtEq | Operator::Lt);
        (bounds && test.left.as_ref() == column).then_some(value)
    })
}

impl Lowering<'_> {
    /// A step that runs the operators from `top` down to `input` on each touched partition.
    /// `keys` are the partition's expressions over the input, and over the result.
    pub(super) fn recompute(
        &mut self,
        top: &LogicalPlan,
        input: &LogicalPlan,
        [input_keys, result_keys]: [&[Expr]; 2],
        keeps_best: bool,
        label: String,
    ) -> Result<Stored> {
        let fragment = Fragment::new(self.session, self.state, top, input)?;
        let node = self.lower(input)?;
        let (mut node, input_keys) = self.with_keys(node, input_keys, input.schema())?;
        // Top-N seldom reads a partition again, so a copy of all rows would not pay.
        if !keeps_best {
            node = self.seekable(node, &input_keys)?;
        }
        let result = numbered(types_of(top.schema().as_arrow()));
        let (stored, stored_keys) = place_keys(&result, self.keys(result_keys, top.schema())?);
        let to_stored = projector(stored, &result)?;
        let types = types_of(&to_stored.schema);
        let width = fragment.input().fields().len();
        let key = node.key.clone().filter(|key| key.iter().all(|column| *column < width));
        let rule =
            Recompute { input: node, input_keys, fragment, to_stored, stored_keys, keeps_best };
        let stored = self.add_step(Rule::Recompute(rule), vec![types], label)?;
        Stored { key, ..stored }.first(result.fields().len())
    }

    /// `top` is the window, or a filter on its ranks.
    pub(super) fn window(
        &mut self,
        top: &LogicalPlan,
        window: &Window,
        ranked: bool,
    ) -> Result<Stored> {
        let keys = partition_keys(window);
        let mut input = &window.input;
        while let LogicalPlan::Window(below) = input.as_ref()
            && !ranked
            && partition_keys(below) == keys
        {
            input = &below.input;
        }
        let by = if keys.is_empty() { "all rows".to_owned() } else { list(&keys) };
        let label = match ranked {
            true => format!("top rows by {by}: {TOP_RULE}"),
            false => format!("window over {by}: recomputes each touched partition"),
        };
        self.recompute(top, input, [&keys, &keys], ranked, label)
    }

    /// The input of a filter that keeps only the first ranks of a window, less the other rows.
    pub(super) fn best_ranked(&mut self, filter: &Filter) -> Result<Option<Node>> {
        let (projection, plan) = match filter.input.as_ref() {
            LogicalPlan::Projection(projection) => (Some(projection), &projection.input),
            _ => (None, &filter.input),
        };
        let LogicalPlan::Window(window) = plan.as_ref() else { return Ok(None) };
        let ranks = |expr| {
            window_call(expr)
                .is_some_and(|c| matches!(c.fun.name(), "row_number" | "rank" | "dense_rank"))
        };
        let (Some(rank), true) =
            (columns(plan).pop(), matches!(&window.window_expr[..], [one] if ranks(one)))
        else {
            return Ok(None);
        };
        let passes_rank = projection.is_none_or(|projection| projection.expr.contains(&rank));
        let Some(most) = upper_bound(&filter.predicate, &rank).filter(|_| passes_rank) else {
            return Ok(None);
        };
        let top = LogicalPlan::Filter(Filter::try_new(rank.lt_eq(lit(most)), plan.clone())?);
        let stored = self.window(&top, window, true)?;
        let node = self.read(&stored);
        Ok(Some(match projection {
            Some(projection) => project(node, self.physicals(&projection.expr, plan.schema())?)?,
            None => node,
        }))
    }

    pub(super) fn limit(&mut self, plan: &LogicalPlan, limit: &Limit) -> Result<Stored> {
        let LogicalPlan::Sort(sort) = limit.input.as_ref() else {
            bail!("its LIMIT has no column to choose rows by");
        };
        let from_first = matches!(limit.get_skip_type()?, SkipType::Literal(0));
        let label = match from_first {
            true => format!("top rows: {TOP_RULE}"),
            false => "rows after an offset: sorts all rows again".to_owned(),
        };
        self.recompute(plan, &sort.input, [&[], &[]], from_first, label)
    }
}

const TOP_RULE: &str = "new rows compete with the kept ones; reads again when a kept one leaves";
