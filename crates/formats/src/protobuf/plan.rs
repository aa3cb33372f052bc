//! How each field of a message is read, and its Arrow type.

use anyhow::{Result, bail, ensure};
use arrow::datatypes::{DataType, Fields};
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};

use super::well_known::WellKnown;
use crate::ColumnNames;
use crate::binary::MOST_COLUMNS;
use crate::binary::column::{field, list_of, map_of};
use crate::binary::wire::DEEPEST_NESTING;

pub(super) const VARINT: u8 = 0;
pub(super) const FIXED_64: u8 = 1;
pub(super) const DELIMITED: u8 = 2;
pub(super) const GROUP_START: u8 = 3;
pub(super) const GROUP_END: u8 = 4;
pub(super) const FIXED_32: u8 = 5;

/// Field numbers below this are found without a search.
const DIRECT_NUMBERS: u32 = 256;

pub(super) struct MessagePlan {
    pub fields: Vec<FieldPlan>,
    by_number: Vec<Option<u16>>,
}

pub(super) struct FieldPlan {
    pub name: String,
    pub number: u32,
    pub data_type: DataType,
    pub value: ValuePlan,
    pub wire_type: u8,
    pub presence: Presence,
    /// The other fields of its `oneof`, which it clears.
    pub rivals: Vec<usize>,
}

/// What a field is when it was not sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Presence {
    Null,
    Zero,
    Repeated,
}

pub(super) enum ValuePlan {
    Bool,
    /// The low 32 bits as they are: int32, sfixed32 and float.
    Bits32,
    /// int64, sfixed64 and double.
    Bits64,
    Signed32,
    Signed64,
    Unsigned32,
    Unsigned64,
    Text,
    /// Also a message inside itself, which no table can hold.
    Bytes,
    /// By number, with the default first.
    Enum(Vec<(i32, String)>),
    Message(MessagePlan),
    /// A message of one field that stands for that field.
    Wrapper(MessagePlan),
    /// A message without fields, which Parquet cannot store as a struct.
    Empty,
    WellKnown(WellKnown),
}

#[derive(Default)]
pub(super) struct Planner {
    /// The messages being planned.
    open: Vec<MessageDescriptor>,
    columns: usize,
}

impl MessagePlan {
    #[inline]
    pub fn position(&self, number: u32) -> Option<usize> {
        match self.by_number.get(number as usize) {
            Some(position) => position.map(usize::from),
            None => self.fields.iter().position(|field| field.number == number),
        }
    }
}

impl Planner {
    pub fn message(&mut self, message: &MessageDescriptor) -> Result<MessagePlan> {
        ensure!(self.open.len() < DEEPEST_NESTING, "the schema nests over {DEEPEST_NESTING} deep");
        self.open.push(message.clone());
        let all: Vec<_> = message.fields().collect();
        let fields = all.iter().map(|one| self.field(one, &all)).collect::<Result<Vec<_>>>()?;
        self.open.pop();
        let position = |number| fields.iter().position(|field| field.number == number);
        let by_number = (0..DIRECT_NUMBERS).map(|n| position(n).map(|at| at as u16)).collect();
        Ok(MessagePlan { fields, by_number })
    }

    fn field(&mut self, one: &FieldDescriptor, all: &[FieldDescriptor]) -> Result<FieldPlan> {
        self.columns += 1;
        ensure!(self.columns <= MOST_COLUMNS, "the schema has more than {MOST_COLUMNS} fields");
        if one.is_group() {
            bail!("`{}` is a proto2 group, which cannot be read", one.name());
        }
        let (value, wire_type, item) = self.value(&one.kind())?;
        let (presence, data_type) = match &item {
            DataType::Struct(pair) if one.is_map() => {
                let [key, value] = [0, 1].map(|index| pair[index].data_type().clone());
                (Presence::Repeated, map_of(key, value))
            }
            _ if one.is_list() => (Presence::Repeated, list_of(item)),
            _ if one.supports_presence() && !one.parent_message().is_map_entry() => {
                (Presence::Null, item)
            }
            _ => (Presence::Zero, item),
        };
        let oneof = one.containing_oneof();
        let is_rival = |other: &FieldDescriptor| other != one && other.containing_oneof() == oneof;
        let rivals = (0..all.len()).filter(|at| oneof.is_some() && is_rival(&all[*at])).collect();
        let (name, number) = (one.name().into(), one.number());
        Ok(FieldPlan { name, number, data_type, value, wire_type, presence, rivals })
    }

    fn value(&mut self, kind: &Kind) -> Result<(ValuePlan, u8, DataType)> {
        Ok(match kind {
            Kind::Bool => (ValuePlan::Bool, VARINT, DataType::Boolean),
            Kind::Int32 => (ValuePlan::Bits32, VARINT, DataType::Int32),
            Kind::Sfixed32 => (ValuePlan::Bits32, FIXED_32, DataType::Int32),
            Kind::Float => (ValuePlan::Bits32, FIXED_32, DataType::Float32),
            Kind::Int64 => (ValuePlan::Bits64, VARINT, DataType::Int64),
            Kind::Sfixed64 => (ValuePlan::Bits64, FIXED_64, DataType::Int64),
            Kind::Double => (ValuePlan::Bits64, FIXED_64, DataType::Float64),
            Kind::Sint32 => (ValuePlan::Signed32, VARINT, DataType::Int32),
            Kind::Sint64 => (ValuePlan::Signed64, VARINT, DataType::Int64),
            Kind::Uint32 => (ValuePlan::Unsigned32, VARINT, DataType::Int64),
            Kind::Fixed32 => (ValuePlan::Unsigned32, FIXED_32, DataType::Int64),
            Kind::Uint64 => (ValuePlan::Unsigned64, VARINT, DataType::Decimal128(20, 0)),
            Kind::Fixed64 => (ValuePlan::Unsigned64, FIXED_64, DataType::Decimal128(20, 0)),
            Kind::String => (ValuePlan::Text, DELIMITED, DataType::Utf8),
            Kind::Bytes => (ValuePlan::Bytes, DELIMITED, DataType::Binary),
            Kind::Enum(symbols) => {
                let symbols = [symbols.default_value()].into_iter().chain(symbols.values());
                let symbols = symbols.map(|symbol| (symbol.number(), symbol.name().into()));
                (ValuePlan::Enum(symbols.collect()), VARINT, DataType::Utf8)
            }
            Kind::Message(message) => {
                let (value, data_type) = self.nested(message)?;
                (value, DELIMITED, data_type)
            }
        })
    }

    fn nested(&mut self, message: &MessageDescriptor) -> Result<(ValuePlan, DataType)> {
        if let Some(known) = WellKnown::named(message.full_name()) {
            return Ok((ValuePlan::WellKnown(known), known.data_type()));
        }
        if self.open.contains(message) && !message.is_map_entry() {
            return Ok((ValuePlan::Bytes, DataType::Binary));
        }
        let plan = self.message(message)?;
        if plan.fields.is_empty() {
            return Ok((ValuePlan::Empty, DataType::Boolean));
        }
        if message.parent_file().name() == "google/protobuf/wrappers.proto" {
            let data_type = plan.fields[0].data_type.clone();
            return Ok((ValuePlan::Wrapper(plan), data_type));
        }
        let mut names = ColumnNames::default();
        let fields = plan.fields.iter().map(|f| field(&names.column(&f.name), f.data_type.clone()));
        let data_type = DataType::Struct(fields.collect::<Fields>());
        Ok((ValuePlan::Message(plan), data_type))
    }
}
