use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::scalars::OneOrMany;
use crate::{Period, Share};

/// A condition that a table must meet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Written", into = "Written")]
pub struct Check {
    /// The name given in the file, else one made from the rule, such as `unique(dt, region)`.
    pub name: String,
    pub rule: Rule,
    pub on_fail: OnFail,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    /// None of these columns is NULL.
    NotNull(Vec<String>),
    /// No two rows agree in all of these columns.
    Unique(Vec<String>),
    /// `{accepted_values: status, values: [new, paid]}`
    AcceptedValues { column: String, values: Vec<Value> },
    /// `{relationships: user_id, to: ods.users, field: id}`
    Relationships { column: String, to: String, field: String },
    /// A SQL condition on each row.
    Expect(String),
    /// `{null_rate: brand, max: 5%}` over the most recent `rows`.
    NullRate { column: String, max: Share, rows: u64 },
    /// `{freshness: 10m, time: event_time}`; without `time`, since the table last changed.
    Freshness { max_age: Period, time: Option<String> },
    /// A query that returns the rows at fault.
    Sql(String),
    /// The rows in the last `window` of `time`, against the same window `versus` earlier.
    RowCountChange { max: Share, time: String, window: Period, versus: Period },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnFail {
    /// Hold the table, or for a source its dependants.
    #[default]
    Block,
    Warn,
    /// Set the failing rows aside. Only for row checks.
    Quarantine,
}

const RECENT_ROWS: u64 = 10_000;

impl Rule {
    /// Whether it is single rows that fail.
    pub fn is_row_check(&self) -> bool {
        matches!(
            self,
            Self::NotNull(_)
                | Self::Unique(_)
                | Self::AcceptedValues { .. }
                | Self::Relationships { .. }
                | Self::Expect(_)
        )
    }

    fn default_name(&self) -> String {
        match self {
            Self::NotNull(columns) => format!("not_null({})", columns.join(", ")),
            Self::Unique(columns) => format!("unique({})", columns.join(", ")),
            Self::AcceptedValues { column, .. } => format!("accepted_values({column})"),
            Self::Relationships { column, to, .. } => format!("relationships({column}, {to})"),
            Self::Expect(condition) => format!("expect({})", condition.trim()),
            Self::NullRate { column, max, .. } => format!("null_rate({column}, {max})"),
            Self::Freshness { max_age, .. } => format!("freshness({max_age})"),
            Self::Sql(query) => format!("sql({})", query.trim()),
            Self::RowCountChange { max, time, .. } => format!("row_count_change({time}, {max})"),
        }
    }
}

/// One rule, with the keys that go with it.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "WrittenCheck", extend("format" = "check"))]
struct Written {
    not_null: Option<OneOrMany>,
    unique: Option<OneOrMany>,
    accepted_values: Option<String>,
    relationships: Option<String>,
    expect: Option<String>,
    null_rate: Option<String>,
    freshness: Option<Period>,
    sql: Option<String>,
    row_count_change: Option<Share>,
    values: Option<Vec<Value>>,
    to: Option<String>,
    field: Option<String>,
    max: Option<Share>,
    rows: Option<u64>,
    time: Option<String>,
    window: Option<Period>,
    versus: Option<Period>,
    name: Option<String>,
    on_fail: OnFail,
}

impl Written {
    /// Takes the keys of the first rule that is present.
    fn take_rule(&mut self) -> Result<Rule, &'static str> {
        Ok(if let Some(columns) = self.not_null.take() {
            Rule::NotNull(columns.into())
        } else if let Some(columns) = self.unique.take() {
            Rule::Unique(columns.into())
        } else if let Some(column) = self.accepted_values.take() {
            let values = self.values.take().ok_or("`accepted_values` needs `values: [...]`")?;
            Rule::AcceptedValues { column, values }
        } else if let Some(column) = self.relationships.take() {
            let to = self.to.take().ok_or("`relationships` needs `to: <table>`")?;
            let field = self.field.take().unwrap_or_else(|| column.clone());
            Rule::Relationships { column, to, field }
        } else if let Some(condition) = self.expect.take() {
            Rule::Expect(condition)
        } else if let Some(column) = self.null_rate.take() {
            let max = self.max.take().ok_or("`null_rate` needs `max`, such as 5%")?;
            Rule::NullRate { column, max, rows: self.rows.take().unwrap_or(RECENT_ROWS) }
        } else if let Some(max_age) = self.freshness.take() {
            Rule::Freshness { max_age, time: self.time.take() }
        } else if let Some(query) = self.sql.take() {
            Rule::Sql(query)
        } else if let Some(max) = self.row_count_change.take() {
            let time = self.time.take().ok_or("`row_count_change` needs `time: <column>`")?;
            let window = self.window.take().ok_or("`row_count_change` needs `window`")?;
            Rule::RowCountChange { max, time, window, versus: self.versus.take().unwrap_or(window) }
        } else {
            return Err("a check needs one of not_null, unique, accepted_values, relationships, \
                        expect, null_rate, freshness, sql and row_count_change");
        })
    }
}

impl TryFrom<Written> for Check {
    type Error = String;

    fn try_from(mut written: Written) -> Result<Self, String> {
        let rule = written.take_rule()?;
        let name = written.name.take().unwrap_or_else(|| rule.default_name());
        let on_fail = written.on_fail;
        if let Ok(Value::Object(left)) = serde_json::to_value(written)
            && let Some((key, _)) = left.iter().find(|(key, v)| *key != "on_fail" && !v.is_null())
        {
            return Err(format!(
                "`{key}` does not belong to the check {name}; list one rule an item"
            ));
        }
        if matches!(&rule, Rule::NotNull(columns) | Rule::Unique(columns) if columns.is_empty()) {
            return Err(format!("{name} names no column"));
        }
        if on_fail == OnFail::Quarantine && !rule.is_row_check() {
            return Err(format!("{name} judges the whole table, so it has no rows to quarantine"));
        }
        Ok(Self { name, rule, on_fail })
    }
}

impl From<Check> for Written {
    fn from(Check { name, rule, on_fail }: Check) -> Self {
        let base = Self { name: Some(name), on_fail, ..Self::default() };
        match rule {
            Rule::NotNull(columns) => Self { not_null: Some(OneOrMany::Many(columns)), ..base },
            Rule::Unique(columns) => Self { unique: Some(OneOrMany::Many(columns)), ..base },
            Rule::AcceptedValues { column, values } => {
                Self { accepted_values: Some(column), values: Some(values), ..base }
            }
            Rule::Relationships { column, to, field } => {
                Self { relationships: Some(column), to: Some(to), field: Some(field), ..base }
            }
            Rule::Expect(condition) => Self { expect: Some(condition), ..base },
            Rule::NullRate { column, max, rows } => {
                Self { null_rate: Some(column), max: Some(max), rows: Some(rows), ..base }
            }
            Rule::Freshness { max_age, time } => Self { freshness: Some(max_age), time, ..base },
            Rule::Sql(query) => Self { sql: Some(query), ..base },
            Rule::RowCountChange { max, time, window, versus } => Self {
                row_count_change: Some(max),
                time: Some(time),
                window: Some(window),
                versus: Some(versus),
                ..base
            },
        }
    }
}
