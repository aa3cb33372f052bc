//! Where Lakefeed's SQL follows Postgres instead of DataFusion's defaults.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::functions::datetime::expr_fn::to_local_time;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, TypePlanner};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Cast, Expr, ExprSchemable, LogicalPlan, Operator, cast, lit};
use datafusion::optimizer::analyzer::resolve_grouping_function::ResolveGroupingFunction;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::optimizer::single_distinct_to_groupby::SingleDistinctToGroupBy;
use datafusion::optimizer::{AnalyzerRule, ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};
use datafusion::sql::sqlparser::ast::{self, TimezoneInfo};

use crate::functions::zone::in_zone;
use crate::functions::{checked, patterns};
use crate::types::UTC;

pub(crate) fn analyzer_rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    vec![
        Arc::new(ResolveGroupingFunction::new()),
        Arc::new(EachExpression { name: "align_operands", rewrite: align_operands }),
        Arc::new(TypeCoercion::new()),
        Arc::new(EachExpression { name: "strict_evaluation", rewrite: strict_evaluation }),
    ]
}

pub(crate) fn optimizer_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let mut rules = Optimizer::new().rules;
    for rule in rules.iter_mut().filter(|rule| rule.name() == SingleDistinctToGroupBy::new().name())
    {
        *rule = Arc::new(UnlessSummingFloats(SingleDistinctToGroupBy::new()));
    }
    rules
}

/// Grouping in two stages would round each partial sum.
#[derive(Debug)]
struct UnlessSummingFloats(SingleDistinctToGroupBy);

impl OptimizerRule for UnlessSummingFloats {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.0.apply_order()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        if let LogicalPlan::Aggregate(node) = &plan
            && node
                .schema
                .fields()
                .iter()
                .rev()
                .take(node.aggr_expr.len())
                .any(|f| f.data_type().is_floating())
        {
            return Ok(Transformed::no(plan));
        }
        self.0.rewrite(plan, config)
    }
}

/// Applies one rewrite to every expression of a plan, keeping the names of its columns.
#[derive(Debug)]
struct EachExpression {
    name: &'static str,
    rewrite: fn(Expr, &DFSchema) -> Result<Expr>,
}

impl AnalyzerRule for EachExpression {
    fn name(&self) -> &str {
        self.name
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|plan| {
            let schema = merge_schema(&plan.inputs());
            let names = NamePreserver::new(&plan);
            plan.map_expressions(|expr| {
                let name = names.save(&expr);
                let expr = expr.transform_up(|e| (self.rewrite)(e, &schema).map(Transformed::yes));
                Ok(expr?.update_data(|expr| name.restore(expr)))
            })?
            .map_data(LogicalPlan::recompute_schema)
        });
        Ok(rewritten?.data)
    }
}

/// The operands of an expression that must have one type.
fn operands(expr: &mut Expr) -> Vec<Vec<&mut Expr>> {
    match expr {
        Expr::BinaryExpr(binary) if binary.op != Operator::StringConcat => {
            vec![vec![&mut *binary.left, &mut *binary.right]]
        }
        Expr::Between(range) => vec![vec![&mut *range.expr, &mut *range.low, &mut *range.high]],
        Expr::InList(list) => vec![list.list.iter_mut().chain([&mut *list.expr]).collect()],
        Expr::Case(case) => {
            let (mut tests, mut results): (Vec<_>, Vec<_>) = case
                .when_then_expr
                .iter_mut()
                .map(|(test, then)| (&mut **test, &mut **then))
                .unzip();
            tests.extend(case.expr.as_deref_mut());
            results.extend(case.else_expr.as_deref_mut());
            vec![tests, results]
        }
        Expr::ScalarFunction(call)
            if matches!(call.name(), "coalesce" | "nvl" | "nullif" | "greatest" | "least") =>
        {
            vec![call.args.iter_mut().collect()]
        }
        _ => Vec::new(),
    }
}

fn align_operands(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let divides = matches!(&expr, Expr::BinaryExpr(binary) if binary.op == Operator::Divide);
    operands(&mut expr).into_iter().for_each(|group| align(group, divides, schema));
    Ok(expr)
}

/// A decimal that meets a float, or is in a division, becomes a float, and a date that meets a
/// timestamp takes its type. DataFusion would pick a decimal that fails on large floats, cut a
/// quotient after four digits, and use nanoseconds that end in 2262.
fn align(operands: Vec<&mut Expr>, divides: bool, schema: &DFSchema) {
    let type_of = |operand: &&mut Expr| operand.get_type(schema).unwrap_or(DataType::Null);
    let types: Vec<_> = operands.iter().map(type_of).collect();
    let to_float = divides || types.iter().any(DataType::is_floating);
    let timestamp = types.iter().find(|t| matches!(t, DataType::Timestamp(..)));
    for (operand, own) in operands.into_iter().zip(&types) {
        let is_text = matches!(operand, Expr::Literal(ScalarValue::Utf8(_), _));
        let target = match timestamp {
            _ if to_float && own.is_decimal() => &DataType::Float64,
            Some(timestamp) if *own == DataType::Date32 || is_text => timestamp,
            _ => continue,
        };
        *operand = cast(std::mem::take(operand), target.clone());
    }
}

/// Aligns arithmetic as soon as it is planned, so that subqueries see its final type.
#[derive(Debug)]
pub(crate) struct Arithmetic;

impl ExprPlanner for Arithmetic {
    fn plan_binary_op(
        &self,
        mut expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use ast::BinaryOperator::{Divide, Minus, Multiply, Plus};
        if matches!(expr.op, Plus | Minus | Multiply | Divide) {
            align(vec![&mut expr.left, &mut expr.right], expr.op == Divide, schema);
        }
        Ok(PlannerResult::Original(expr))
    }
}

/// Overflow and division by zero are errors, an instant becomes a wall-clock value in its own
/// zone, and date patterns may be written as in Postgres or Spark.
fn strict_evaluation(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let type_of = |expr: &Expr| expr.get_type(schema).unwrap_or(DataType::Null);
    Ok(match expr {
        Expr::BinaryExpr(binary) => {
            let left = type_of(&binary.left);
            match checked::operator(binary.op, &left).filter(|_| left == type_of(&binary.right)) {
                Some(function) => function.call(vec![*binary.left, *binary.right]),
                None => Expr::BinaryExpr(binary),
            }
        }
        Expr::Negative(operand) => match checked::operator(Operator::Minus, &type_of(&operand)) {
            Some(minus) => {
                minus.call(vec![lit(ScalarValue::new_zero(&type_of(&operand))?), *operand])
            }
            None => Expr::Negative(operand),
        },
        Expr::Cast(conversion) => cast_between_zones(conversion, schema),
        Expr::AggregateFunction(mut call)
            if call.params.distinct && call.params.order_by.is_empty() =>
        {
            call.params.args =
                call.params.args.into_iter().map(|arg| one_zero(arg, schema)).collect();
            Expr::AggregateFunction(call)
        }
        Expr::ScalarFunction(call) => Expr::ScalarFunction(patterns::translate(call)),
        other => other,
    })
}

/// Turns a float's negative zero into zero, which SQL takes it to equal.
pub(crate) fn one_zero(expr: Expr, schema: &DFSchema) -> Expr {
    match expr.get_type(schema) {
        Ok(DataType::Float32) => expr + lit(0f32),
        Ok(DataType::Float64) => expr + lit(0f64),
        _ => expr,
    }
}

fn cast_between_zones(mut conversion: Cast, schema: &DFSchema) -> Expr {
    use DataType::Timestamp;
    match (conversion.expr.get_type(schema), conversion.field.data_type()) {
        (Ok(Timestamp(_, Some(_))), Timestamp(_, None)) => {
            *conversion.expr = to_local_time(vec![std::mem::take(&mut *conversion.expr)]);
            Expr::Cast(conversion)
        }
        // Hidden in a function, or the optimizer would move the cast to the other side of a
        // comparison and lose the zone.
        (Ok(Timestamp(_, None)), Timestamp(unit, Some(zone))) if &**zone != UTC => {
            in_zone(*unit, zone).call(vec![*conversion.expr])
        }
        _ => Expr::Cast(conversion),
    }
}

/// `timestamp` has microseconds, as in the lake, and `timestamptz` is in the project's zone.
#[derive(Debug)]
pub(crate) struct Timestamps(pub Arc<str>);

impl TypePlanner for Timestamps {
    fn plan_type_field(&self, sql_type: &ast::DataType) -> Result<Option<FieldRef>> {
        let zone = match sql_type {
            ast::DataType::Timestamp(None, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone) => {
                Some(self.0.clone())
            }
            ast::DataType::Timestamp(None, _) | ast::DataType::Datetime(None) => None,
            _ => return Ok(None),
        };
        Ok(Some(Field::new("", DataType::Timestamp(TimeUnit::Microsecond, zone), true).into()))
    }
}
