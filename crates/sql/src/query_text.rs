//! What a query may do and a model may not: repeat a column's name, and leave a schema out.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, Expr, Ident, SelectItem, SetExpr, Visit, visit_expressions,
};

use crate::SqlError;
use crate::catalog::Provider;
use crate::parse::{self, normalize};

/// Separates a column's name from the number that makes it unique, as DataFusion requires.
const MARK: char = '\u{1}';

/// A unique name for a result's column, which [`shown_name`] turns back.
pub fn numbered_name(name: &str, number: usize) -> String {
    format!("{name}{MARK}{number}")
}

pub fn shown_name(name: &str) -> &str {
    name.split(MARK).next().unwrap_or(name)
}

impl Provider {
    /// Only planning tells which names collide, so they are numbered once it has failed.
    pub(crate) async fn plan_query(
        &self,
        sql: &str,
    ) -> Result<(SessionState, LogicalPlan), SqlError> {
        let failure = match self.plan(parse::statement(sql)?).await {
            Ok(planned) => return Ok(planned),
            Err(failure) => failure,
        };
        let mut statement = parse::statement(sql)?;
        let Some(query) = query_in(&mut statement) else { return Err(failure) };
        number_columns(&mut query.body, &names_in(&query.order_by));
        let numbered = self.plan(statement).await;
        numbered.map_err(|error| if error.message.contains(MARK) { failure } else { error })
    }
}

fn names_in(clause: &impl Visit) -> HashSet<String> {
    let mut names = HashSet::new();
    let _ = visit_expressions(clause, |expr| {
        if let Expr::Identifier(name) = expr {
            names.insert(normalize(name));
        }
        ControlFlow::<()>::Continue(())
    });
    names
}

fn query_in(statement: &mut Statement) -> Option<&mut ast::Query> {
    match statement {
        Statement::Explain(explain) => query_in(&mut explain.statement),
        Statement::Statement(inner) => match inner.as_mut() {
            ast::Statement::Query(query) => Some(query),
            _ => None,
        },
        _ => None,
    }
}

/// The first column of each name keeps it, since `ORDER BY` and others may use it. Beside a `*`,
/// which may hold any name, only an alias that the rows are `ordered_by` keeps it.
fn number_columns(body: &mut SetExpr, ordered_by: &HashSet<String>) {
    let select = match body {
        SetExpr::Select(select) => select,
        SetExpr::Query(query) => return number_columns(&mut query.body, ordered_by),
        SetExpr::SetOperation { left, right, .. } => {
            number_columns(left, ordered_by);
            return number_columns(right, ordered_by);
        }
        _ => return,
    };
    let has_wildcard = (select.projection.iter())
        .any(|item| matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..)));
    let mut taken = HashMap::new();
    for (number, item) in select.projection.iter_mut().enumerate() {
        let (expr, name, may_keep) = match &*item {
            SelectItem::ExprWithAlias { expr, alias } => {
                (expr, normalize(alias), !has_wildcard || ordered_by.contains(&normalize(alias)))
            }
            SelectItem::UnnamedExpr(expr) => match column_name(expr) {
                Some(name) => (expr, name, !has_wildcard),
                None => (expr, expr.to_string(), false),
            },
            _ => continue,
        };
        let keeps = match taken.get(&name) {
            // Ordering by the name of two different columns stays a mistake.
            Some(first) => first != expr && ordered_by.contains(&name),
            None => may_keep,
        };
        if keeps {
            taken.insert(name, expr.clone());
        } else {
            let alias = Ident::with_quote('"', numbered_name(&name, number));
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
        }
    }
}

fn column_name(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Identifier(name) => Some(normalize(name)),
        Expr::CompoundIdentifier(parts) => parts.last().map(normalize),
        Expr::Cast { expr, .. } => column_name(expr),
        _ => None,
    }
}

/// Puts a schema in front of each table that has none and for which `schema_of` knows one.
pub fn qualify<'a>(sql: &str, schema_of: impl Fn(&str) -> Option<&'a str>) -> String {
    let mut statement = parse::statement(sql).ok();
    let query = statement.as_mut().and_then(query_in);
    let mentions = query.map(|query| parse::mentions_in(&*query)).unwrap_or_default();
    let schemas: Vec<_> = (mentions.iter().filter(|table| !table.name.contains('.')))
        .filter_map(|table| Some(((table.line, table.column), schema_of(&table.name)?)))
        .collect();
    let mut qualified = String::with_capacity(sql.len());
    for (text, line) in sql.split_inclusive('\n').zip(1..) {
        for (character, column) in text.chars().zip(1..) {
            if let Some((_, schema)) = schemas.iter().find(|(place, _)| *place == (line, column)) {
                qualified += &format!("{}.", Ident::with_quote('"', *schema));
            }
            qualified.push(character);
        }
    }
    qualified
}
