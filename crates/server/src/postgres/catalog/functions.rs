//! The Postgres functions that catalog queries call, as SQL that DataFusion plans.

use std::ops::ControlFlow;

use anyhow::Result;
use datafusion::sql::sqlparser::ast::{
    self, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident,
    visit_expressions_mut,
};

use super::rewrite::{Rewriter, array, expression, last_part, literal, number, text};
use crate::sql_text::tokens;

const NULL: &str = "cast(null as text)";

/// Functions, and the SQL that stands for them. `$1` is the first argument.
const REPLACED: [(&str, &str); 9] = [
    (
        "current_database current_catalog current_user session_user user pg_get_userbyid",
        "'lakefeed'",
    ),
    ("version", concat!("'PostgreSQL 15.0 (Lakefeed ", env!("CARGO_PKG_VERSION"), ")'")),
    ("pg_encoding_to_char", "'UTF8'"),
    ("pg_is_in_recovery", "false"),
    ("pg_table_is_visible pg_type_is_visible", "true"),
    ("pg_get_expr obj_description col_description shobj_description pg_size_pretty", NULL),
    (
        "quote_ident",
        r#"case when $1 ~ '^[a-z_][a-z0-9_]*$' then $1 else '"' || replace($1, '"', '""') || '"' end"#,
    ),
    ("array_lower", "1"),
    ("array_upper", "cast(array_length($1) as bigint)"),
];

const OF_SESSION: [&str; 4] =
    ["current_setting", "current_schema", "current_schemas", "pg_backend_pid"];

fn replacement(function: &str) -> Option<&'static str> {
    let entry = REPLACED.iter().find(|(names, _)| names.split(' ').any(|name| name == function));
    entry.map(|(_, sql)| *sql)
}

fn asks_privilege(function: &str) -> bool {
    function.starts_with("has_") && function.ends_with("_privilege")
}

pub(super) fn is_about_session(function: &str) -> bool {
    let is_replaced = replacement(function).is_some() && !function.starts_with("array_");
    is_replaced || OF_SESSION.contains(&function) || asks_privilege(function)
}

impl Rewriter<'_> {
    pub(super) fn current_schema(&self) -> Expr {
        let first = self.settings.search_path.first();
        first.map_or(Expr::value(ast::Value::Null), |schema| text(schema))
    }

    pub(super) fn plainer_call(&self, function: &mut Function) -> Result<Option<Expr>> {
        let name = last_part(&function.name);
        function.name = vec![Ident::new(&name)].into();
        let arguments = match &function.args {
            FunctionArguments::List(list) => list.args.iter().filter_map(unnamed).collect(),
            // `array(select ...)` lists members and options, of which there are none.
            FunctionArguments::Subquery(query) if query.to_string().ends_with("WHERE false") => {
                return Ok(Some(text("{}")));
            }
            _ => Vec::new(),
        };
        let first = arguments.first().copied();
        Ok(Some(match (name.as_str(), first.and_then(literal)) {
            ("current_setting", Some(setting)) => text(self.settings.get(setting)?),
            ("current_schema", _) => self.current_schema(),
            ("current_schemas", _) => {
                let implicit = first.is_some_and(|flag| flag.to_string() == "true");
                let path = self.settings.search_path.iter().map(String::as_str);
                array(implicit.then_some("pg_catalog").into_iter().chain(path).map(text).collect())
            }
            ("pg_backend_pid", _) => expression(&format!("cast({} as int)", number(self.pid)))?,
            ("parse_ident", Some(dotted)) => {
                let part = |part: &str| match part.strip_prefix('"') {
                    Some(quoted) => text(quoted.trim_end_matches('"')),
                    None => text(&part.to_lowercase()),
                };
                array(tokens(dotted).filter(|token| *token != ".").map(part).collect())
            }
            ("format", Some(pattern)) => format(pattern, &arguments[1..])?,
            // The catalog's own arrays hold privileges and options, which are all NULL.
            ("array_length" | "array_to_string", _) if !first.is_some_and(is_array) => {
                expression(NULL)?
            }
            _ if asks_privilege(&name) => {
                let asked = arguments.last().and_then(|last| literal(last)).unwrap_or("select");
                let asked = asked.to_lowercase();
                let reads = ["select", "usage", "connect"].iter().any(|word| asked.contains(word));
                Expr::value(ast::Value::Boolean(reads))
            }
            _ => return replacement(&name).map(|sql| expand(sql, first)).transpose(),
        }))
    }
}

fn unnamed(argument: &FunctionArg) -> Option<&Expr> {
    match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    }
}

fn is_array(expr: &Expr) -> bool {
    matches!(expr, Expr::Array(_) | Expr::Function(_))
}

fn expand(sql: &str, argument: Option<&Expr>) -> Result<Expr> {
    let mut expanded = expression(sql)?;
    let _ = visit_expressions_mut(&mut expanded, |part| {
        if let (Expr::Value(value), Some(argument)) = (&*part, argument)
            && matches!(value.value, ast::Value::Placeholder(_))
        {
            *part = argument.clone();
        }
        ControlFlow::<()>::Continue(())
    });
    Ok(expanded)
}

/// Postgres's `format`, with `%s` and `%I`.
fn format(pattern: &str, arguments: &[&Expr]) -> Result<Expr> {
    let (mut sections, mut arguments) = (pattern.split('%'), arguments.iter());
    let mut parts = Vec::from_iter(sections.next().map(text));
    for section in sections {
        let (sql, rest) = match section.split_at_checked(1) {
            Some(("s", rest)) => (Some("$1"), rest),
            Some(("I", rest)) => (replacement("quote_ident"), rest),
            _ => (None, section),
        };
        let (Some(sql), Some(argument)) = (sql, arguments.next()) else {
            anyhow::bail!("`format` takes an argument for each %s and %I, and no other specifier");
        };
        parts.extend([expand(sql, Some(argument))?, text(rest)]);
    }
    let parts: Vec<_> = parts.iter().map(ToString::to_string).collect();
    expression(&format!("concat({})", parts.join(", ")))
}
