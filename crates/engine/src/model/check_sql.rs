//! Checks as SQL.
//!
//! The rows that fail a row check are a query, which is kept up to date like any model. So a
//! check costs in proportion to the change, and a mended row leaves its result by itself.

use itertools::Itertools;
use lakefeed_project::{Check, OnFail, Rule};
use serde_json::Value;

use crate::calendar::Time;
use crate::columns::{quoted, quoted_table};

/// The query for what fails `check` in `table`, or `None` if it judges the table as a whole.
pub(crate) fn failures(check: &Check, table: &str) -> Option<String> {
    let table = quoted_table(table);
    Some(match &check.rule {
        Rule::Sql(query) => query.clone(),
        Rule::Unique(columns) if check.on_fail == OnFail::Quarantine => {
            format!("select * from {table} qualify {}", repeated(columns))
        }
        Rule::Unique(columns) => format!(
            "select {0}, count(*) as copies from {table} where {1} group by {0} having count(*) > 1",
            list(columns),
            filled(columns),
        ),
        rule => format!("select * from {table} as checked where {}", failing(rule)?),
    })
}

/// The query for the rows of `table` that no check sets aside.
pub(crate) fn passing(checks: &[Check], table: &str, columns: &str) -> String {
    let rules =
        checks.iter().filter(|check| check.on_fail == OnFail::Quarantine).map(|check| &check.rule);
    let clause = |keyword: &str, conditions: Vec<String>| match conditions.is_empty() {
        true => String::new(),
        false => format!(
            " {keyword} {}",
            conditions.iter().map(|test| format!("not ({test})")).join(" and ")
        ),
    };
    let repeats = rules.clone().filter_map(|rule| match rule {
        Rule::Unique(columns) => Some(repeated(columns)),
        _ => None,
    });
    format!(
        "select {columns} from (select * from {}{}) as checked{}",
        quoted_table(table),
        clause("qualify", repeats.collect()),
        clause("where", rules.filter_map(failing).collect()),
    )
}

/// A condition, never NULL, on a row of `checked`. As in SQL's constraints, NULL passes.
fn failing(rule: &Rule) -> Option<String> {
    Some(match rule {
        Rule::NotNull(columns) => {
            columns.iter().map(|name| format!("{} is null", quoted(name))).join(" or ")
        }
        Rule::AcceptedValues { column, values } => {
            let values = values.iter().filter(|value| !value.is_null()).map(literal).join(", ");
            format!("({} in ({values})) is false", quoted(column))
        }
        Rule::Relationships { column, to, field } => format!(
            "checked.{0} is not null and not exists (select 1 from {1} as parent where parent.{2} = checked.{0})",
            quoted(column),
            quoted_table(to),
            quoted(field),
        ),
        // The line break ends a comment in the condition.
        Rule::Expect(condition) => format!("({condition}\n) is false"),
        _ => return None,
    })
}

/// The query for the newest instant in `column`, in microseconds.
pub(crate) fn newest(table: &str, column: &str) -> String {
    format!(
        "select cast(date_part('epoch', cast(max({}) as timestamptz)) * 1000000 as bigint) from {}",
        quoted(column),
        quoted_table(table),
    )
}

pub(crate) fn count_between(table: &str, column: &str, start: Time, end: Time) -> String {
    let instant = |time: Time| format!("cast('{}' as timestamptz)", time.to_rfc3339());
    format!(
        "select count(*) from {0} where cast({1} as timestamptz) >= {2} and cast({1} as timestamptz) < {3}",
        quoted_table(table),
        quoted(column),
        instant(start),
        instant(end),
    )
}

fn repeated(columns: &[String]) -> String {
    format!("count(*) over (partition by {}) > 1 and {}", list(columns), filled(columns))
}

fn list(columns: &[String]) -> String {
    columns.iter().map(|name| quoted(name)).join(", ")
}

fn filled(columns: &[String]) -> String {
    columns.iter().map(|name| format!("{} is not null", quoted(name))).join(" and ")
}

fn literal(value: &Value) -> String {
    match value {
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        Value::String(text) => format!("'{}'", text.replace('\'', "''")),
        other => literal(&Value::String(other.to_string())),
    }
}
