//! From a model's SQL to the one logical plan that both its rules and its full runs start from.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};

use arrow::datatypes::SchemaRef;
use chrono::{DateTime, Utc};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, TableReference};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, Volatility};
use datafusion::optimizer::Optimizer;
use datafusion::sql::sqlparser::ast;
use itertools::Itertools;

use super::Clock;
use crate::catalog::Provider;
use crate::types::{lake_type, schema_of};
use crate::{Catalog, Session, SqlError, parse, ties};

/// Optimizer rules that models do without. A pushed-down limit would choose among ties, counting
/// distinct values has a cheaper rule of its own, and a `lookup` join must stay a join.
const SKIPPED_RULES: [&str; 3] =
    ["push_down_limit", "single_distinct_aggregation_to_group_by", "eliminate_join"];

pub(super) struct Planned {
    pub state: SessionState,
    /// Before constants, and with them the clock, are folded.
    pub analyzed: LogicalPlan,
    pub plan: LogicalPlan,
    pub traits: Traits,
}

/// What must be seen before the optimizer hides it.
#[derive(Default)]
pub(super) struct Traits {
    pub clock: Clock,
    pub uses_interval: bool,
    /// The name of a function that gives another value each time.
    pub volatile: Option<String>,
    /// A scalar subquery must fail if it has several rows, which its form as a join would not.
    unchecked_subquery: bool,
}

pub(super) fn plan(
    session: &Session,
    catalog: &Catalog,
    sql: &str,
    now: DateTime<Utc>,
    interval: &Range<DateTime<Utc>>,
) -> Result<Planned, SqlError> {
    let mut select = parse::select(sql)?;
    let uses_interval = bind_interval(&mut select, interval)?;
    let (mut state, plan) =
        session.block_on(Provider::new(session, catalog).plan_select(select))?;
    if matches!(plan, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_)) {
        return Err(SqlError::new("a model must be one SELECT"));
    }
    let analyzed = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})?;
    let traits = Traits { uses_interval, ..traits(&analyzed)? };

    state.execution_props_mut().query_execution_start_time = Some(now);
    let optimizer = &mut state.config_mut().options_mut().optimizer;
    optimizer.enable_physical_uncorrelated_scalar_subquery = traits.unchecked_subquery;
    let rules = state.optimizers().iter().filter(|rule| !SKIPPED_RULES.contains(&rule.name()));
    let optimizer = Optimizer::with_rules(rules.cloned().collect());
    let ranked = ties::rank_distinct_on(analyzed.clone())?;
    let plan = ties::break_ties(optimizer.optimize(ranked, &state, |_, _| {})?)?;
    Ok(Planned { state, analyzed, plan, traits })
}

/// Puts instants in place of `$start` and `$end`, and says whether there were any.
fn bind_interval(
    select: &mut ast::Statement,
    interval: &Range<DateTime<Utc>>,
) -> Result<bool, SqlError> {
    let mut found = false;
    let visited = ast::visit_expressions_mut(select, |expr| {
        if let ast::Expr::Value(value) = expr
            && let ast::Value::Placeholder(name) = &value.value
        {
            let instant = match name.as_str() {
                "$start" => interval.start,
                "$end" => interval.end,
                _ => {
                    let start = value.span.start;
                    return ControlFlow::Break(SqlError {
                        message: format!("a model can use $start and $end, but not {name}"),
                        place: Some(crate::Place { line: start.line, column: start.column }),
                    });
                }
            };
            found = true;
            *expr = ast::Expr::TypedString(ast::TypedString {
                data_type: ast::DataType::Timestamp(None, ast::TimezoneInfo::Tz),
                value: ast::Value::SingleQuotedString(instant.to_rfc3339()).into(),
                uses_odbc_syntax: false,
            });
        }
        ControlFlow::Continue(())
    });
    visited.break_value().map_or(Ok(found), Err)
}

fn traits(plan: &LogicalPlan) -> Result<Traits> {
    let mut traits = Traits::default();
    let mut inspect = |expr: &Expr| {
        match expr {
            Expr::ScalarFunction(call) => match (call.name(), call.func.signature().volatility) {
                (name, Volatility::Volatile) => traits.volatile = Some(name.to_owned()),
                ("now" | "current_time", _) => traits.clock = Clock::Instant,
                ("current_date", _) => traits.clock = traits.clock.max(Clock::Date),
                _ => {}
            },
            Expr::ScalarSubquery(query) if query.outer_ref_columns.is_empty() => {
                traits.unchecked_subquery |= query.subquery.max_rows().is_none_or(|rows| rows > 1);
            }
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(|plan| plan.apply_expressions(|expr| expr.apply(&mut inspect)))?;
    Ok(traits)
}

/// The name under which the catalog has a scanned table. Table functions have none.
pub(crate) fn catalog_name(reference: &TableReference) -> Option<String> {
    Some(format!("{}.{}", reference.schema()?, reference.table()))
}

impl Planned {
    /// Each table that is named, with the columns that are read of it.
    pub(super) fn inputs(&self) -> Result<BTreeMap<String, BTreeSet<String>>> {
        let mut inputs: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (plan, pruned) in [(&self.analyzed, false), (&self.plan, true)] {
            plan.apply_with_subqueries(|plan| {
                if let LogicalPlan::TableScan(scan) = plan
                    && let Some(name) = catalog_name(&scan.table_name)
                {
                    let columns = scan.projected_schema.fields().iter().filter(|_| pruned);
                    inputs.entry(name).or_default().extend(columns.map(|f| f.name().clone()));
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        Ok(inputs)
    }

    /// The result's columns in the lake's types.
    pub(super) fn stored_schema(&self) -> Result<SchemaRef, SqlError> {
        let fields = self.plan.schema().fields();
        if let Some(name) = fields.iter().map(|field| field.name()).duplicates().next() {
            return Err(SqlError::new(format!("two columns are named {name}; rename one with AS")));
        }
        let stored = |field: &arrow::datatypes::FieldRef| {
            let (name, found) = (field.name().clone(), field.data_type());
            match lake_type(found).and_then(|t| lakefeed_lake::storable_type(&t).ok()) {
                Some(stored) => Ok((name, stored)),
                None => Err(SqlError::new(format!(
                    "the column {name} has a type that cannot be stored; cast it, or use ->> for JSON"
                ))),
            }
        };
        Ok(schema_of(fields.iter().map(stored).collect::<Result<Vec<_>, _>>()?))
    }
}
