//! Turns the Postgres idioms of catalog queries into SQL that DataFusion plans.

use std::collections::HashSet;
use std::ops::ControlFlow;

use anyhow::{Context, Result};
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, DataType, Expr, Function, FunctionArg, FunctionArgExpr,
    FunctionArguments, Ident, JoinOperator, ObjectName, Query, Select, SelectItem, SetExpr,
    TableFactor, VisitorMut, visit_expressions, visit_expressions_mut,
};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use serde_json::Value;

use super::tables::{Relation, is_always_empty, oid};
use crate::postgres::state::setting;

/// Separates a column's name from the number that makes it unique, as DataFusion requires.
const MARK: char = '\u{1}';

/// Functions, and the SQL that stands for them. `$1` is the first argument. The catalog's arrays
/// hold privileges and options, which are all NULL.
const FUNCTIONS: [(&str, &str); 9] = [
    (
        "current_database current_catalog current_user session_user user pg_get_userbyid",
        "'lakefeed'",
    ),
    ("current_schema", "'public'"),
    ("current_schemas", "make_array('pg_catalog', 'public')"),
    ("version", concat!("'PostgreSQL 15.0 (Lakefeed ", env!("CARGO_PKG_VERSION"), ")'")),
    ("pg_encoding_to_char", "'UTF8'"),
    ("pg_is_in_recovery", "false"),
    (
        "pg_table_is_visible pg_type_is_visible has_table_privilege has_schema_privilege \
         has_column_privilege has_any_column_privilege has_database_privilege",
        "true",
    ),
    (
        "pg_get_expr obj_description col_description shobj_description pg_size_pretty \
         array_to_string array_length",
        "cast(null as text)",
    ),
    (
        "quote_ident",
        r#"case when $1 ~ '^[a-z_][a-z0-9_]*$' then $1 else '"' || replace($1, '"', '""') || '"' end"#,
    ),
];

fn replacement(function: &str) -> Option<&'static str> {
    let entry = FUNCTIONS.iter().find(|(names, _)| names.split(' ').any(|name| name == function));
    entry.map(|(_, sql)| *sql)
}

pub(super) fn is_session_function(name: &str) -> bool {
    name == "current_setting" || (replacement(name).is_some() && !name.starts_with("array_"))
}

pub(super) fn shown_name(name: &str) -> &str {
    name.split(MARK).next().unwrap_or(name)
}

pub(super) struct Rewriter<'a> {
    pub relations: &'a [Relation],
    pub parameters: &'a [Value],
}

type Flow = ControlFlow<anyhow::Error>;

fn flow(result: Result<()>) -> Flow {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Rewriter<'_> {
    type Break = anyhow::Error;

    /// Questions about keys, triggers, policies and the like use much that DataFusion lacks, and
    /// their answer is known.
    fn pre_visit_query(&mut self, query: &mut Query) -> Flow {
        let Some(select) = known_to_be_empty(&query.body) else { return ControlFlow::Continue(()) };
        let columns = select.projection.iter().map(|item| {
            format!("cast(null as text) as {}", Ident::with_quote('"', column_name(item)))
        });
        let sql = format!("select {} where false", columns.collect::<Vec<_>>().join(", "));
        flow(
            parser(&sql)
                .and_then(|mut parser| Ok(parser.parse_query()?))
                .map(|empty| *query = *empty),
        )
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> Flow {
        let mut taken = HashSet::new();
        for (number, item) in select.projection.iter_mut().enumerate() {
            let name = column_name(item);
            let is_first = taken.insert(name.clone());
            let expr = match &*item {
                SelectItem::UnnamedExpr(Expr::CompoundIdentifier(_)) if is_first => continue,
                SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => expr,
                _ => continue,
            };
            let name = if is_first { name } else { format!("{name}{MARK}{number}") };
            *item = SelectItem::ExprWithAlias {
                expr: expr.clone(),
                alias: Ident::with_quote('"', name),
            };
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> Flow {
        flow(self.plainer(expr).map(|plainer| plainer.into_iter().for_each(|new| *expr = new)))
    }
}

impl Rewriter<'_> {
    fn plainer(&self, expr: &mut Expr) -> Result<Option<Expr>> {
        Ok(match expr {
            Expr::Collate { expr, .. } => Some(*expr.clone()),
            Expr::Cast { expr, data_type, .. } => self.plainer_cast(expr, data_type),
            Expr::Function(function) => plainer_call(function)?,
            Expr::Identifier(name) if name.value.eq_ignore_ascii_case("current_schema") => {
                Some(text("public"))
            }
            Expr::BinaryOp { op, .. } => {
                if let BinaryOperator::PGCustomBinaryOperator(parts) = op
                    && let Expr::BinaryOp { op: bare, .. } =
                        expression(&format!("a {} b", parts.last().map_or("", String::as_str)))?
                {
                    *op = bare;
                }
                None
            }
            Expr::Value(value) => match &value.value {
                ast::Value::Placeholder(name) => Some(self.parameter(name)?),
                ast::Value::EscapedStringLiteral(unescaped) => Some(text(unescaped)),
                _ => None,
            },
            _ => None,
        })
    }

    fn parameter(&self, name: &str) -> Result<Expr> {
        let index = name[1..].parse::<usize>().ok().and_then(|number| number.checked_sub(1));
        let value = index.and_then(|index| self.parameters.get(index));
        Ok(match value.with_context(|| format!("{name} has no value"))? {
            Value::String(value) => text(value),
            Value::Number(value) => number(value),
            _ => Expr::value(ast::Value::Null),
        })
    }

    /// Object ids are plain numbers here, and names plain text.
    fn plainer_cast(&self, operand: &Expr, data_type: &mut DataType) -> Option<Expr> {
        let name = match &*data_type {
            DataType::Regclass => "regclass".into(),
            DataType::Custom(name, _) => last_part(name),
            _ => return None,
        };
        match (name.as_str(), literal(operand)) {
            ("regclass", Some(written)) => {
                let written = written.replace('"', "");
                let relation = self.relations.iter().find(|relation| relation.name == written);
                let found = written.parse().ok().or(relation.map(Relation::oid));
                Some(number(found.unwrap_or_else(|| oid(&written))))
            }
            ("regproc", Some(written)) => Some(text(written.trim_start_matches("pg_catalog."))),
            ("regclass" | "regtype" | "regnamespace" | "regproc", _) => Some(operand.clone()),
            (other, _) => {
                let is_number = ["oid", "int2", "int4", "int8"].contains(&other);
                *data_type = if is_number { DataType::BigInt(None) } else { DataType::Text };
                None
            }
        }
    }
}

fn plainer_call(function: &mut Function) -> Result<Option<Expr>> {
    let name = last_part(&function.name);
    function.name = vec![Ident::new(&name)].into();
    let first = match &function.args {
        FunctionArguments::List(list) => list.args.first(),
        _ => None,
    };
    let first = match first {
        Some(FunctionArg::Unnamed(FunctionArgExpr::Expr(first))) => Some(first),
        _ => None,
    };
    if let ("current_setting", Some(name)) = (name.as_str(), first.and_then(literal)) {
        return Ok(Some(text(setting(name)?)));
    }
    let Some(sql) = replacement(&name) else { return Ok(None) };
    let mut expanded = expression(sql)?;
    let _ = visit_expressions_mut(&mut expanded, |part| {
        if let (Expr::Value(value), Some(first)) = (&*part, first)
            && matches!(value.value, ast::Value::Placeholder(_))
        {
            *part = first.clone();
        }
        ControlFlow::<()>::Continue(())
    });
    Ok(Some(expanded))
}

/// The first SELECT of a query that inner-joins an empty table in each of its branches.
fn known_to_be_empty(body: &SetExpr) -> Option<&Select> {
    match body {
        SetExpr::Query(query) => known_to_be_empty(&query.body),
        SetExpr::SetOperation { left, right, .. } => {
            known_to_be_empty(right).and(known_to_be_empty(left))
        }
        SetExpr::Select(select) => {
            let is_empty = |factor: &TableFactor| match factor {
                TableFactor::Table { name, .. } => is_always_empty(&last_part(name)),
                TableFactor::Derived { subquery, .. } => {
                    known_to_be_empty(&subquery.body).is_some()
                }
                _ => false,
            };
            let reads_nothing = select.from.iter().any(|from| {
                from.joins.iter().fold(is_empty(&from.relation), |empty, join| {
                    match join.join_operator {
                        JoinOperator::Left(_) | JoinOperator::LeftOuter(_) => empty,
                        JoinOperator::Join(_)
                        | JoinOperator::Inner(_)
                        | JoinOperator::CrossJoin(_) => empty || is_empty(&join.relation),
                        _ => false,
                    }
                })
            });
            (reads_nothing && !counts(select)).then_some(select)
        }
        _ => None,
    }
}

/// A count of no rows is still a row.
fn counts(select: &Select) -> bool {
    let found = visit_expressions(&select.projection, |expr| match expr {
        Expr::Function(function) if last_part(&function.name) == "count" => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    found.is_break()
}

/// The name that Postgres gives a result column.
fn column_name(item: &SelectItem) -> String {
    fn of_ident(name: &Ident) -> String {
        if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
    }
    fn of(expr: &Expr) -> Option<String> {
        match expr {
            Expr::Identifier(name) => Some(of_ident(name)),
            Expr::CompoundIdentifier(parts) => parts.last().map(of_ident),
            Expr::Function(function) => Some(last_part(&function.name)),
            Expr::Cast { expr, .. } => of(expr),
            _ => None,
        }
    }
    let name = match item {
        SelectItem::ExprWithAlias { alias, .. } => Some(of_ident(alias)),
        SelectItem::UnnamedExpr(expr) => of(expr),
        _ => None,
    };
    name.unwrap_or("?column?".into())
}

fn last_part(name: &ObjectName) -> String {
    let last = name.0.last().and_then(|part| part.as_ident());
    last.map(|ident| ident.value.to_lowercase()).unwrap_or_default()
}

fn literal(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Value(ast::ValueWithSpan { value: ast::Value::SingleQuotedString(text), .. }) => {
            Some(text)
        }
        _ => None,
    }
}

fn text(value: &str) -> Expr {
    Expr::value(ast::Value::SingleQuotedString(value.into()))
}

fn number(value: impl ToString) -> Expr {
    Expr::value(ast::Value::Number(value.to_string(), false))
}

fn parser(sql: &str) -> Result<Parser<'static>> {
    Ok(Parser::new(&PostgreSqlDialect {}).try_with_sql(sql)?)
}

fn expression(sql: &str) -> Result<Expr> {
    Ok(parser(sql)?.parse_expr()?)
}
