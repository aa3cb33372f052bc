//! The JSON Schema of the project's files, and checking values against it.
//!
//! serde loses track of the place inside tagged and flattened types, and cannot refuse unknown
//! keys there. Walking the schema first does both, from the same definitions.

use std::str::FromStr;

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Map, Value};

use crate::document::Mistake;
use crate::{Check, ColumnType, Hours, PartitionField, Period, Schedule, Settings, Share, Size};

/// The JSON Schema of `lakefeed.yaml`.
pub fn settings_schema() -> Value {
    schema_of::<Settings>()
}

pub(crate) fn schema_of<T: JsonSchema>() -> Value {
    let close_objects = RecursiveTransform(|schema: &mut schemars::Schema| {
        if schema.get("properties").is_some() {
            schema.ensure_object().entry("additionalProperties").or_insert(false.into());
        }
    });
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    settings.with_transform(close_objects).into_generator().into_root_schema_for::<T>().to_value()
}

/// Checks a value, and turns scalars into the type expected where that is unambiguous.
pub(crate) fn conform(schema: &Value, value: &mut Value, path: &[&str]) -> Result<(), Mistake> {
    let here = |message| Mistake::new(path, message);
    let choices = alternatives(schema);
    let schema = choose(&choices, value, path)?;
    match value {
        Value::Object(entries) => conform_entries(schema, entries, path)?,
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                conform(&schema["items"], item, &[path, &[&index.to_string()]].concat())?;
            }
        }
        Value::Number(number) if number.as_f64() < schema["minimum"].as_f64() => {
            return Err(here(format!("must be at least {}", schema["minimum"])));
        }
        _ => {}
    }
    check_format(schema["format"].as_str(), value).map_err(here)
}

fn alternatives(schema: &Value) -> Vec<&Value> {
    match schema["oneOf"].as_array().or(schema["anyOf"].as_array()) {
        Some(choices) => choices.iter().flat_map(alternatives).collect(),
        None => vec![schema],
    }
}

/// The alternative that the value is meant for, by its kind, its word or its `type` key.
fn choose<'a>(all: &[&'a Value], value: &mut Value, path: &[&str]) -> Result<&'a Value, Mistake> {
    let fitting = |value: &Value| -> Vec<&'a Value> {
        all.iter().copied().filter(|choice| admits(choice, value)).collect()
    };
    if fitting(value).is_empty() {
        let converted = convert(value).filter(|converted| !fitting(converted).is_empty());
        *value = converted.ok_or_else(|| Mistake::new(path, wrong_kind(all, value)))?;
    }
    let choices = fitting(value);
    let tag = |choice: &'a Value| &choice["properties"]["type"];
    let (word, path, schemas) = match value {
        Value::Object(entries) if !words(tag(choices[0])).is_empty() => {
            let word = entries.get("type").and_then(Value::as_str).unwrap_or_default();
            (word, [path, &["type"]].concat(), choices.iter().copied().map(tag).collect())
        }
        Value::String(word) => (word.as_str(), path.to_vec(), choices.clone()),
        _ => return Ok(choices[0]),
    };
    let allows = |schema: &&Value| words(schema).is_empty() || words(schema).contains(&word);
    schemas.iter().position(allows).map(|index| choices[index]).ok_or_else(|| {
        let valid: Vec<_> = schemas.iter().flat_map(|schema| words(schema)).collect();
        Mistake::new(&path, format!("expected one of {}", valid.join(", ")))
    })
}

fn texts(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().filter_map(Value::as_str).collect(),
        single => single.as_str().into_iter().collect(),
    }
}

fn words(schema: &Value) -> Vec<&str> {
    [texts(&schema["const"]), texts(&schema["enum"])].concat()
}

fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn admits(schema: &Value, value: &Value) -> bool {
    let kinds = texts(&schema["type"]);
    kinds.is_empty()
        || kinds.contains(&kind(value))
        || (value.is_number() && kinds.contains(&"number"))
}

/// `${PORT}` gives text where a number is wanted, and `topic: 2024` the reverse. Fractions stay,
/// since `1.10` has lost its spelling by now.
fn convert(value: &Value) -> Option<Value> {
    match value {
        Value::String(text) => {
            serde_json::from_str(text).ok().filter(|v: &Value| v.is_number() || v.is_boolean())
        }
        Value::Bool(_) | Value::Number(_) if !value.is_f64() => Some(value.to_string().into()),
        _ => None,
    }
}

fn wrong_kind(choices: &[&Value], value: &Value) -> String {
    let describe = |kind| match kind {
        "null" => "nothing",
        "boolean" => "true or false",
        "integer" => "a whole number",
        "number" => "a number",
        "string" => "text",
        "array" => "a list",
        _ => "a map of keys",
    };
    let kinds = choices.iter().flat_map(|choice| texts(&choice["type"]));
    let mut wanted: Vec<_> = kinds.filter(|kind| *kind != "null").map(describe).collect();
    wanted.dedup();
    let needs_quotes = wanted.contains(&"text") && (value.is_null() || value.is_number());
    let hint = if needs_quotes { "; put it in quotes if it is meant as text" } else { "" };
    format!("expected {}, found {}{hint}", wanted.join(" or "), describe(kind(value)))
}

fn conform_entries(
    schema: &Value,
    entries: &mut Map<String, Value>,
    path: &[&str],
) -> Result<(), Mistake> {
    let properties = &schema["properties"];
    // `sources:` with nothing below it means the same as leaving it out.
    entries.retain(|key, value| !(value.is_null() && properties.get(key).is_some()));
    for (key, value) in entries.iter_mut() {
        let path = [path, &[key]].concat();
        match properties.get(key).unwrap_or(&schema["additionalProperties"]) {
            Value::Bool(false) => return Err(Mistake::new(&path, unknown_key(key, properties))),
            schema => conform(schema, value, &path)?,
        }
    }
    match texts(&schema["required"]).into_iter().find(|key| !entries.contains_key(*key)) {
        Some(key) => Err(Mistake::new(path, format!("the key `{key}` is missing"))),
        None => Ok(()),
    }
}

fn unknown_key(key: &str, properties: &Value) -> String {
    // A slip of the fingers is found by its edits, and a wrong word by what it shares.
    let likeness = |valid: &&String| {
        strsim::jaro_winkler(key, valid) - strsim::damerau_levenshtein(key, valid).min(3) as f64
    };
    let valid = properties.as_object().into_iter().flat_map(Map::keys);
    match valid.max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => format!("unknown key `{key}`; the nearest valid key is `{nearest}`"),
        None => format!("unknown key `{key}`"),
    }
}

fn check_format(format: Option<&str>, value: &Value) -> Result<(), String> {
    fn parses<T: FromStr<Err = String>>(text: &str) -> Result<(), String> {
        text.parse::<T>().map(drop)
    }
    match (format, value) {
        (Some("period"), Value::String(text)) => parses::<Period>(text),
        (Some("size"), Value::String(text)) => parses::<Size>(text),
        (Some("share"), Value::String(text)) => parses::<Share>(text),
        (Some("hours"), Value::String(text)) => parses::<Hours>(text),
        (Some("cron"), Value::String(text)) => parses::<Schedule>(text),
        (Some("sql-type"), Value::String(text)) => parses::<ColumnType>(text),
        (Some("partition"), Value::String(text)) => parses::<PartitionField>(text),
        (Some("topic-share"), Value::String(text)) => parses::<crate::TopicShare>(text),
        (Some("thrift-url"), Value::String(text)) => parses::<crate::ThriftUrl>(text),
        (Some("time-zone"), Value::String(text)) => chrono_tz::Tz::from_str(text)
            .map(drop)
            .map_err(|_| format!("`{text}` is not a time zone such as UTC or Asia/Shanghai")),
        (Some("check"), _) => {
            serde_json::from_value::<Check>(value.clone()).map(drop).map_err(|e| e.to_string())
        }
        _ => Ok(()),
    }
}
