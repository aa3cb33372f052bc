//! What a decoder knows of a table's fields. It is stored with the source's position.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use lakefeed_project::{EpochUnit, normalize_name};
use serde::{Deserialize, Serialize};

use crate::names::free_name;

pub(crate) const UTC: &str = "+00:00";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    /// Only NULLs so far, so the table has no such column yet.
    #[default]
    Unknown,
    /// No value so far, but the table needs a type: a CSV column.
    Blank,
    Boolean,
    Int32,
    Int64,
    Float32,
    Float64,
    Decimal(u8, u8),
    Date,
    Time,
    Timestamp,
    Instant,
    Text,
    Binary,
    /// One child, the element.
    List,
    Struct,
    /// One child, a struct of key and value.
    Map,
}

/// How a value is written, where that cannot be told from the value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Spelling {
    #[default]
    Plain,
    /// A decimal as its unscaled two's complement bytes.
    Base64,
    /// A decimal as an object of `scale` and base64 `value`.
    ScaleAndValue,
    /// Text that takes any JSON value as it was written.
    AnyJson,
}

/// A table, or one of its fields at any depth.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Node {
    pub name: String,
    /// The field's name in the source. A declared column has none until it is first seen.
    pub source: Option<String>,
    pub kind: Kind,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<Node>,
    #[serde(skip_serializing_if = "is_default")]
    pub spelling: Spelling,
    /// The most digits that a number had before its point.
    #[serde(skip_serializing_if = "is_default")]
    pub whole_digits: u8,
    /// It has held a number that a double would round.
    #[serde(skip_serializing_if = "is_default")]
    pub exact: bool,
    /// The kind in which values were last handed on. Those cannot be read again.
    #[serde(skip_serializing_if = "is_default")]
    pub settled: Kind,
    /// The settings or a schema give the kind, so values do not change it.
    #[serde(skip)]
    pub fixed: bool,
    /// What an integer counts in a time column.
    #[serde(skip)]
    pub unit: Option<EpochUnit>,
    /// The CSV field that made the column text, until that has been looked into.
    #[serde(skip)]
    pub doubt: Option<Vec<u8>>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Node {
    pub fn of(kind: Kind) -> Self {
        Self { kind, ..Self::default() }
    }

    pub fn fixed(kind: Kind) -> Self {
        Self { kind, fixed: true, ..Self::default() }
    }

    /// A fixed node for one of the types that tables have.
    pub fn declared(data_type: &DataType) -> Self {
        let child = |field: &Arc<Field>| Self {
            name: field.name().clone(),
            ..Self::declared(field.data_type())
        };
        let (kind, children) = match data_type {
            DataType::List(element) => (Kind::List, vec![child(element)]),
            DataType::Map(entry, _) => (Kind::Map, vec![child(entry)]),
            DataType::Struct(fields) => (Kind::Struct, fields.iter().map(child).collect()),
            DataType::Boolean => (Kind::Boolean, vec![]),
            DataType::Int32 => (Kind::Int32, vec![]),
            DataType::Int64 => (Kind::Int64, vec![]),
            DataType::Float32 => (Kind::Float32, vec![]),
            DataType::Float64 => (Kind::Float64, vec![]),
            DataType::Decimal128(digits, scale) => (Kind::Decimal(*digits, *scale as u8), vec![]),
            DataType::Date32 => (Kind::Date, vec![]),
            DataType::Time64(_) => (Kind::Time, vec![]),
            DataType::Timestamp(_, None) => (Kind::Timestamp, vec![]),
            DataType::Timestamp(_, Some(_)) => (Kind::Instant, vec![]),
            DataType::Binary => (Kind::Binary, vec![]),
            _ => (Kind::Text, vec![]),
        };
        let spelling = if kind == Kind::Text { Spelling::AnyJson } else { Spelling::Plain };
        Self { children, spelling, ..Self::fixed(kind) }
    }

    /// Takes on the type of `other`, and keeps the names that it has given out.
    pub fn become_like(&mut self, other: &Self) {
        if other.kind == Kind::Unknown {
            (self.spelling, self.fixed) = (other.spelling, false);
            return;
        }
        if self.kind != other.kind {
            self.children.clear();
        }
        if self.kind != other.kind || other.spelling != Spelling::Plain {
            self.spelling = other.spelling;
        }
        (self.kind, self.fixed, self.unit) = (other.kind, other.fixed, other.unit);
        for child in &other.children {
            let index = match &child.source {
                Some(source) => self.bind(source),
                None => self.child_named(&child.name),
            };
            self.children[index].become_like(child);
        }
    }

    /// The index of the child with this column name, which is added if need be.
    pub fn child_named(&mut self, name: &str) -> usize {
        self.children.iter().position(|child| child.name == name).unwrap_or_else(|| {
            self.children.push(Self { name: name.into(), ..Self::default() });
            self.children.len() - 1
        })
    }

    pub fn find(&self, source: &str) -> Option<usize> {
        self.children.iter().position(|child| child.source.as_deref() == Some(source))
    }

    /// The index of the child for a field of the source. Children that were bound before keep
    /// their indexes, and columns stay in the order in which the source showed them.
    pub fn bind(&mut self, source: &str) -> usize {
        if let Some(index) = self.find(source) {
            return index;
        }
        let name = normalize_name(source);
        let waiting = |child: &Self| child.source.is_none() && child.name == name;
        let mut child = match self.children.iter().position(waiting) {
            Some(index) => self.children.remove(index),
            None => {
                let taken = |name: &str| self.children.iter().any(|child| child.name == name);
                Self { name: free_name(source, taken), ..Self::default() }
            }
        };
        child.source = Some(source.into());
        let index = self.children.iter().take_while(|child| child.source.is_some()).count();
        self.children.insert(index, child);
        index
    }

    /// How many fields it has at all depths.
    pub fn size(&self) -> usize {
        self.children.iter().map(|child| 1 + child.size()).sum()
    }

    pub fn fields(&self) -> Fields {
        self.children.iter().filter_map(Self::field).collect()
    }

    pub fn field(&self) -> Option<Field> {
        Some(Field::new(&self.name, self.data_type()?, true))
    }

    /// `None` while nothing tells what it holds.
    pub fn data_type(&self) -> Option<DataType> {
        Some(match self.kind {
            Kind::Unknown => return None,
            Kind::Boolean => DataType::Boolean,
            Kind::Int32 => DataType::Int32,
            Kind::Int64 => DataType::Int64,
            Kind::Float32 => DataType::Float32,
            Kind::Float64 => DataType::Float64,
            Kind::Decimal(digits, scale) => DataType::Decimal128(digits, scale as i8),
            Kind::Date => DataType::Date32,
            Kind::Time => DataType::Time64(TimeUnit::Microsecond),
            Kind::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Kind::Instant => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            Kind::Blank | Kind::Text => DataType::Utf8,
            Kind::Binary => DataType::Binary,
            Kind::List => {
                let element = self.children[0].data_type().unwrap_or(DataType::Utf8);
                DataType::List(Arc::new(Field::new("element", element, true)))
            }
            Kind::Struct => DataType::Struct(Some(self.fields()).filter(|all| !all.is_empty())?),
            Kind::Map => {
                let pair = &self.children[0].children;
                map_type(pair[0].data_type()?, pair[1].data_type()?)
            }
        })
    }
}

pub(crate) fn map_type(key: DataType, value: DataType) -> DataType {
    let pair = vec![Field::new("key", key, false), Field::new("value", value, true)];
    DataType::Map(Arc::new(Field::new_struct("key_value", pair, false)), false)
}
