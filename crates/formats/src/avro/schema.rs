//! Parses an Avro schema, and gives each of its types an Arrow type.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Fields, TimeUnit};
use serde_json::Value;

use crate::ColumnNames;
use crate::binary::column::{field, list_of, map_of};
use crate::binary::wire::DEEPEST_NESTING;
use crate::binary::{MOST_COLUMNS, instant};

/// An index into [`Schema::types`], which lets a record refer to itself.
pub(super) type TypeId = usize;

#[derive(Debug)]
pub(super) enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String,
    /// With a size it is `fixed`.
    Bytes(Option<usize>),
    Uuid,
    Decimal {
        size: Option<usize>,
        precision: u8,
        scale: i8,
    },
    Date,
    /// A time or timestamp, counted in units of so many nanoseconds.
    Clock {
        unit_nanos: i64,
        data_type: DataType,
    },
    Enum(Vec<String>),
    Array(TypeId),
    Map(TypeId),
    /// Each branch with its name.
    Union(Vec<(String, TypeId)>),
    Record(Vec<Member>),
    /// A record inside itself, which no table can hold. It is kept as its Avro bytes.
    Recursive(TypeId),
}

#[derive(Debug)]
pub(super) struct Member {
    pub name: String,
    pub aliases: Vec<String>,
    pub of: TypeId,
}

#[derive(Debug, Default)]
pub(super) struct Schema {
    pub types: Vec<Type>,
    pub root: TypeId,
    named: HashMap<String, TypeId>,
    /// The records whose fields are being parsed.
    open: Vec<TypeId>,
}

impl Schema {
    /// `references` define the names that `text` uses, each after those that it needs.
    pub fn parse<'a>(text: &'a str, references: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut schema = Self::default();
        for text in references.chain([text]) {
            let json = serde_json::from_str(text).context("an Avro schema must be JSON")?;
            schema.root = schema.parse_type(&json, "")?;
        }
        Ok(schema)
    }

    fn add(&mut self, parsed: Type) -> TypeId {
        self.types.push(parsed);
        self.types.len() - 1
    }

    fn parse_type(&mut self, json: &Value, namespace: &str) -> Result<TypeId> {
        let kind = match json {
            Value::Array(branches) => return self.parse_union(branches, namespace),
            Value::Object(_) if !json["type"].is_string() => {
                return self.parse_type(&json["type"], namespace);
            }
            _ => json.as_str().or(json["type"].as_str()).context("a type is missing")?,
        };
        let parsed = match kind {
            "null" => Type::Null,
            "boolean" => Type::Boolean,
            "int" => logical_integer(json).unwrap_or(Type::Int),
            "long" => logical_integer(json).unwrap_or(Type::Long),
            "float" => Type::Float,
            "double" => Type::Double,
            "string" => Type::String,
            "bytes" => logical_bytes(json, None),
            "array" => Type::Array(self.parse_type(&json["items"], namespace)?),
            "map" => Type::Map(self.parse_type(&json["values"], namespace)?),
            "record" | "error" | "enum" | "fixed" => {
                return self.parse_named(kind, json, namespace);
            }
            name => {
                let id = self.named.get(&full_name(name, namespace)).or(self.named.get(name));
                let id = *id.with_context(|| format!("the type `{name}` is not defined"))?;
                if !self.open.contains(&id) {
                    return Ok(id);
                }
                Type::Recursive(id)
            }
        };
        Ok(self.add(parsed))
    }

    fn parse_union(&mut self, branches: &[Value], namespace: &str) -> Result<TypeId> {
        let branches = branches.iter().map(|branch| {
            let name = branch.as_str().or(branch["name"].as_str()).or(branch["type"].as_str());
            let name = name.and_then(|name| name.rsplit('.').next()).unwrap_or_default();
            Ok((name.to_owned(), self.parse_type(branch, namespace)?))
        });
        let branches = branches.collect::<Result<_>>()?;
        Ok(self.add(Type::Union(branches)))
    }

    fn parse_named(&mut self, kind: &str, json: &Value, namespace: &str) -> Result<TypeId> {
        let name = json["name"].as_str().with_context(|| format!("a {kind} has no name"))?;
        let name = full_name(name, json["namespace"].as_str().unwrap_or(namespace));
        let id = self.add(Type::Null);
        self.named.insert(name.clone(), id);
        self.types[id] = match kind {
            "enum" => Type::Enum(texts(&json["symbols"])),
            "fixed" => {
                let size = json["size"].as_u64().with_context(|| format!("{name} has no size"))?;
                logical_bytes(json, Some(size as usize))
            }
            _ => {
                let namespace = name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
                let fields = json["fields"].as_array();
                let fields = fields.with_context(|| format!("{name} has no fields"))?;
                self.open.push(id);
                let members = fields.iter().map(|field| {
                    let name = field["name"].as_str().context("a field has no name")?;
                    let of = self.parse_type(&field["type"], namespace);
                    let of = of.with_context(|| format!("in the field `{name}`"))?;
                    Ok(Member { name: name.into(), aliases: texts(&field["aliases"]), of })
                });
                let members = members.collect::<Result<_>>()?;
                self.open.pop();
                Type::Record(members)
            }
        };
        Ok(id)
    }

    /// `columns` counts them, since a short schema can name a huge type by reuse.
    pub fn data_type(&self, id: TypeId, depth: usize, columns: &mut usize) -> Result<DataType> {
        *columns += 1;
        ensure!(*columns <= MOST_COLUMNS, "the schema has more than {MOST_COLUMNS} fields");
        ensure!(depth <= DEEPEST_NESTING, "the schema nests more than {DEEPEST_NESTING} deep");
        let mut inner = |id: TypeId| self.data_type(id, depth + 1, columns);
        let mut names = ColumnNames::default();
        Ok(match &self.types[id] {
            Type::Null | Type::String | Type::Uuid | Type::Enum(_) => DataType::Utf8,
            Type::Boolean => DataType::Boolean,
            Type::Int => DataType::Int32,
            Type::Long => DataType::Int64,
            Type::Float => DataType::Float32,
            Type::Double => DataType::Float64,
            Type::Bytes(_) | Type::Recursive(_) => DataType::Binary,
            Type::Decimal { precision, scale, .. } => DataType::Decimal128(*precision, *scale),
            Type::Date => DataType::Date32,
            Type::Clock { data_type, .. } => data_type.clone(),
            Type::Array(item) => list_of(inner(*item)?),
            Type::Map(value) => map_of(DataType::Utf8, inner(*value)?),
            // Parquet cannot store a struct without fields.
            Type::Record(members) if members.is_empty() => DataType::Boolean,
            Type::Record(members) => {
                let fields =
                    members.iter().map(|m| Ok(field(&names.column(&m.name), inner(m.of)?)));
                DataType::Struct(fields.collect::<Result<Fields>>()?)
            }
            Type::Union(branches) => match self.filled(branches).collect::<Vec<_>>()[..] {
                [] if branches.is_empty() => bail!("a union has no branches"),
                [] => DataType::Utf8,
                [(_, only)] => inner(*only)?,
                ref several => {
                    let fields = several.iter().enumerate().map(|(index, (name, of))| {
                        let repeated = several[..index].iter().any(|(other, _)| other == name);
                        let name = if repeated { format!("{name}_{index}") } else { name.clone() };
                        Ok(field(&names.column(&name), inner(*of)?))
                    });
                    DataType::Struct(fields.collect::<Result<Fields>>()?)
                }
            },
        })
    }

    /// The branches other than `null`.
    pub fn filled<'a>(
        &self,
        branches: &'a [(String, TypeId)],
    ) -> impl Iterator<Item = &'a (String, TypeId)> {
        branches.iter().filter(|(_, of)| !matches!(self.types[*of], Type::Null))
    }
}

fn full_name(name: &str, namespace: &str) -> String {
    match name.contains('.') || namespace.is_empty() {
        true => name.into(),
        false => format!("{namespace}.{name}"),
    }
}

fn texts(json: &Value) -> Vec<String> {
    json.as_array().into_iter().flatten().filter_map(Value::as_str).map(String::from).collect()
}

/// Debezium names its types in `connect.name`, and gives them no Avro logical type.
fn logical_integer(json: &Value) -> Option<Type> {
    let debezium = json["connect.name"].as_str().and_then(|n| n.strip_prefix("io.debezium.time."));
    let time = DataType::Time64(TimeUnit::Microsecond);
    let wall_clock = DataType::Timestamp(TimeUnit::Microsecond, None);
    let (unit_nanos, data_type) = match debezium.or(json["logicalType"].as_str())? {
        "date" | "Date" => return Some(Type::Date),
        "time-millis" | "Time" => (1_000_000, time),
        "time-micros" | "MicroTime" => (1_000, time),
        "NanoTime" => (1, time),
        "timestamp-millis" => (1_000_000, instant()),
        "timestamp-micros" => (1_000, instant()),
        "timestamp-nanos" => (1, instant()),
        "local-timestamp-millis" | "Timestamp" => (1_000_000, wall_clock),
        "local-timestamp-micros" | "MicroTimestamp" => (1_000, wall_clock),
        "local-timestamp-nanos" | "NanoTimestamp" => (1, wall_clock),
        _ => return None,
    };
    Some(Type::Clock { unit_nanos, data_type })
}

/// An invalid logical type is ignored, as the specification asks.
fn logical_bytes(json: &Value, size: Option<usize>) -> Type {
    let most = u64::from(DECIMAL128_MAX_PRECISION);
    let precision = json["precision"].as_u64().unwrap_or(0).min(most);
    let scale = json["scale"].as_u64().unwrap_or(0);
    match json["logicalType"].as_str() {
        Some("uuid") if size == Some(16) => Type::Uuid,
        Some("decimal") if precision > 0 && scale <= precision => {
            Type::Decimal { size, precision: precision as u8, scale: scale as i8 }
        }
        _ => Type::Bytes(size),
    }
}
