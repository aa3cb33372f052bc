//! Joins, with the subqueries and set operations that DataFusion turns into joins.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use datafusion::common::{DFSchema, JoinType, NullEquality, ScalarValue};
use datafusion::logical_expr::{self, Expr, LogicalPlan, LogicalPlanBuilder, col};
use datafusion::physical_expr::expressions::Literal;
use itertools::Itertools;

use super::{Lowering, Stored, all_columns, filter, numbered, project, tables_in, types_of};
use crate::incremental::Rule;
use crate::incremental::join::{Alone, Condition, Join, Output, Side};
use crate::incremental::lookup::LookupJoin;
use crate::incremental::node::{Node, Operator};

/// Which rows of each side appear on their own, and whether pairs appear.
fn shape(kind: JoinType) -> ([Alone; 2], bool) {
    use Alone::*;
    match kind {
        JoinType::Inner => ([Never, Never], true),
        JoinType::Left => ([Unmatched, Never], true),
        JoinType::Right => ([Never, Unmatched], true),
        JoinType::Full => ([Unmatched, Unmatched], true),
        JoinType::LeftSemi => ([Matched, Never], false),
        JoinType::RightSemi => ([Never, Matched], false),
        JoinType::LeftAnti => ([Unmatched, Never], false),
        JoinType::RightAnti => ([Never, Unmatched], false),
        JoinType::LeftMark => ([Marked, Never], false),
        JoinType::RightMark => ([Never, Marked], false),
    }
}

fn width(node: &Node) -> usize {
    node.schema.fields().len()
}

/// The columns that tell apart a join's rows, if the keys of its sides give any.
fn unique_key(join: &Join) -> Option<Vec<usize>> {
    let position = |side: usize, column: usize| {
        (0..join.outputs.len()).find(|output| join.origin(*output) == Some((side, column)))
    };
    let key_of = |side: usize| -> Option<Vec<usize>> {
        join.sides[side].node.key.as_ref()?.iter().map(|column| position(side, *column)).collect()
    };
    let matches_once = |side: &Side| {
        let joined_on =
            |column: &usize| side.keys.iter().any(|key| side.node.repeats(*key, *column));
        !join.has_pairs || side.node.key.as_ref().is_some_and(|key| key.iter().all(joined_on))
    };
    let by_one_side = (0..2).find_map(|side| {
        let other = &join.sides[1 - side];
        key_of(side).filter(|_| other.alone == Alone::Never && matches_once(other))
    });
    let is_full = join.sides.iter().all(|side| side.alone != Alone::Never);
    by_one_side.or_else(|| Some([key_of(0)?, key_of(1)?].concat()).filter(|_| !is_full))
}

impl Lowering<'_> {
    pub(super) fn join(&mut self, plan: &logical_expr::Join) -> Result<Node> {
        if plan.null_aware {
            return self.lower(&not_in(plan)?);
        }
        let (mut alone, has_pairs) = shape(plan.join_type);
        let plans = [&plan.left, &plan.right];
        let facts = self.lookup_facts(plan)?;
        if let Some(facts) = facts {
            alone[facts] = Alone::Unmatched;
        }
        let (left_keys, right_keys): (Vec<Expr>, Vec<Expr>) = plan.on.iter().cloned().unzip();
        let mut side = |at: usize, exprs: &[Expr]| -> Result<Side> {
            let node = self.lower(plans[at])?;
            let (mut node, keys) = self.with_keys(node, exprs, plans[at].schema())?;
            if facts != Some(at) {
                node = self.seekable(node, &keys, (plans[at], exprs))?;
            }
            if let Some(facts) = facts {
                let last =
                    if facts == at { ScalarValue::from(0i64) } else { ScalarValue::from(true) };
                let mut columns = all_columns(&node.schema);
                columns.push(Arc::new(Literal::new(last)));
                node = project(node, columns)?;
            }
            Ok(Side { node, keys, alone: alone[at], cache: Default::default() })
        };
        let sides = [side(0, &left_keys)?, side(1, &right_keys)?];
        let key_types = |side: &Side| side.node.schema.project(&side.keys).map(|s| types_of(&s));
        ensure!(key_types(&sides[0])? == key_types(&sides[1])?, "a join's keys differ in type");

        let mut outputs = Vec::new();
        for (at, side) in sides.iter().enumerate() {
            let shown = match facts {
                Some(_) => width(&side.node),
                None if has_pairs || side.alone != Alone::Never => {
                    plans[at].schema().fields().len()
                }
                None => 0,
            };
            outputs.extend((0..shown).map(|column| Output::Column { side: at, column }));
        }
        outputs.extend(alone.contains(&Alone::Marked).then_some(Output::Mark));
        let join = Join {
            condition: plan.filter.as_ref().map(|f| self.condition(f, plan, &sides)).transpose()?,
            nulls_match: plan.null_equality == NullEquality::NullEqualsNull,
            schema: output_schema(&outputs, &sides),
            sides,
            has_pairs,
            outputs,
        };
        let (schema, key, label) = (join.schema.clone(), unique_key(&join), label(plan));
        let left_width = width(&join.sides[0].node);
        let node = Node { operator: Operator::Join(join.into()), schema, key, label };
        match facts {
            Some(facts) => self.lookup_join(plan, node, facts, left_width),
            None => Ok(node),
        }
    }

    fn condition(
        &self,
        expr: &Expr,
        plan: &logical_expr::Join,
        sides: &[Side; 2],
    ) -> Result<Condition> {
        let (mut columns, mut fields) = (Vec::new(), Vec::new());
        let used = expr.column_refs();
        for (side, schema) in [plan.left.schema(), plan.right.schema()].into_iter().enumerate() {
            for column in
                used.iter().filter_map(|c| schema.maybe_index_of_column(c)).sorted().dedup()
            {
                let (qualifier, field) = schema.qualified_field(column);
                fields.push((
                    qualifier.cloned(),
                    Arc::new(field.as_ref().clone().with_nullable(true)),
                ));
                columns.push(Output::Column { side, column });
            }
        }
        let predicate =
            self.physical(expr, &DFSchema::new_with_metadata(fields, Default::default())?)?;
        Ok(Condition { predicate, schema: output_schema(&columns, sides), columns })
    }

    /// The side opposite to one that reads only `lookup` tables.
    fn lookup_facts(&mut self, plan: &logical_expr::Join) -> Result<Option<usize>> {
        let tables = [tables_in(&plan.left)?, tables_in(&plan.right)?];
        let is_lookup = |side: usize| {
            !tables[side].is_empty() && tables[side].iter().all(|name| self.lookup.contains(name))
        };
        let facts = match plan.join_type {
            _ if plan.on.is_empty() || is_lookup(0) == is_lookup(1) => return Ok(None),
            JoinType::Inner | JoinType::Left if is_lookup(1) => 0,
            JoinType::Inner | JoinType::Right if is_lookup(0) => 1,
            _ => return Ok(None),
        };
        self.looked_up.extend(tables[1 - facts].iter().cloned());
        Ok(Some(facts))
    }

    /// Stores the joined rows, and reads them back in the shape of the join as it was written.
    fn lookup_join(
        &mut self,
        plan: &logical_expr::Join,
        node: Node,
        facts: usize,
        left_width: usize,
    ) -> Result<Node> {
        let (types, key) = (types_of(&node.schema), node.key.clone());
        let matched = if facts == 0 { types.len() - 1 } else { left_width - 1 };
        let label = "lookup: each row keeps the match that it first found".to_owned();
        let stored = self.add_step(Rule::Lookup(LookupJoin { node, facts }), vec![types], label)?;
        let mut node = self.read(&Stored { key, ..stored });
        let columns = all_columns(&node.schema);
        if plan.join_type == JoinType::Inner {
            node = filter(node, columns[matched].clone(), String::new());
        }
        let left = &columns[..plan.left.schema().fields().len()];
        let right = &columns[left_width..][..plan.right.schema().fields().len()];
        project(node, [left, right].concat())
    }
}

fn output_schema(outputs: &[Output], sides: &[Side; 2]) -> arrow::datatypes::SchemaRef {
    numbered(outputs.iter().map(|output| match *output {
        Output::Column { side, column } => {
            sides[side].node.schema.field(column).data_type().clone()
        }
        _ => arrow::datatypes::DataType::Boolean,
    }))
}

fn label(plan: &logical_expr::Join) -> String {
    let keys =
        plan.on.iter().map(|(l, r)| format!("{} = {}", l.human_display(), r.human_display()));
    let tests =
        keys.chain(plan.filter.iter().map(|test| test.human_display().to_string())).join(" and ");
    let on = if tests.is_empty() { "every pair" } else { &tests };
    let rule = match plan.on.is_empty() {
        true => "a change on one side reads all of the other",
        false => "changes find their matches by key",
    };
    let kind = plan.join_type.to_string().replace("Semi", " semi").replace("Anti", " anti");
    format!("{} join on {on}: {rule}", kind.replace("Mark", " mark").to_lowercase())
}

/// `x NOT IN (y)` is an anti join that also drops every row once some `y` is NULL, and drops a
/// NULL `x` once there is any `y`. Both follow from the distinct values of `y IS NULL`.
fn not_in(plan: &logical_expr::Join) -> Result<LogicalPlan> {
    let ([(x, y)], None, JoinType::LeftAnti) = (&plan.on[..], &plan.filter, plan.join_type) else {
        bail!("it has a correlated NOT IN; NOT EXISTS is incremental");
    };
    let kinds = LogicalPlanBuilder::from(plan.right.clone())
        .project([y.clone().is_null().alias("__is_null")])?
        .aggregate([col("__is_null")], Vec::<Expr>::new())?;
    let unmatched = LogicalPlan::Join(logical_expr::Join { null_aware: false, ..plan.clone() });
    let unknown = col("__is_null").or(x.clone().is_null());
    Ok(LogicalPlanBuilder::from(unmatched)
        .join_on(kinds.build()?, JoinType::LeftAnti, [unknown])?
        .build()?)
}
