//! Spares an aggregate the groups that a join above it would drop, as when a correlated subquery
//! is asked about a few rows of a table.

use std::sync::Arc;

use datafusion::common::{JoinConstraint, JoinType, NullEquality};
use datafusion::logical_expr::{Expr, ExprSchemable, Join, LogicalPlan, Projection, col};

use super::estimate::Estimated;

/// The filter must keep less than one row in so many, to pay for reading its table twice.
const SELECTIVE: f64 = 20.0;
const SOUGHT: &str = "__sought";

/// `groups` with only the keys that `few` has, if it is an aggregate and that pays.
pub(super) fn narrowed(
    (groups, group_key): (&Estimated, &Expr),
    (few, key): (&Estimated, &Expr),
) -> Option<Arc<LogicalPlan>> {
    let pays = few.rows * SELECTIVE < groups.rows.min(few.unfiltered_rows)
        && few.unfiltered_rows < groups.unfiltered_rows * 4.0;
    if !pays || key.is_volatile() || !is_repeatable_scan(&few.plan) {
        return None;
    }
    let keys = Projection::try_new(vec![key.clone().alias(SOUGHT)], few.plan.clone()).ok()?;
    let group_key = if let Expr::Cast(cast) = group_key { &cast.expr } else { group_key };
    let column = groups.plan.schema().maybe_index_of_column(group_key.try_as_col()?)?;
    with_keys(&groups.plan, column, LogicalPlan::Projection(keys))
}

fn is_repeatable_scan(plan: &LogicalPlan) -> bool {
    use LogicalPlan::{Filter, Projection, SubqueryAlias, TableScan};
    matches!(plan, Filter(_) | Projection(_) | SubqueryAlias(_) | TableScan(_))
        && !matches!(plan, TableScan(scan) if scan.fetch.is_some())
        && !plan.expressions().iter().any(Expr::is_volatile)
        && plan.inputs().into_iter().all(is_repeatable_scan)
}

/// Follows a column down to the aggregate that groups by it, and filters that one's input.
fn with_keys(plan: &LogicalPlan, column: usize, keys: LogicalPlan) -> Option<Arc<LogicalPlan>> {
    let mut plan = plan.clone();
    match &mut plan {
        LogicalPlan::SubqueryAlias(node) => node.input = with_keys(&node.input, column, keys)?,
        LogicalPlan::Filter(node) => node.input = with_keys(&node.input, column, keys)?,
        LogicalPlan::Projection(node) => {
            let repeated = node.expr[column].clone().unalias();
            let column = node.input.schema().maybe_index_of_column(repeated.try_as_col()?)?;
            node.input = with_keys(&node.input, column, keys)?;
        }
        LogicalPlan::Aggregate(node) if !matches!(node.group_expr[..], [Expr::GroupingSet(_)]) => {
            let key = node.group_expr.get(column).filter(|key| !key.is_volatile())?;
            let sought = keys.schema().field(0).data_type();
            let key = key.clone().unalias().cast_to(sought, node.input.schema()).ok()?;
            let join = Join::try_new(
                keys.into(),
                node.input.clone(),
                vec![(col(SOUGHT), key)],
                None,
                JoinType::RightSemi,
                JoinConstraint::On,
                NullEquality::NullEqualsNothing,
                false,
            );
            node.input = LogicalPlan::Join(join.ok()?).into();
        }
        _ => return None,
    }
    Some(plan.into())
}
