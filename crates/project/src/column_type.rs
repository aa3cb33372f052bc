use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Fields, TimeUnit};

use crate::normalize_name;
use crate::scalars::written_as_text;

const DEEPEST_NESTING: usize = 32;

/// A SQL type name, such as `decimal(12,2)`, `varchar[]` or `struct(id bigint)`, as an Arrow type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ColumnType(pub DataType);
written_as_text!(ColumnType, "sql-type");

impl ColumnType {
    /// The SQL name of an Arrow type.
    pub fn name_of(data_type: &DataType) -> String {
        Self(data_type.clone()).to_string()
    }
}

impl FromStr for ColumnType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(&text.to_lowercase(), 0).map(Self).ok_or(format!(
            "`{text}` is not a type; use boolean, int, bigint, real, double, decimal(p,s) with p up \
             to 38, date, time, timestamp, timestamptz, varchar, binary, T[], struct(name T, ...) \
             or map(K, V)"
        ))
    }
}

fn parse(text: &str, depth: usize) -> Option<DataType> {
    if depth > DEEPEST_NESTING {
        return None;
    }
    let inner = |text: &str| parse(text, depth + 1);
    let text = text.trim();
    if let Some(element) = text.strip_suffix("[]") {
        return inner(element).map(list);
    }
    let (name, arguments) = match text.split_once(['(', '<']) {
        Some((name, rest)) => (name.trim(), split_arguments(rest.strip_suffix([')', '>'])?)),
        None => (text, Vec::new()),
    };
    Some(match (name, arguments.as_slice()) {
        ("boolean" | "bool", []) => DataType::Boolean,
        ("int" | "integer" | "int4" | "int32" | "smallint" | "tinyint", []) => DataType::Int32,
        ("bigint" | "int8" | "int64" | "long", []) => DataType::Int64,
        ("real" | "float4" | "float32", []) => DataType::Float32,
        ("double" | "double precision" | "float" | "float8" | "float64", []) => DataType::Float64,
        ("decimal" | "numeric", []) => DataType::Decimal128(38, 10),
        ("decimal" | "numeric", [precision]) => decimal(precision, "0")?,
        ("decimal" | "numeric", [precision, scale]) => decimal(precision, scale)?,
        ("date", []) => DataType::Date32,
        ("time", [] | [_]) => DataType::Time64(TimeUnit::Microsecond),
        ("timestamp" | "datetime" | "timestamp without time zone", [] | [_]) => {
            DataType::Timestamp(TimeUnit::Microsecond, None)
        }
        ("timestamptz" | "timestamp with time zone", [] | [_]) => {
            DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into()))
        }
        ("varchar" | "char" | "text" | "string" | "uuid" | "json", [] | [_]) => DataType::Utf8,
        ("binary" | "varbinary" | "bytea" | "blob" | "bytes", [] | [_]) => DataType::Binary,
        ("array" | "list", [element]) => list(inner(element)?),
        ("map", [key, value]) => {
            let pair = [Field::new("key", inner(key)?, false), nullable("value", inner(value)?)];
            let entries = Field::new_struct("key_value", Vec::from(pair), false);
            DataType::Map(Arc::new(entries), false)
        }
        ("struct" | "row", fields @ [_, ..]) => {
            let fields = fields.iter().map(|field| {
                let (name, data_type) = field.split_once([' ', ':'])?;
                Some(nullable(&normalize_name(name), inner(data_type)?))
            });
            DataType::Struct(fields.collect::<Option<Fields>>()?)
        }
        _ => return None,
    })
}

/// Splits at the commas that no bracket encloses.
fn split_arguments(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_boundary = |character| {
        match character {
            '(' | '<' => depth += 1,
            ')' | '>' => depth -= 1,
            _ => {}
        }
        character == ',' && depth == 0
    };
    text.split(is_boundary).map(str::trim).collect()
}

fn decimal(precision: &str, scale: &str) -> Option<DataType> {
    let (precision, scale): (u8, u8) = (precision.parse().ok()?, scale.parse().ok()?);
    ((1..=38).contains(&precision) && scale <= precision)
        .then_some(DataType::Decimal128(precision, scale as i8))
}

fn list(element: DataType) -> DataType {
    DataType::List(Arc::new(nullable("element", element)))
}

fn nullable(name: &str, data_type: DataType) -> Field {
    Field::new(name, data_type, true)
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let of = |field: &Field| Self::name_of(field.data_type());
        f.write_str(&match &self.0 {
            DataType::Boolean => "boolean".into(),
            DataType::Int32 => "int".into(),
            DataType::Int64 => "bigint".into(),
            DataType::Float32 => "real".into(),
            DataType::Float64 => "double".into(),
            DataType::Decimal128(precision, scale) => format!("decimal({precision},{scale})"),
            DataType::Date32 => "date".into(),
            DataType::Time64(_) => "time".into(),
            DataType::Timestamp(_, None) => "timestamp".into(),
            DataType::Timestamp(_, Some(_)) => "timestamptz".into(),
            DataType::Utf8 | DataType::Utf8View | DataType::LargeUtf8 => "varchar".into(),
            DataType::Binary | DataType::BinaryView | DataType::LargeBinary => "binary".into(),
            DataType::List(element) => format!("{}[]", of(element)),
            DataType::Struct(fields) => {
                let fields = fields.iter().map(|field| format!("{} {}", field.name(), of(field)));
                format!("struct({})", fields.collect::<Vec<_>>().join(", "))
            }
            DataType::Map(entries, _) => match entries.data_type() {
                DataType::Struct(pair) => format!("map({}, {})", of(&pair[0]), of(&pair[1])),
                other => other.to_string(),
            },
            other => other.to_string().to_lowercase(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_spellings_come_back_in_the_plain_one() {
        for (written, plain) in [
            ("NUMERIC(12, 2)", "decimal(12,2)"),
            ("varchar(20)", "varchar"),
            ("array<array<integer>>", "int[][]"),
            ("timestamp with time zone", "timestamptz"),
            (
                "struct<a: decimal(5,1), b map<text, long>>",
                "struct(a decimal(5,1), b map(varchar, bigint))",
            ),
        ] {
            let parsed: ColumnType = written.parse().unwrap();
            assert_eq!(parsed.to_string(), plain);
            assert_eq!(plain.parse(), Ok(parsed));
        }
    }

    #[test]
    fn impossible_types_are_refused() {
        for text in ["decimal(39,2)", "decimal(2,3)", "varchr", "struct()", "int(", "map(int)"] {
            assert!(text.parse::<ColumnType>().is_err(), "{text}");
        }
    }
}
