//! Protobuf's wire format, read straight into Arrow columns.

mod compile;
mod plan;
mod well_known;

use anyhow::Result;
use prost_reflect::MessageDescriptor;

pub(crate) use self::compile::{local_message, message_at, registered_file};
use self::plan::{
    DELIMITED, FIXED_32, FIXED_64, FieldPlan, GROUP_END, GROUP_START, MessagePlan, Planner,
    Presence, VARINT, ValuePlan,
};
use crate::binary::column::Column;
use crate::binary::wire::{Fault, Read, array, take, varint};
use crate::binary::{Layout, SourceField};

/// One message type.
pub(crate) struct ProtobufLayout {
    plan: MessagePlan,
    fields: Vec<SourceField>,
}

impl ProtobufLayout {
    pub fn new(message: &MessageDescriptor) -> Result<Self> {
        let plan = Planner::default().message(message)?;
        let fields = plan.fields.iter().map(|field| SourceField {
            name: field.name.clone(),
            aliases: Vec::new(),
            data_type: field.data_type.clone(),
        });
        Ok(Self { fields: fields.collect(), plan })
    }
}

impl Layout for ProtobufLayout {
    fn fields(&self) -> &[SourceField] {
        &self.fields
    }

    fn read(&self, input: &[u8], columns: &mut [Column]) -> Read<()> {
        read_message(&self.plan, input, columns)
    }
}

/// A field's payload: a number or bytes, by its wire type. The default is every type's zero.
#[derive(Clone, Copy, Default)]
struct Raw<'a> {
    number: u64,
    bytes: &'a [u8],
}

#[inline]
fn next_field<'a>(input: &mut &'a [u8]) -> Read<(u32, u8, Raw<'a>)> {
    let tag = varint(input)?;
    let wire_type = (tag & 7) as u8;
    match u32::try_from(tag >> 3) {
        Ok(number @ 1..) => Ok((number, wire_type, payload(wire_type, input)?)),
        _ => Err(Fault::new("it is not Protobuf; if it starts with a schema id, set `registry`")),
    }
}

#[inline]
fn payload<'a>(wire_type: u8, input: &mut &'a [u8]) -> Read<Raw<'a>> {
    let number = match wire_type {
        VARINT => varint(input)?,
        FIXED_64 => u64::from_le_bytes(array(input)?),
        FIXED_32 => u32::from_le_bytes(array(input)?).into(),
        DELIMITED => {
            let length = varint(input)? as usize;
            return Ok(Raw { number: 0, bytes: take(input, length)? });
        }
        GROUP_START | GROUP_END => return Err(Fault::new("proto2 groups cannot be read")),
        _ => return Err(Fault::new(format!("{wire_type} is not a Protobuf wire type"))),
    };
    Ok(Raw { number, bytes: &[] })
}

/// Gives each column one value. Fields may come in any order, and more than once.
fn read_message(plan: &MessagePlan, whole: &[u8], columns: &mut [Column]) -> Read<()> {
    let row = columns.first().map_or(0, Column::len);
    let mut in_pieces = Vec::new();
    let mut input = whole;
    while !input.is_empty() {
        let (number, wire_type, raw) = next_field(&mut input)?;
        let Some(position) = plan.position(number) else { continue };
        let field = &plan.fields[position];
        for rival in &field.rivals {
            columns[*rival].truncate(row);
        }
        let column = &mut columns[position];
        if column.len() > row {
            column.truncate(row);
            let is_message = matches!(
                field.value,
                ValuePlan::Message(_) | ValuePlan::Wrapper(_) | ValuePlan::WellKnown(_)
            );
            if is_message && !in_pieces.contains(&position) {
                in_pieces.push(position);
            }
        }
        read_field(field, wire_type, raw, column).map_err(|fault| fault.within(&field.name))?;
    }
    for position in in_pieces {
        if columns[position].len() > row {
            columns[position].truncate(row);
            read_merged(&plan.fields[position], whole, &mut columns[position])?;
        }
    }
    for (field, column) in plan.fields.iter().zip(columns) {
        match field.presence {
            _ if column.len() > row => {}
            Presence::Null => column.push_null(),
            Presence::Zero => read_value(&field.value, Raw::default(), column)?,
            Presence::Repeated => column.end_items()?,
        }
    }
    Ok(())
}

#[inline]
fn read_field(field: &FieldPlan, wire_type: u8, raw: Raw, column: &mut Column) -> Read<()> {
    let repeated = field.presence == Presence::Repeated;
    let column = if repeated { &mut column.children[0] } else { column };
    if wire_type == field.wire_type {
        return read_value(&field.value, raw, column);
    }
    if !repeated || wire_type != DELIMITED {
        return Err(Fault::new("it was written as another type than the schema gives it"));
    }
    let mut packed = raw.bytes;
    while !packed.is_empty() {
        read_value(&field.value, payload(field.wire_type, &mut packed)?, column)?;
    }
    Ok(())
}

/// A message sent in pieces is their merge, which is what reading them end to end gives.
#[cold]
fn read_merged(field: &FieldPlan, mut input: &[u8], column: &mut Column) -> Read<()> {
    let mut joined = Vec::new();
    while !input.is_empty() {
        let (number, _, raw) = next_field(&mut input)?;
        if number == field.number {
            joined.extend_from_slice(raw.bytes);
        }
    }
    read_value(&field.value, Raw { number: 0, bytes: &joined }, column)
}

#[inline]
fn read_value(value: &ValuePlan, Raw { number, bytes }: Raw, column: &mut Column) -> Read<()> {
    let unzigzag = |number: u64| (number >> 1) ^ (number & 1).wrapping_neg();
    match value {
        ValuePlan::Text => column.push_text(bytes)?,
        ValuePlan::Bits64 => column.push_64(number),
        ValuePlan::Bits32 => column.push_32(narrow(number)?),
        ValuePlan::Bool => column.push_bool(number != 0),
        ValuePlan::Signed32 => column.push_32(narrow(unzigzag(number))?),
        ValuePlan::Signed64 => column.push_64(unzigzag(number)),
        ValuePlan::Unsigned32 => column.push_64(narrow(number)?.into()),
        ValuePlan::Unsigned64 => column.push_decimal(number.into()),
        ValuePlan::Bytes => column.push_bytes(bytes)?,
        ValuePlan::Enum(symbols) => match symbols.iter().find(|(n, _)| *n == number as i32) {
            Some((_, name)) => column.push_bytes(name.as_bytes())?,
            None => column.push_bytes((number as i32).to_string().as_bytes())?,
        },
        ValuePlan::Message(plan) => {
            read_message(plan, bytes, &mut column.children)?;
            column.end_value();
        }
        ValuePlan::Wrapper(plan) => read_message(plan, bytes, std::slice::from_mut(column))?,
        ValuePlan::Empty => column.push_bool(true),
        ValuePlan::WellKnown(known) => known.read(bytes, column)?,
    }
    Ok(())
}

/// Other readers cut a 64-bit value down in silence when the writer's field has been widened.
#[inline]
fn narrow(number: u64) -> Read<u32> {
    match number >> 32 == 0 || i32::try_from(number as i64).is_ok() {
        true => Ok(number as u32),
        false => Err(Fault::new(format!("{} does not fit the schema's 32 bits", number as i64))),
    }
}
