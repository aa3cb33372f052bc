//! States each table of a model as a query over the inputs and the tables before it.
//!
//! Each `describe` follows the `add_step` whose tables it is about.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use datafusion::common::TableReference;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::functions_window::expr_fn::{dense_rank, rank, row_number};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, Expr, ExprFunctionExt, ExprSchemable, Filter, LogicalPlan,
    LogicalPlanBuilder, LogicalTableSource, Projection, Sort, Window, cast, col, lit, when,
};
use itertools::Itertools;

use super::partitions::Best;
use super::{Lowering, Stored, types_of};
use crate::functions::sum::sum_state;
use crate::in_place_of;
use crate::incremental::Rule;
use crate::incremental::aggregate::{Aggregation, Call};
use crate::incremental::folds::Function;
use crate::incremental::top::Ranking;
use crate::incremental::whole::STATE_PREFIX;
use crate::plan_cache::with_sources;
use crate::semantics::one_zero;
use crate::ties::columns;
use crate::types::{sql_schema, state_type};

impl Lowering<'_> {
    pub(super) fn describe_result(&mut self, plan: &LogicalPlan) {
        self.wholes.result = self.over_state(plan).ok().and_then(unbound);
    }

    /// For a step with one table, which `query` makes of the rows of `input`.
    pub(super) fn describe_rows(
        &mut self,
        input: &LogicalPlan,
        query: impl FnOnce(LogicalPlan) -> Result<LogicalPlan>,
    ) {
        self.keep(self.over_state(input).and_then(query).map(|plan| vec![plan]));
    }

    pub(super) fn describe_recomputed(
        &mut self,
        top: &LogicalPlan,
        input: &LogicalPlan,
        keys: &[Expr],
    ) {
        self.describe_rows(input, |rows| {
            let above_rows = top.clone().transform_down(|plan| {
                Ok(match plan == *input {
                    true => Transformed::complete(rows.clone()),
                    false => Transformed::no(plan),
                })
            });
            with_keys(above_rows?.data, keys)
        });
    }

    pub(super) fn describe_groups(&mut self, node: &Aggregate) {
        if let Some(Rule::Aggregate(aggregation)) = self.steps.last().map(|step| &step.rule) {
            self.keep(
                self.over_state(&node.input).and_then(|rows| groups(rows, node, aggregation)),
            );
        }
    }

    /// Notes the queries of the newest step, if they give just the columns of its tables.
    fn keep(&mut self, queries: Result<Vec<LogicalPlan>>) {
        let (Ok(queries), Some(step)) = (queries, self.steps.last()) else { return };
        for (table, query) in step.tables.clone().zip(queries) {
            let made = types_of(query.schema().as_arrow());
            let stored = types_of(&self.state_schemas[table]).into_iter().map(Some);
            let storable =
                |found| state_type(found).and_then(|t| lakefeed_lake::storable_type(&t).ok());
            if made.iter().map(storable).eq(stored) {
                self.wholes.state.extend(unbound(query).map(|query| (table, query)));
            }
        }
    }

    /// The plan, reading each earlier step's table instead of computing it again.
    fn over_state(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        ensure!(self.session.remote().is_some() && self.lookup.is_empty(), "it is built here");
        let reading = plan.clone().transform_down(|plan| {
            Ok(match self.shared.get(&plan) {
                Some(stored) => Transformed::complete(self.scan_state(stored, &plan)?),
                None => Transformed::no(plan),
            })
        });
        let unordered = reading?.data.transform_up(|plan| {
            Ok(match plan {
                LogicalPlan::Sort(Sort { input, fetch: None, .. }) => {
                    Transformed::yes(Arc::unwrap_or_clone(input))
                }
                other => Transformed::no(other),
            })
        });
        let plan = unordered?.data;
        // Computed a second time, a float might differ in its last bit from the one in the state.
        let keeps_state = |plan: &LogicalPlan| {
            use LogicalPlan::{Aggregate, Limit, Window};
            Ok(matches!(plan, Aggregate(_) | Window(_) | Limit(_)))
        };
        ensure!(!plan.exists(keeps_state)?, "a step below it cannot be read by a query");
        Ok(plan)
    }

    fn scan_state(
        &self,
        stored: &Stored,
        original: &LogicalPlan,
    ) -> datafusion::common::Result<LogicalPlan> {
        let schema = sql_schema(&self.state_schemas[stored.table], self.session.zone());
        let fields = stored.schema.fields();
        let wanted = fields.iter().map(|field| schema.index_of(field.name())).try_collect()?;
        let name =
            TableReference::partial(STATE_PREFIX.trim_end_matches('.'), stored.table.to_string());
        let source = Arc::new(LogicalTableSource::new(schema));
        let rows = LogicalPlanBuilder::scan(name, source, Some(wanted))?.build()?;
        let typed = columns(&rows).into_iter().zip(fields);
        let typed = typed.map(|(column, field)| cast(column, field.data_type().clone()));
        in_place_of(original, rows, typed)
    }
}

fn unbound(plan: LogicalPlan) -> Option<LogicalPlan> {
    with_sources(plan, |_, source| Some(Arc::new(LogicalTableSource::new(source.schema()))))
}

/// Names the columns `c0`, `c1` and so on.
fn select(rows: LogicalPlan, exprs: impl IntoIterator<Item = Expr>) -> Result<LogicalPlan> {
    let named =
        exprs.into_iter().enumerate().map(|(n, expr)| expr.unalias().alias(format!("c{n}")));
    Ok(LogicalPlan::Projection(Projection::try_new(named.collect(), rows.into())?))
}

fn as_keys(exprs: &[Expr], rows: &LogicalPlan) -> Vec<Expr> {
    exprs.iter().map(|key| one_zero(key.clone().unalias(), rows.schema())).collect()
}

/// The columns of the rows, and then those of the expressions that are not among them.
fn widened(rows: &LogicalPlan, exprs: impl IntoIterator<Item = Expr>) -> Vec<Expr> {
    let computed = exprs.into_iter().map(Expr::unalias).filter(|it| !matches!(it, Expr::Column(_)));
    columns(rows).into_iter().chain(computed).collect()
}

pub(super) fn with_keys(rows: LogicalPlan, keys: &[Expr]) -> Result<LogicalPlan> {
    let stored = widened(&rows, as_keys(keys, &rows));
    select(rows, stored)
}

pub(super) fn best_of(
    mut rows: LogicalPlan,
    best: &Best,
    stores_rank: bool,
) -> Result<LogicalPlan> {
    let (keys, order) = (as_keys(best.keys, &rows), best.order.to_vec());
    let sought = keys.iter().cloned().chain(order.iter().map(|sort| sort.expr.clone()));
    let mut stored = widened(&rows, sought);
    let ranking = match best.ranking {
        Ranking::RowNumber => row_number(),
        Ranking::Rank => rank(),
        Ranking::DenseRank => dense_rank(),
    };
    // A window without partitions runs as one task, so it had better meet few rows.
    if keys.is_empty() && best.ranking == Ranking::RowNumber && best.last_rank < usize::MAX {
        let fetch = Some(best.last_rank);
        rows = LogicalPlan::Sort(Sort { expr: order.clone(), input: rows.into(), fetch });
    }
    let ranking = ranking.partition_by(keys).order_by(order).build()?.alias("__rank");
    let ranked = LogicalPlan::Window(Window::try_new(vec![ranking], rows.into())?);
    let kept = Filter::try_new(col("__rank").lt_eq(lit(best.last_rank as u64)), ranked.into())?;
    stored.extend(stores_rank.then(|| col("__rank")));
    select(LogicalPlan::Filter(kept), stored)
}

/// The table of the groups, and then one for the values of each distinct argument.
fn groups(rows: LogicalPlan, node: &Aggregate, step: &Aggregation) -> Result<Vec<LogicalPlan>> {
    let mut inputs = as_keys(&node.group_expr, &rows);
    let mut folded = Vec::new();
    for (expr, call) in node.aggr_expr.iter().zip(&step.calls) {
        let Expr::AggregateFunction(original) = expr.clone().unalias_nested().data else {
            bail!("{expr} is no aggregate");
        };
        let mut argument = original.params.args.first().context("it has no argument")?.clone();
        if let Some(filter) = original.params.filter {
            argument = when(*filter, argument).end()?;
        }
        let is_float = argument.get_type(rows.schema())?.is_floating();
        if call.argument == inputs.len() {
            inputs.push(if call.distinct { one_zero(argument, rows.schema()) } else { argument });
        }
        folded.extend(folded_columns(original.func, call, is_float));
    }
    let mut tables = vec![counted(select(rows.clone(), inputs.clone())?, step.key_count, folded)?];
    for argument in step.distinct_arguments() {
        let value = inputs.get(argument).context("an argument is missing")?;
        let values = select(rows.clone(), inputs[..step.key_count].iter().chain([value]).cloned())?;
        let is_present = col(format!("c{}", step.key_count)).is_not_null();
        let values = LogicalPlan::Filter(Filter::try_new(is_present, values.into())?);
        tables.push(counted(values, step.key_count + 1, Vec::new())?);
    }
    Ok(tables)
}

/// What [`Call::columns`] holds.
fn folded_columns(function: Arc<AggregateUDF>, call: &Call, is_float: bool) -> Vec<Expr> {
    let argument = col(format!("c{}", call.argument));
    let apply = |function, order| {
        let arguments = vec![argument.clone()];
        let call =
            AggregateFunction::new_udf(function, arguments, call.distinct, None, order, None);
        Expr::AggregateFunction(call)
    };
    let plain = |function| apply(function, Vec::new());
    match &call.function {
        Function::Sum(totals) => {
            let state = (!totals.is_own_state()).then(|| Arc::new(sum_state()));
            [Some(function), state, Some(count_udaf())].into_iter().flatten().map(plain).collect()
        }
        // Unlike `min` and `max`, a sort gives NaN the place that the rule gives it.
        Function::Extreme { largest, .. } if is_float => {
            let order = vec![argument.clone().sort(!largest, false)];
            vec![apply(first_value_udaf(), order)]
        }
        _ => vec![plain(function)],
    }
}

/// Groups by the first columns, and ends in each group's number of rows.
fn counted(rows: LogicalPlan, key_count: usize, mut calls: Vec<Expr>) -> Result<LogicalPlan> {
    calls.push(count_udaf().call(vec![lit(1i64)]));
    let calls = calls.into_iter().enumerate().map(|(n, call)| call.alias(format!("a{n}")));
    let keys = columns(&rows).into_iter().take(key_count).collect();
    Ok(LogicalPlan::Aggregate(Aggregate::try_new(rows.into(), keys, calls.collect())?))
}
