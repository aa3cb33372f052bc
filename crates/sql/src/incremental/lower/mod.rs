//! From an optimized logical plan to a model's steps. An error says why there is no rule.

mod groups;
mod joins;
mod partitions;
mod whole;
mod windows;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow::datatypes::{DataType, SchemaRef, TimeUnit};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SessionState;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableScan, Unnest, lit};
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use itertools::Itertools;

use super::fragment::Fragment;
use super::join::Output;
use super::node::{self, Node, Operator, Projector};
use super::source::{Origin, Source};
use super::whole::Wholes;
use super::{Program, Rule, Step};
use crate::model::catalog_name;
use crate::semantics::one_zero;
use crate::types::{schema_of, state_type};
use crate::{Catalog, Session, ties};

type Physical = Arc<dyn PhysicalExpr>;

/// Some columns of a step's result.
#[derive(Clone)]
struct Stored {
    table: usize,
    /// Named as in the table, typed as in SQL.
    schema: SchemaRef,
    key: Option<Vec<usize>>,
}

struct Lowering<'a> {
    session: &'a Session,
    state: &'a SessionState,
    catalog: &'a Catalog,
    lookup: &'a [String],
    steps: Vec<Step>,
    state_schemas: Vec<SchemaRef>,
    source_count: usize,
    /// A CTE that is used twice keeps its state once.
    shared: HashMap<LogicalPlan, Stored>,
    /// The `lookup` tables that are joined as such.
    looked_up: BTreeSet<String>,
    wholes: Wholes,
}

impl Program {
    pub(crate) fn new(
        session: &Session,
        state: &SessionState,
        catalog: &Catalog,
        plan: &LogicalPlan,
        lookup: &[String],
    ) -> Result<Self> {
        let mut lowering = Lowering {
            session,
            state,
            catalog,
            lookup,
            steps: Vec::new(),
            state_schemas: Vec::new(),
            source_count: 0,
            shared: HashMap::new(),
            looked_up: BTreeSet::new(),
            wholes: Wholes::default(),
        };
        let result = lowering.lower(plan)?;
        if let Some(name) = lookup.iter().find(|name| !lowering.looked_up.contains(*name)) {
            bail!("{name} is not, by itself, one side of an inner or left join on equal keys");
        }
        // Storing rounds these to microseconds, after which they may repeat.
        let stays_exact = |column: &usize| match result.schema.field(*column).data_type() {
            DataType::Timestamp(unit, _) | DataType::Time64(unit) => *unit != TimeUnit::Nanosecond,
            other => !other.is_nested(),
        };
        let key = result.key.clone().filter(|key| !key.is_empty() && key.iter().all(stays_exact));
        lowering.describe_result(plan);
        let Lowering { steps, state_schemas, wholes, .. } = lowering;
        Ok(Self { steps, state_schemas, wholes, result, key })
    }
}

fn numbered(types: impl IntoIterator<Item = DataType>) -> SchemaRef {
    schema_of(types.into_iter().enumerate().map(|(n, data_type)| (format!("c{n}"), data_type)))
}

fn types_of(schema: &arrow::datatypes::Schema) -> Vec<DataType> {
    schema.fields().iter().map(|field| field.data_type().clone()).collect()
}

fn all_columns(schema: &SchemaRef) -> Vec<Physical> {
    let fields = schema.fields().iter().enumerate();
    fields.map(|(n, field)| Arc::new(Column::new(field.name(), n)) as _).collect()
}

/// Names the rows that these keys group.
fn list(expressions: &[Expr]) -> String {
    match expressions {
        [] => "all rows".to_owned(),
        _ => expressions.iter().map(|expr| expr.human_display().to_string()).join(", "),
    }
}

/// The column that an expression repeats, or widens so that casting back restores it.
fn origin(expression: &Physical, input: &SchemaRef) -> Option<usize> {
    use DataType::*;
    if let Some(column) = expression.downcast_ref::<Column>() {
        return Some(column.index());
    }
    let cast = expression.downcast_ref::<CastExpr>()?;
    let widens = match (&cast.expr().data_type(input).ok()?, cast.cast_type()) {
        (from, to) if from.is_integer() && to.is_integer() => true,
        (from, Decimal128(_, scale)) if from.is_integer() => *scale >= 0,
        (Decimal128(_, from), Decimal128(_, to)) => to >= from,
        (from, to) => from.is_string() && to.is_string(),
    };
    origin(cast.expr(), input).filter(|_| widens)
}

fn projector(expressions: Vec<Physical>, input: &SchemaRef) -> Result<Projector> {
    let types: Vec<_> = expressions.iter().map(|e| e.data_type(input)).try_collect()?;
    Ok(Projector { expressions, schema: numbered(types) })
}

fn project(mut input: Node, expressions: Vec<Physical>) -> Result<Node> {
    let origins: Vec<_> = expressions.iter().map(|e| origin(e, &input.schema)).collect();
    let projector = projector(expressions, &input.schema)?;
    if let Operator::Join(join) = &mut input.operator {
        let used = projector.expressions.iter().flat_map(collect_columns).map(|c| c.index());
        let used: BTreeSet<_> = used.collect();
        let mut types = types_of(&join.schema);
        for column in (0..types.len()).filter(|column| !used.contains(column)) {
            (join.outputs[column], types[column]) = (Output::Unused, DataType::Null);
        }
        join.schema = numbered(types);
        input.schema = join.schema.clone();
    }
    let schema = projector.schema.clone();
    let position = |column: &usize| origins.iter().position(|origin| *origin == Some(*column));
    let key = input.key.as_ref().and_then(|key| key.iter().map(position).collect());
    let step = node::Step::Project(projector);
    let operator = Operator::Map { input: input.into(), step, origins };
    Ok(Node { operator, schema, key, label: String::new() })
}

fn filter(input: Node, predicate: Physical, label: String) -> Node {
    let (schema, key) = (input.schema.clone(), input.key.clone());
    let origins = (0..schema.fields().len()).map(Some).collect();
    let operator =
        Operator::Map { input: input.into(), step: node::Step::Filter(predicate), origins };
    Node { operator, schema, key, label }
}

fn union(inputs: Vec<Node>, schema: &DFSchema) -> Node {
    let schema = numbered(types_of(schema.as_arrow()));
    Node { operator: Operator::Union(inputs), schema, key: None, label: "union all".to_owned() }
}

/// Finds each key among the columns of a schema, or else appends it to them.
fn place_keys(schema: &SchemaRef, keys: Vec<Physical>) -> (Vec<Physical>, Vec<usize>) {
    let mut columns = all_columns(schema);
    let place = |key: Physical| match key.downcast_ref::<Column>() {
        Some(column) => column.index(),
        None => {
            columns.push(key);
            columns.len() - 1
        }
    };
    let positions = keys.into_iter().map(place).collect();
    (columns, positions)
}

/// The tables that a plan scans, by their names in the catalog.
fn tables_in(plan: &LogicalPlan) -> Result<Vec<String>> {
    let mut names = Vec::new();
    plan.apply_with_subqueries(|plan| {
        if let LogicalPlan::TableScan(scan) = plan {
            names.extend(catalog_name(&scan.table_name));
        }
        Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
    })?;
    Ok(names)
}

impl Lowering<'_> {
    fn lower(&mut self, plan: &LogicalPlan) -> Result<Node> {
        if let Some(stored) = self.shared.get(plan).cloned() {
            return Ok(self.read(&stored));
        }
        if tables_in(plan)?.is_empty() {
            return self.constant(plan);
        }
        let is_subquery = |expr: &Expr| {
            Ok(matches!(expr, Expr::ScalarSubquery(_) | Expr::Exists(_) | Expr::InSubquery(_)))
        };
        for expr in plan.expressions() {
            ensure!(!expr.exists(is_subquery)?, "one of its subqueries cannot be made a join");
        }
        let stored = match plan {
            LogicalPlan::TableScan(scan) => return self.scan(scan),
            LogicalPlan::SubqueryAlias(alias) => return self.lower(&alias.input),
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => return self.lower(&sort.input),
            LogicalPlan::Projection(projection) => {
                let input = self.lower(&projection.input)?;
                return project(
                    input,
                    self.physicals(&projection.expr, projection.input.schema())?,
                );
            }
            LogicalPlan::Filter(node) => {
                let input = match self.best_ranked(node)? {
                    Some(input) => input,
                    None => self.lower(&node.input)?,
                };
                let predicate = self.physical(&node.predicate, node.input.schema())?;
                return Ok(filter(
                    input,
                    predicate,
                    format!("filter {}", node.predicate.human_display()),
                ));
            }
            LogicalPlan::Union(node) => {
                let inputs = node.inputs.iter().map(|input| self.lower(input)).try_collect()?;
                return Ok(union(inputs, &node.schema));
            }
            LogicalPlan::Join(join) => return self.join(join),
            LogicalPlan::Unnest(unnest) => return self.unnest(plan, unnest),
            LogicalPlan::Aggregate(node)
                if matches!(node.group_expr[..], [Expr::GroupingSet(_)]) =>
            {
                return self.grouping_sets(node);
            }
            LogicalPlan::Aggregate(node) => self.aggregate(plan, node)?,
            LogicalPlan::Window(window) => self.window(plan, window)?,
            LogicalPlan::Limit(limit) => return self.limit(limit),
            LogicalPlan::RecursiveQuery(_) => bail!("it is recursive"),
            other => bail!("there is no rule for {}", other.display()),
        };
        self.shared.insert(plan.clone(), stored.clone());
        Ok(self.read(&stored))
    }

    fn physical(&self, expr: &Expr, schema: &DFSchema) -> Result<Physical> {
        let context = PhysicalPlanningContext::default();
        Ok(create_physical_expr(expr, schema, self.state.execution_props(), &context)?)
    }

    fn physicals(&self, exprs: &[Expr], schema: &DFSchema) -> Result<Vec<Physical>> {
        exprs.iter().map(|expr| self.physical(expr, schema)).collect()
    }

    /// Keys are compared by their bits, so the two zeros of a float are made one.
    fn keys(&self, exprs: &[Expr], schema: &DFSchema) -> Result<Vec<Physical>> {
        exprs.iter().map(|expr| self.physical(&one_zero(expr.clone(), schema), schema)).collect()
    }

    /// A node that has these keys among its columns, and where they are.
    fn with_keys(
        &self,
        node: Node,
        keys: &[Expr],
        schema: &DFSchema,
    ) -> Result<(Node, Vec<usize>)> {
        let (columns, positions) = place_keys(&node.schema, self.keys(keys, schema)?);
        let has_all = columns.len() == node.schema.fields().len();
        Ok((if has_all { node } else { project(node, columns)? }, positions))
    }

    /// Stores a node's rows if no index below it can find them by these columns.
    /// The node has the rows of `plan`, and the columns are its `keys`.
    fn seekable(
        &mut self,
        node: Node,
        columns: &[usize],
        (plan, keys): (&LogicalPlan, &[Expr]),
    ) -> Result<Node> {
        if columns.iter().all(|column| node.is_seekable(*column)) {
            return Ok(node);
        }
        let (types, key) = (types_of(&node.schema), node.key.clone());
        let label = "rows, kept so that they can be found by a computed key";
        let stored = self.add_step(Rule::Store(node), vec![types], label.to_owned())?;
        self.describe_rows(plan, |rows| whole::with_keys(rows, keys));
        Ok(self.read(&Stored { key, ..stored }))
    }

    /// `tables` has the column types of each hidden table. Returns all columns of the first.
    fn add_step(
        &mut self,
        rule: Rule,
        tables: Vec<Vec<DataType>>,
        label: String,
    ) -> Result<Stored> {
        let first = self.state_schemas.len();
        for types in &tables {
            ensure!(!types.is_empty(), "it counts rows of which it reads no column");
            let stored = |found: &DataType| {
                let stored = state_type(found).and_then(|t| lakefeed_lake::storable_type(&t).ok());
                stored.with_context(|| format!("it would have to keep values of type {found}"))
            };
            self.state_schemas
                .push(numbered(types.iter().map(stored).collect::<Result<Vec<_>>>()?));
        }
        self.steps.push(Step { rule, tables: first..self.state_schemas.len(), label });
        Ok(Stored { table: first, schema: numbered(tables[0].clone()), key: None })
    }

    fn source(
        &mut self,
        origin: Origin,
        schema: SchemaRef,
        key: Option<Vec<usize>>,
        label: String,
    ) -> Node {
        self.source_count += 1;
        let source =
            Source { id: self.source_count, origin, schema: schema.clone(), key: key.clone() };
        Node { operator: Operator::Source(source), schema, key, label }
    }

    fn read(&mut self, stored: &Stored) -> Node {
        let label = format!("read state {}", stored.table + 1);
        self.source(Origin::State(stored.table), stored.schema.clone(), stored.key.clone(), label)
    }

    fn scan(&mut self, scan: &TableScan) -> Result<Node> {
        let name = catalog_name(&scan.table_name).unwrap_or_default();
        let (_, key) = (self.catalog.keyed_table(&name))
            .with_context(|| format!("{name} keeps no record of its changes"))?;
        let schema = scan.projected_schema.inner().clone();
        let positions = key.iter().map(|column| schema.index_of(column).ok());
        let key = positions.collect::<Option<Vec<_>>>().filter(|key| !key.is_empty());
        let label =
            format!("read {name} ({})", schema.fields().iter().map(|f| f.name()).join(", "));
        Ok(self.source(Origin::Input(name), schema, key, label))
    }

    fn constant(&mut self, plan: &LogicalPlan) -> Result<Node> {
        // One more column, as there may be none.
        let columns = ties::columns(plan).into_iter().chain([lit(true).alias("__present")]);
        let padded = LogicalPlanBuilder::from(plan.clone()).project(columns)?.build()?;
        let types = types_of(padded.schema().as_arrow());
        let rule = Rule::Constant(self.state.clone().into(), padded.into());
        let stored = self.add_step(rule, vec![types], "constant rows, computed once".to_owned())?;
        Ok(self.read(&stored.first(plan.schema().fields().len())?))
    }

    fn unnest(&mut self, plan: &LogicalPlan, unnest: &Unnest) -> Result<Node> {
        let input = self.lower(&unnest.input)?;
        let is_unnested = |column: &usize| {
            unnest.struct_type_columns.contains(column)
                || unnest.list_type_columns.iter().any(|(list, _)| list == column)
        };
        let origins =
            unnest.dependency_indices.iter().map(|from| Some(*from).filter(|c| !is_unnested(c)));
        let step =
            node::Step::Unnest(Fragment::new(self.session, self.state, plan, &unnest.input)?);
        Ok(Node {
            operator: Operator::Map { input: input.into(), step, origins: origins.collect() },
            schema: numbered(types_of(unnest.schema.as_arrow())),
            key: None,
            label: "unnest".to_owned(),
        })
    }
}

impl Stored {
    fn only(self, columns: &[usize]) -> Result<Self> {
        Ok(Self { schema: self.schema.project(columns)?.into(), ..self })
    }

    fn first(self, count: usize) -> Result<Self> {
        self.only(&Vec::from_iter(0..count))
    }
}
