//! GROUP BY, DISTINCT and grouping sets.

use anyhow::{Result, bail, ensure};
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, GroupingSet, LogicalPlan, lit, when,
};
use itertools::Itertools;

use super::{Lowering, Physical, Stored, all_columns, list, project, types_of, union};
use crate::incremental::Rule;
use crate::incremental::aggregate::{Aggregation, Call};
use crate::incremental::folds::Function;
use crate::incremental::node::Node;
use crate::ties;

/// Each set has a table of its own, and a cube of this many keys has 64 sets.
const MOST_CUBE_KEYS: usize = 6;

impl Lowering<'_> {
    pub(super) fn aggregate(&mut self, plan: &LogicalPlan, node: &Aggregate) -> Result<Stored> {
        let key_count = node.group_expr.len();
        let key = Some(Vec::from_iter(0..key_count));
        let by = list(&node.group_expr);
        let mut columns = self.keys(&node.group_expr, node.input.schema())?;
        let outputs = &types_of(node.schema.as_arrow())[key_count..];
        let mut calls = Vec::new();
        for (expr, output) in node.aggr_expr.iter().zip(outputs) {
            let Some(call) = self.merging_call(expr, output, node, &mut columns)? else {
                let label = format!(
                    "group by {by}: recomputes each touched group, as {} needs all its rows",
                    expr.human_display()
                );
                let stored_keys = &ties::columns(plan)[..key_count];
                let keys = [&node.group_expr[..], stored_keys];
                return Ok(Stored { key, ..self.recompute(plan, &node.input, keys, None, label)? });
            };
            calls.push(call);
        }

        let input = project(self.lower(&node.input)?, columns)?;
        let input_types = types_of(&input.schema);
        let aggregation = Aggregation { input, key_count, calls };
        let mut groups = input_types[..key_count].to_vec();
        let mut visible = Vec::from_iter(0..key_count);
        for call in &aggregation.calls {
            visible.push(groups.len());
            groups.extend(call.columns());
        }
        let values = (aggregation.distinct_arguments().into_iter()).map(|argument| {
            [&input_types[..key_count], &input_types[argument..=argument]].concat()
        });
        let counted = |types: Vec<DataType>| [types, vec![DataType::Int64]].concat();
        let tables: Vec<_> = [groups].into_iter().chain(values).map(counted).collect();

        let mut label = format!("group by {by}: merges the changes into each touched group");
        if tables.len() > 1 {
            label += ", and counts each distinct value";
        }
        if aggregation.calls.iter().any(|call| matches!(call.function, Function::Extreme { .. })) {
            label += "; reads a group again when its minimum or maximum leaves";
        }
        let stored = self.add_step(Rule::Aggregate(aggregation), tables, label)?;
        self.describe_groups(node);
        Stored { key, ..stored }.only(&visible)
    }

    /// The call as one that merges, if it is one. Its argument is added to `columns`.
    fn merging_call(
        &self,
        expr: &Expr,
        output: &DataType,
        node: &Aggregate,
        columns: &mut Vec<Physical>,
    ) -> Result<Option<Call>> {
        let Expr::AggregateFunction(call) = expr.clone().unalias_nested().data else {
            return Ok(None);
        };
        let [argument] = &call.params.args[..] else { return Ok(None) };
        let schema = node.input.schema();
        let Some(function) = Function::new(&call.func, &argument.get_type(schema)?, output) else {
            return Ok(None);
        };
        let argument = [match &call.params.filter {
            Some(filter) => when(filter.as_ref().clone(), argument.clone()).end()?,
            None => argument.clone(),
        }];
        let distinct = call.params.distinct && !matches!(function, Function::Extreme { .. });
        let mut argument = match distinct {
            true => self.keys(&argument, schema)?,
            false => self.physicals(&argument, schema)?,
        };
        let known = columns.iter().position(|column| column == &argument[0]);
        let argument = known.unwrap_or_else(|| {
            columns.append(&mut argument);
            columns.len() - 1
        });
        Ok(Some(Call { function, argument, distinct, output: output.clone() }))
    }

    /// One aggregate for each set, with NULL for the keys that it lacks.
    pub(super) fn grouping_sets(&mut self, node: &Aggregate) -> Result<Node> {
        let sets: Vec<Vec<Expr>> = match &node.group_expr[0] {
            Expr::GroupingSet(GroupingSet::GroupingSets(sets)) => sets.clone(),
            Expr::GroupingSet(GroupingSet::Rollup(keys)) => {
                (0..=keys.len()).map(|n| keys[..n].to_vec()).collect()
            }
            Expr::GroupingSet(GroupingSet::Cube(keys)) if keys.len() <= MOST_CUBE_KEYS => {
                keys.iter().cloned().powerset().collect()
            }
            other => bail!("there is no rule for {other}"),
        };
        let all_keys = grouping_set_to_exprlist(&node.group_expr)?;
        let types = types_of(node.schema.as_arrow());
        // As DataFusion numbers a set: a bit for each key that it lacks, the first key highest.
        let id = |set: &Vec<Expr>| {
            all_keys.iter().fold(0, |id, key| id * 2 + u64::from(!set.contains(key)))
        };
        ensure!(sets.iter().map(id).all_unique(), "it has the same grouping set twice");
        let constant = |value| {
            std::sync::Arc::new(datafusion::physical_expr::expressions::Literal::new(value))
        };
        let mut inputs = Vec::new();
        for set in &sets {
            let keys = set.iter().unique().cloned().collect_vec();
            let grouped =
                Aggregate::try_new(node.input.clone(), keys.clone(), node.aggr_expr.clone())?;
            let grouped = self.lower(&LogicalPlan::Aggregate(grouped))?;
            let own = all_columns(&grouped.schema);
            let mut columns: Vec<Physical> = Vec::new();
            for (key, data_type) in all_keys.iter().zip(&types) {
                columns.push(match keys.iter().position(|own| own == *key) {
                    Some(position) => own[position].clone(),
                    None => constant(ScalarValue::try_from(data_type)?),
                });
            }
            let number = lit(id(set)).cast_to(&types[all_keys.len()], node.schema.as_ref())?;
            columns.push(self.physical(&number, &node.schema)?);
            columns.extend_from_slice(&own[keys.len()..]);
            inputs.push(project(grouped, columns)?);
        }
        Ok(union(inputs, &node.schema))
    }
}
