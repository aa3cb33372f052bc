//! The names and types that Hudi can hold, which are those of Avro.

use std::collections::HashSet;
use std::fmt::Write;
use std::sync::Arc;

use anyhow::{Result, bail};
use arrow::array::ArrayData;
use arrow::datatypes::{DataType, Field, Fields};
use serde_json::{Value, json};

/// A valid Avro name. Each other character becomes `_x` and its code point, as in Iceberg.
pub(super) fn avro_name(name: &str) -> String {
    // Hudi acts on columns of its own, such as `_hoodie_is_deleted`.
    let is_reserved = name.to_ascii_lowercase().starts_with("_hoodie_");
    let needs_prefix = is_reserved || name.chars().next().is_none_or(|c| c.is_ascii_digit());
    let mut valid = String::from(if needs_prefix { "_" } else { "" });
    for character in name.chars() {
        if character.is_ascii_alphanumeric() || character == '_' {
            valid.push(character);
        } else {
            write!(valid, "_x{:X}", u32::from(character)).expect("a string takes any text");
        }
    }
    valid
}

/// Optional fields whose names are valid, and distinct even to engines that ignore case.
pub(super) fn hudi_fields<'a>(
    columns: impl IntoIterator<Item = (&'a str, &'a DataType)>,
) -> Vec<Field> {
    let mut taken = HashSet::new();
    let field = |(name, data_type): (&str, &DataType)| {
        let mut name = avro_name(name);
        while !taken.insert(name.to_ascii_lowercase()) {
            name.push('_');
        }
        Field::new(name, hudi_type(data_type), true)
    };
    columns.into_iter().map(field).collect()
}

pub(super) fn names_and_types(fields: &Fields) -> impl Iterator<Item = (&str, &DataType)> {
    fields.iter().map(|field| (field.name().as_str(), field.data_type()))
}

/// A type with the same buffers.
fn hudi_type(data_type: &DataType) -> DataType {
    let list = |element: &DataType| {
        DataType::List(Arc::new(Field::new("element", hudi_type(element), true)))
    };
    match data_type {
        // Spark refuses a Parquet file with a time of day in it.
        DataType::Time64(_) => DataType::Int64,
        // Hudi's Python reader fails on a timestamp that has no zone.
        DataType::Timestamp(unit, _) => DataType::Timestamp(*unit, Some("+00:00".into())),
        DataType::Struct(fields) => DataType::Struct(hudi_fields(names_and_types(fields)).into()),
        DataType::List(element) => list(element.data_type()),
        DataType::Map(entry, _) => match entry.data_type() {
            DataType::Struct(pair) if *pair[0].data_type() == DataType::Utf8 => {
                let value = Field::new("value", hudi_type(pair[1].data_type()), true);
                let pair = vec![Field::new("key", DataType::Utf8, false), value];
                DataType::Map(Field::new_struct("key_value", pair, false).into(), false)
            }
            // The keys of an Avro map are text.
            pair => list(pair),
        },
        other => other.clone(),
    }
}

/// The same values under the type that [`hudi_fields`] gave them.
pub(super) fn retype(data: ArrayData, to: &DataType) -> Result<ArrayData> {
    if data.data_type() == to {
        return Ok(data);
    }
    let fields = match to {
        DataType::Struct(fields) => &fields[..],
        DataType::List(child) | DataType::Map(child, _) => std::slice::from_ref(child),
        _ => &[],
    };
    let children = data.child_data().iter().zip(fields);
    let children = children.map(|(child, field)| retype(child.clone(), field.data_type()));
    let children = children.collect::<Result<_>>()?;
    Ok(data.into_builder().data_type(to.clone()).child_data(children).build()?)
}

/// The fewest bytes that hold this many digits and a sign.
pub(super) fn decimal_bytes(digits: u8) -> i32 {
    (1..16).find(|bytes| 10_u128.pow(digits.into()) <= 1 << (8 * bytes - 1)).unwrap_or(16)
}

/// The Avro schema of a record. Named types lie in the namespace of the record that holds them.
pub(super) fn avro_record(namespace: &str, name: &str, fields: &[Arc<Field>]) -> Result<Value> {
    let inner = format!("{namespace}.{name}");
    let field = |field: &Arc<Field>| {
        let data_type = optional(&inner, field.name(), field.data_type())?;
        Ok(json!({"name": field.name(), "type": data_type, "default": null}))
    };
    let fields = fields.iter().map(field).collect::<Result<Vec<_>>>()?;
    Ok(json!({"type": "record", "name": name, "namespace": namespace, "fields": fields}))
}

fn optional(namespace: &str, name: &str, data_type: &DataType) -> Result<Value> {
    let logical = |base: &str, name: &str| json!({"type": base, "logicalType": name});
    let avro = match data_type {
        DataType::Boolean => json!("boolean"),
        DataType::Int32 => json!("int"),
        DataType::Int64 => json!("long"),
        DataType::Float32 => json!("float"),
        DataType::Float64 => json!("double"),
        DataType::Utf8 => json!("string"),
        DataType::Binary => json!("bytes"),
        DataType::Date32 => logical("int", "date"),
        DataType::Timestamp(..) => logical("long", "timestamp-micros"),
        DataType::Decimal128(digits, scale) => json!({
            "type": "fixed",
            "name": "fixed",
            "namespace": format!("{namespace}.{name}"),
            "size": decimal_bytes(*digits),
            "logicalType": "decimal",
            "precision": digits,
            "scale": scale,
        }),
        // Avro forbids a record to be named like a primitive type, and a column may be.
        DataType::Struct(fields) => avro_record(namespace, &format!("{name}_record"), fields)?,
        DataType::List(element) => {
            json!({"type": "array", "items": optional(namespace, name, element.data_type())?})
        }
        DataType::Map(entry, _) => match entry.data_type() {
            DataType::Struct(pair) => {
                json!({"type": "map", "values": optional(namespace, name, pair[1].data_type())?})
            }
            _ => bail!("column {name} is not a valid map"),
        },
        _ => bail!("Hudi has no type for column {name}, which is {data_type}"),
    };
    Ok(json!(["null", avro]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_become_valid_and_stay_distinct() {
        let names = ["id", "ID", "2nd", "名", "a b", "_hoodie_is_deleted"];
        let fields = hudi_fields(names.map(|name| (name, &DataType::Int32)));
        let names: Vec<_> = fields.iter().map(Field::name).collect();
        assert_eq!(names, ["id", "ID_", "_2nd", "_x540D", "a_x20b", "__hoodie_is_deleted"]);
    }
}
