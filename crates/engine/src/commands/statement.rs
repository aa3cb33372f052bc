//! Reads a statement that changes a plain table as queries for the rows that go and come.

use anyhow::Result;
use arrow::datatypes::Schema;
use datafusion::sql::sqlparser::ast::{
    Assignment, AssignmentTarget, BinaryOperator, ColumnOption, CreateTable, Delete, Expr,
    FromTable, HiveDistributionStyle, Ident, Insert, Merge, MergeAction, MergeClauseKind,
    MergeInsertKind, ObjectName, Statement, TableFactor, TableObject, Update, UpdateTableFromKind,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use itertools::Itertools;

use super::refuse;
use crate::columns::quoted;
use crate::graph::unknown;

/// The statement, if it is one that writes.
pub(crate) fn parse(sql: &str) -> Option<Statement> {
    let statement = Parser::parse_sql(&GenericDialect, sql).ok()?.into_iter().exactly_one().ok()?;
    use Statement::*;
    matches!(statement, CreateTable(_) | Insert(_) | Update(_) | Delete(_) | Merge(_))
        .then_some(statement)
}

/// One query. Its first columns are a row that goes, if `removes`, and the others a row that comes.
pub(super) struct Part {
    pub sql: String,
    pub removes: bool,
    /// The columns of the rows that come. Empty if none do.
    pub adds: Vec<String>,
}

#[derive(Default)]
pub(super) struct Rewrite {
    pub parts: Vec<Part>,
    /// The rows that come replace their partitions.
    pub overwrites: bool,
    /// Gives the one partition that is replaced, even if no row comes.
    pub partition: Option<Part>,
}

pub(super) fn target(statement: &Statement) -> Result<String> {
    let name = match statement {
        Statement::CreateTable(create) => &create.name,
        Statement::Insert(Insert { table: TableObject::TableName(name), .. }) => name,
        Statement::Update(update) => named(&update.table.relation)?.0,
        Statement::Delete(delete) => named(deleted_from(delete)?)?.0,
        Statement::Merge(merge) => named(&merge.table)?.0,
        _ => return refuse("the statement names no table to change"),
    };
    Ok(name.0.iter().filter_map(|part| part.as_ident()).map(normal).join("."))
}

/// The query for a new table's columns and rows, and its partition columns.
pub(super) fn creation(create: &CreateTable) -> Result<(String, Vec<String>)> {
    let mut columns = create.columns.clone();
    let mut partitions = Vec::new();
    if let HiveDistributionStyle::PARTITIONED { columns: listed } = &create.hive_distribution {
        partitions.extend(listed.iter().map(|column| normal(&column.name)));
        let typed = listed.iter().filter(|column| !column.data_type.to_string().is_empty());
        columns.extend(
            typed
                .filter(|column| {
                    create.columns.iter().all(|other| normal(&other.name) != normal(&column.name))
                })
                .cloned(),
        );
    }
    let listed = match create.partition_by.as_deref() {
        Some(Expr::Tuple(items)) => items.iter().collect(),
        Some(Expr::Nested(item)) => vec![&**item],
        other => other.into_iter().collect_vec(),
    };
    for item in listed {
        let Expr::Identifier(name) = item else {
            return refuse(format!("a plain table is partitioned by columns, and {item} is none"));
        };
        partitions.push(normal(name));
    }
    let mut options = columns.iter().flat_map(|column| &column.options);
    if !create.constraints.is_empty() || options.any(|option| option.option != ColumnOption::Null) {
        return refuse(
            "a plain table has no constraints or defaults; put checks on a model that reads it",
        );
    }
    let sql = match (&create.query, columns.is_empty()) {
        (Some(query), true) => query.to_string(),
        (None, false) => {
            let columns = columns
                .iter()
                .map(|column| format!("cast(null as {}) as {}", column.data_type, column.name));
            format!("select {} limit 0", columns.format(", "))
        }
        _ => return refuse("CREATE TABLE takes either a list of columns or AS SELECT"),
    };
    Ok((sql, partitions))
}

pub(super) fn rewrite(statement: &Statement, schema: &Schema) -> Result<Rewrite> {
    let columns = Columns(schema.fields().iter().map(|field| field.name().clone()).collect());
    let only = |part| Rewrite { parts: vec![part], ..Rewrite::default() };
    let condition =
        |selection: &Option<Expr>| selection.as_ref().map_or("true".into(), Expr::to_string);
    match statement {
        Statement::Insert(insert) => columns.insert(insert),
        Statement::Update(
            update @ Update { returning: None, output: None, or: None, limit: None, .. },
        ) => {
            let others = update.from.iter().flat_map(
                |(UpdateTableFromKind::BeforeSet(tables)
                 | UpdateTableFromKind::AfterSet(tables))| tables,
            );
            let from = [&update.table].into_iter().chain(others).join(", ");
            let rest = format!("from {from} where {}", condition(&update.selection));
            columns.change(&update.table.relation, Some(&update.assignments), &rest).map(only)
        }
        Statement::Delete(delete @ Delete { returning: None, output: None, limit: None, .. }) => {
            let (table, test) = (deleted_from(delete)?, condition(&delete.selection));
            let rest = match &delete.using {
                Some(others) => format!(
                    "from {table} where exists (select 1 from {} where {test})",
                    others.iter().join(", ")
                ),
                None => format!("from {table} where {test}"),
            };
            columns.change(table, None, &rest).map(only)
        }
        Statement::Merge(merge @ Merge { output: None, .. }) => columns.merge(merge),
        _ => refuse("RETURNING, OUTPUT, LIMIT and OR are not supported in a statement that writes"),
    }
}

/// Those of the table that is changed.
struct Columns(Vec<String>);

impl Columns {
    fn find(&self, name: Option<&Ident>) -> Result<String> {
        let name = name.map(normal).unwrap_or_default();
        if self.0.contains(&name) { Ok(name) } else { refuse(unknown("column", &name, &self.0)) }
    }

    /// The listed columns, or with no list all but those in `fixed`.
    fn listed(&self, names: &[ObjectName], fixed: &[String]) -> Result<Vec<String>> {
        let listed: Vec<String> = match names {
            [] => self.0.iter().filter(|name| !fixed.contains(name)).cloned().collect(),
            names => names.iter().map(|name| self.find(last(name))).try_collect()?,
        };
        let all = [&listed, fixed].concat();
        match all.iter().duplicates().next() {
            Some(name) => refuse(format!("the column {name} is given twice")),
            None => Ok(all),
        }
    }

    fn insert(&self, insert: &Insert) -> Result<Rewrite> {
        let Insert {
            source: Some(source),
            on: None,
            or: None,
            ignore: false,
            replace_into: false,
            returning: None,
            output: None,
            ..
        } = insert
        else {
            return refuse(
                "INSERT takes VALUES or a SELECT and nothing after it; MERGE INTO handles rows that exist",
            );
        };
        let (mut fixed, mut values) = (Vec::new(), Vec::new());
        let partition = insert.partitioned.as_deref().unwrap_or_default();
        for item in partition {
            if let Expr::BinaryOp { left, op: BinaryOperator::Eq, right } = item
                && let Expr::Identifier(name) = &**left
            {
                fixed.push(self.find(Some(name))?);
                values.push(right.to_string());
            }
        }
        let after = insert.after_columns.iter().map(|name| ObjectName::from(vec![name.clone()]));
        let adds =
            self.listed(&insert.columns.iter().cloned().chain(after).collect_vec(), &fixed)?;
        let sql = match values.is_empty() {
            true => source.to_string(),
            false => format!("select *, {} from ({source}) as given", aliased(&values)),
        };
        let is_one = !fixed.is_empty() && fixed.len() == partition.len();
        let partition = is_one.then(|| Part {
            sql: format!("select {}", aliased(&values)),
            removes: false,
            adds: fixed,
        });
        Ok(Rewrite {
            parts: vec![Part { sql, removes: false, adds }],
            overwrites: insert.overwrite,
            partition,
        })
    }

    /// Removes the rows that `rest` selects, and with `assignments` adds them again changed.
    fn change(
        &self,
        table: &TableFactor,
        assignments: Option<&[Assignment]>,
        rest: &str,
    ) -> Result<Part> {
        let qualifier = named(table)?.1;
        let old = self.0.iter().map(|name| format!("{qualifier}.{}", quoted(name))).collect_vec();
        let mut new = assignments.map_or(Vec::new(), |_| old.clone());
        for Assignment { target, value } in assignments.unwrap_or_default() {
            let AssignmentTarget::ColumnName(name) = target else {
                return refuse("SET takes one column at a time");
            };
            let name = self.find(last(name))?;
            self.0
                .iter()
                .zip(&mut new)
                .filter(|(column, _)| **column == name)
                .for_each(|(_, item)| *item = value.to_string());
        }
        let adds = assignments.map_or(Vec::new(), |_| self.0.clone());
        Ok(Part {
            sql: format!("select {} {rest}", aliased(&[old, new].concat())),
            removes: true,
            adds,
        })
    }

    fn merge(&self, merge: &Merge) -> Result<Rewrite> {
        let Merge { table, source, on, .. } = merge;
        let rows_of = |kind: &MergeClauseKind| match kind {
            MergeClauseKind::Matched => format!("from {table} join {source} on {on} where true"),
            MergeClauseKind::NotMatchedBySource => {
                format!("from {table} where not exists (select 1 from {source} where {on})")
            }
            _ => format!("from {source} where not exists (select 1 from {table} where {on})"),
        };
        let mut parts = Vec::new();
        for (index, clause) in merge.clauses.iter().enumerate() {
            let test = |predicate: &Option<Expr>| {
                predicate.as_ref().map_or("true".into(), Expr::to_string)
            };
            let mut rest =
                format!("{} and ({})", rows_of(&clause.clause_kind), test(&clause.predicate));
            // A row goes to the first clause that takes it.
            for earlier in merge.clauses[..index]
                .iter()
                .filter(|other| rows_of(&other.clause_kind) == rows_of(&clause.clause_kind))
            {
                rest += &format!(" and ({}) is not true", test(&earlier.predicate));
            }
            parts.push(match &clause.action {
                MergeAction::Delete { .. } => self.change(table, None, &rest)?,
                MergeAction::Update(update)
                    if update.update_predicate.is_none() && update.delete_predicate.is_none() =>
                {
                    self.change(table, Some(&update.assignments), &rest)?
                }
                MergeAction::Insert(insert) if insert.insert_predicate.is_none() => {
                    let adds = self.listed(&insert.columns, &[])?;
                    let values = match &insert.kind {
                        MergeInsertKind::Values(values) => values
                            .rows
                            .iter()
                            .flat_map(|row| row.iter())
                            .map(Expr::to_string)
                            .collect_vec(),
                        MergeInsertKind::Row => adds.iter().map(|name| quoted(name)).collect(),
                    };
                    Part {
                        sql: format!("select {} {rest}", aliased(&values)),
                        removes: false,
                        adds,
                    }
                }
                _ => return refuse("put the condition of a MERGE clause before THEN"),
            });
        }
        Ok(Rewrite { parts, ..Rewrite::default() })
    }
}

/// A table's name, and what the rest of the statement calls it.
fn named(table: &TableFactor) -> Result<(&ObjectName, String)> {
    match table {
        TableFactor::Table { name, alias, .. } => {
            Ok((name, alias.as_ref().map_or(name.to_string(), |alias| alias.name.to_string())))
        }
        other => refuse(format!("{other} is no table that can be changed")),
    }
}

fn deleted_from(delete: &Delete) -> Result<&TableFactor> {
    let (FromTable::WithFromKeyword(tables) | FromTable::WithoutKeyword(tables)) = &delete.from;
    match &tables[..] {
        [table] if table.joins.is_empty() && delete.tables.is_empty() => Ok(&table.relation),
        _ => refuse("DELETE takes one table; name the others after USING"),
    }
}

/// A select list whose names cannot clash.
fn aliased(items: &[String]) -> String {
    items.iter().enumerate().map(|(index, item)| format!("{item} as _{index}")).join(", ")
}

fn last(name: &ObjectName) -> Option<&Ident> {
    name.0.last()?.as_ident()
}

fn normal(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_ascii_lowercase() }
}
