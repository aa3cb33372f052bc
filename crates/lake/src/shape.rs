//! A table's columns with their Iceberg field ids, and how they may change.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use serde::{Deserialize, Serialize};

use crate::layout::{Layout, PartitionField};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Column {
    pub id: i32,
    pub name: String,
    pub kind: Kind,
}

/// An Iceberg type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Decimal(u8, u8),
    Date,
    Time,
    Timestamp,
    Timestamptz,
    String,
    Binary,
    Struct(Vec<Column>),
    List(Box<Column>),
    Map(Box<Column>, Box<Column>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub columns: Vec<Column>,
    pub last_field_id: i32,
    /// Rises with every change.
    pub revision: i32,
    pub layout: Layout,
    /// The layout's partitions whose columns exist.
    pub partitions: Vec<PartitionField>,
    pub partition_spec_id: i32,
    #[serde(skip)]
    arrow: OnceLock<SchemaRef>,
}

impl Column {
    fn from_arrow(
        name: &str,
        to: &DataType,
        old: Option<&Self>,
        last_id: &mut i32,
    ) -> Result<Self> {
        let old = old.filter(|old| old.kind.promotes_to(to));
        let id = old.map_or_else(
            || {
                *last_id += 1;
                *last_id
            },
            |old| old.id,
        );
        let kind = Kind::from_arrow(to, old.map(|old| &old.kind), last_id)
            .with_context(|| format!("in column {name}"))?;
        Ok(Self { id, name: name.into(), kind })
    }

    pub(crate) fn arrow(&self, with_ids: bool) -> Field {
        let field = Field::new(&self.name, self.kind.arrow(with_ids), true);
        if with_ids { with_field_id(field, self.id) } else { field }
    }
}

pub(crate) fn with_field_id(field: Field, id: i32) -> Field {
    field.with_metadata(HashMap::from([(PARQUET_FIELD_ID_META_KEY.into(), id.to_string())]))
}

fn columns_from_arrow(fields: &Fields, old: &[Column], last_id: &mut i32) -> Result<Vec<Column>> {
    let mut names = HashSet::new();
    let column = |field: &Arc<Field>| {
        ensure!(names.insert(field.name().clone()), "two columns are named {}", field.name());
        let old = old.iter().find(|old| old.name == *field.name());
        Column::from_arrow(field.name(), field.data_type(), old, last_id)
    };
    fields.iter().map(column).collect()
}

impl Kind {
    /// Nested fields keep their ids from `old`, which must promote to the new type.
    pub(crate) fn from_arrow(to: &DataType, old: Option<&Self>, last_id: &mut i32) -> Result<Self> {
        use DataType::*;
        let old = old.map_or_else(Vec::new, Self::children);
        let mut child = |index: usize, name: &str, field: &Field| {
            Column::from_arrow(name, field.data_type(), old.get(index), last_id).map(Box::new)
        };
        Ok(match to {
            Boolean => Self::Boolean,
            Int8 | Int16 | Int32 | UInt8 | UInt16 => Self::Int,
            Int64 | UInt32 => Self::Long,
            UInt64 => Self::Decimal(20, 0),
            Float16 | Float32 => Self::Float,
            Float64 => Self::Double,
            Decimal32(digits, scale)
            | Decimal64(digits, scale)
            | Decimal128(digits, scale)
            | Decimal256(digits, scale)
                if (0..=38).contains(scale) =>
            {
                Self::Decimal(*digits.min(&38), *scale as u8)
            }
            Date32 | Date64 => Self::Date,
            Time32(_) | Time64(_) => Self::Time,
            Timestamp(_, None) => Self::Timestamp,
            Timestamp(_, Some(_)) => Self::Timestamptz,
            Null | Utf8 | LargeUtf8 | Utf8View => Self::String,
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Self::Binary,
            Dictionary(_, values) => Self::from_arrow(values, None, last_id)?,
            Struct(fields) if !fields.is_empty() => {
                Self::Struct(columns_from_arrow(fields, &old, last_id)?)
            }
            List(element) | LargeList(element) | FixedSizeList(element, _) => {
                Self::List(child(0, "element", element)?)
            }
            Map(entry, _) => match entry.data_type() {
                Struct(pair) if pair.len() == 2 => {
                    Self::Map(child(0, "key", &pair[0])?, child(1, "value", &pair[1])?)
                }
                _ => bail!("{to} is not a valid map type"),
            },
            _ => bail!("Iceberg has no type for {to}; cast the value to text or a number"),
        })
    }

    pub(crate) fn arrow(&self, with_ids: bool) -> DataType {
        match self {
            Self::Boolean => DataType::Boolean,
            Self::Int => DataType::Int32,
            Self::Long => DataType::Int64,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal(digits, scale) => DataType::Decimal128(*digits, *scale as i8),
            Self::Date => DataType::Date32,
            Self::Time => DataType::Time64(TimeUnit::Microsecond),
            Self::Timestamp => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Timestamptz => DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            Self::String => DataType::Utf8,
            Self::Binary => DataType::Binary,
            Self::Struct(fields) => {
                DataType::Struct(fields.iter().map(|field| field.arrow(with_ids)).collect())
            }
            Self::List(element) => DataType::List(element.arrow(with_ids).into()),
            Self::Map(key, value) => {
                let pair = vec![key.arrow(with_ids).with_nullable(false), value.arrow(with_ids)];
                DataType::Map(Field::new_struct("key_value", pair, false).into(), false)
            }
        }
    }

    fn children(&self) -> Vec<Column> {
        match self {
            Self::Struct(fields) => fields.clone(),
            Self::List(element) => vec![(**element).clone()],
            Self::Map(key, value) => vec![(**key).clone(), (**value).clone()],
            _ => Vec::new(),
        }
    }

    /// The number of Parquet columns that it takes.
    pub(crate) fn leaves(&self) -> usize {
        self.children().iter().map(|child| child.kind.leaves()).sum::<usize>().max(1)
    }

    /// Whether Iceberg lets files of this type be read as the other.
    fn promotes_to(&self, to: &DataType) -> bool {
        Self::from_arrow(to, None, &mut 0).is_ok_and(|to| self.widens_to(&to))
    }

    fn widens_to(&self, to: &Self) -> bool {
        match (self, to) {
            (Self::Int, Self::Long) | (Self::Float, Self::Double) => true,
            (Self::Decimal(digits, scale), Self::Decimal(to_digits, to_scale)) => {
                digits <= to_digits && scale == to_scale
            }
            // Nested fields are read by name, so none may go and come back.
            (Self::Struct(fields), Self::Struct(to)) => fields.iter().all(|field| {
                to.iter().any(|to| to.name == field.name && field.kind.widens_to(&to.kind))
            }),
            (Self::List(element), Self::List(to)) => element.kind.widens_to(&to.kind),
            (Self::Map(key, value), Self::Map(to_key, to_value)) => {
                key.kind.arrow(false) == to_key.kind.arrow(false)
                    && value.kind.widens_to(&to_value.kind)
            }
            _ => self == to,
        }
    }
}

impl Shape {
    pub(crate) fn schema(&self) -> &SchemaRef {
        self.arrow.get_or_init(|| {
            let fields: Fields = self.columns.iter().map(|column| column.arrow(false)).collect();
            Arc::new(Schema::new(fields))
        })
    }

    pub(crate) fn position_of(&self, field_id: i32) -> Option<usize> {
        self.columns.iter().position(|column| column.id == field_id)
    }

    /// The shape with exactly the schema's columns. One whose type does not promote gets a new id.
    pub(crate) fn with_schema(&self, schema: &Schema) -> Result<Self> {
        let mut last_field_id = self.last_field_id;
        let columns = columns_from_arrow(schema.fields(), &self.columns, &mut last_field_id)?;
        Self { last_field_id, ..self.clone() }.revised(columns, self.layout.clone())
    }

    pub(crate) fn revised(self, columns: Vec<Column>, layout: Layout) -> Result<Self> {
        if columns == self.columns && layout == self.layout {
            return Ok(self);
        }
        let partitions = layout.resolve(&columns)?;
        Ok(Self {
            columns,
            last_field_id: self.last_field_id,
            revision: self.revision + 1,
            layout,
            partition_spec_id: self.partition_spec_id + i32::from(partitions != self.partitions),
            partitions,
            arrow: OnceLock::new(),
        })
    }

    /// Whether files written under this shape stop being valid under the next.
    pub(crate) fn needs_rewrite_for(&self, next: &Self) -> bool {
        let retyped = |new: &Column| {
            new.id > self.last_field_id && self.columns.iter().any(|old| old.name == new.name)
        };
        self.partitions != next.partitions || next.columns.iter().any(retyped)
    }
}
