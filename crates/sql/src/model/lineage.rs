//! Which input columns each column of a model is computed from. Columns that only filter, join or
//! order its rows do not count.

use std::collections::{BTreeMap, BTreeSet};

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::logical_expr::{Distinct, Expr, LogicalPlan};

use super::catalog_name;

/// Pairs of a table and one of its columns.
type Origins = BTreeSet<(String, String)>;

/// The origins of each column, by its name.
pub type Lineage = BTreeMap<String, Origins>;

/// Takes a plan that is not yet optimized, in which every column is still as it was written.
pub(super) fn lineage(plan: &LogicalPlan) -> Result<Lineage> {
    let names = plan.schema().fields().iter().map(|field| field.name().clone());
    Ok(names.zip(origins(plan)?).collect())
}

fn origins(plan: &LogicalPlan) -> Result<Vec<Origins>> {
    let inputs = plan.inputs().into_iter().map(origins).collect::<Result<Vec<_>>>()?;
    let computed = |exprs: &[Expr]| -> Result<Vec<Origins>> {
        exprs.iter().map(|expr| of_expression(expr, plan.inputs()[0], &inputs[0])).collect()
    };
    let width = plan.schema().fields().len();
    let mut columns = match plan {
        LogicalPlan::TableScan(scan) => {
            let table = catalog_name(&scan.table_name);
            let own = |name: &String| table.iter().map(|t| (t.clone(), name.clone())).collect();
            scan.projected_schema.fields().iter().map(|field| own(field.name())).collect()
        }
        LogicalPlan::Projection(projection) => computed(&projection.expr)?,
        LogicalPlan::Distinct(Distinct::On(distinct)) => computed(&distinct.select_expr)?,
        LogicalPlan::Window(window) => [inputs[0].clone(), computed(&window.window_expr)?].concat(),
        LogicalPlan::Aggregate(node) => {
            let keys = datafusion::logical_expr::utils::grouping_set_to_exprlist(&node.group_expr)?;
            let mut columns = computed(&keys.into_iter().cloned().collect::<Vec<_>>())?;
            // Grouping sets put the number of the set between the keys and the aggregates.
            columns.resize(width - node.aggr_expr.len(), Origins::new());
            [columns, computed(&node.aggr_expr)?].concat()
        }
        LogicalPlan::Unnest(unnest) => {
            unnest.dependency_indices.iter().map(|column| inputs[0][*column].clone()).collect()
        }
        LogicalPlan::Union(_) | LogicalPlan::RecursiveQuery(_) => {
            let of_all =
                |column: usize| inputs.iter().flat_map(|input| input[column].clone()).collect();
            (0..width).map(of_all).collect()
        }
        LogicalPlan::Join(join)
            if matches!(join.join_type, JoinType::RightSemi | JoinType::RightAnti) =>
        {
            inputs[1].clone()
        }
        _ => inputs.concat(),
    };
    columns.resize(width, Origins::new());
    Ok(columns)
}

fn of_expression(expr: &Expr, input: &LogicalPlan, columns: &[Origins]) -> Result<Origins> {
    let mut found = Origins::new();
    expr.apply(|part| {
        match part {
            Expr::Column(column) => {
                let position = input.schema().maybe_index_of_column(column);
                found.extend(position.into_iter().flat_map(|at| columns[at].clone()));
            }
            Expr::ScalarSubquery(query) => {
                found.extend(origins(&query.subquery)?.into_iter().flatten())
            }
            Expr::InSubquery(test) => {
                found.extend(origins(&test.subquery.subquery)?.into_iter().flatten());
            }
            _ => {}
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}
