//! Avro's binary encoding, read straight into Arrow columns.

pub(crate) mod container;
mod schema;

use anyhow::Result;
use arrow::datatypes::{DataType, Decimal128Type, DecimalType};

use self::schema::{Schema, Type, TypeId};
use crate::binary::column::Column;
use crate::binary::wire::{
    DEEPEST_NESTING, FARTHEST_DAYS, Fault, Read, array, take, unscaled, zigzag,
};
use crate::binary::{Layout, SourceField};
use crate::time::DAY_MICROS;

/// One writer's schema.
pub(crate) struct AvroLayout {
    schema: Schema,
    fields: Vec<SourceField>,
    members: Vec<TypeId>,
}

impl AvroLayout {
    pub fn new<'a>(text: &'a str, references: impl Iterator<Item = &'a str>) -> Result<Self> {
        let schema = Schema::parse(text, references)?;
        let members: Vec<_> = match &schema.types[schema.root] {
            Type::Record(members) => {
                members.iter().map(|m| (m.name.clone(), m.aliases.clone(), m.of)).collect()
            }
            _ => vec![("value".into(), Vec::new(), schema.root)],
        };
        let mut columns = 0;
        let fields = members.iter().cloned().map(|(name, aliases, of)| {
            Ok(SourceField { name, aliases, data_type: schema.data_type(of, 0, &mut columns)? })
        });
        let fields = fields.collect::<Result<_>>()?;
        Ok(Self { fields, members: members.iter().map(|(.., of)| *of).collect(), schema })
    }

    fn read_value(&self, id: TypeId, input: &mut &[u8], column: &mut Column) -> Read<()> {
        match &self.schema.types[id] {
            Type::String => column.push_text(sized(input, None)?)?,
            Type::Long => column.push_64(zigzag(input)? as u64),
            Type::Date => match zigzag(input)? {
                days if days.unsigned_abs() <= FARTHEST_DAYS => column.push_32(days as u32),
                days => return Err(Fault::new(format!("{days} is out of range for a date"))),
            },
            Type::Int => {
                let value = i32::try_from(zigzag(input)?);
                column.push_32(value.map_err(|_| Fault::new("an int is out of range"))? as u32);
            }
            Type::Double => column.push_64(u64::from_le_bytes(array(input)?)),
            Type::Float => column.push_32(u32::from_le_bytes(array(input)?)),
            Type::Null => column.push_null(),
            Type::Boolean => match array(input)? {
                [byte @ (0 | 1)] => column.push_bool(byte == 1),
                [byte] => return Err(Fault::new(format!("{byte} is not a boolean"))),
            },
            Type::Bytes(size) => column.push_bytes(sized(input, *size)?)?,
            Type::Uuid => {
                let uuid = uuid::Uuid::from_bytes(array(input)?).hyphenated();
                column.push_bytes(uuid.encode_lower(&mut [0; 36]).as_bytes())?;
            }
            Type::Decimal { size, precision, .. } => {
                let value = unscaled(sized(input, *size)?)?;
                if !Decimal128Type::is_valid_decimal_precision(value, *precision) {
                    return Err(Fault::new(format!("the decimal has over {precision} digits")));
                }
                column.push_decimal(value);
            }
            Type::Clock { unit_nanos, data_type } => {
                column.push_64(micros(zigzag(input)?, *unit_nanos, data_type)? as u64);
            }
            Type::Enum(symbols) => {
                column.push_bytes(symbols[choice(input, symbols)?].as_bytes())?
            }
            Type::Union(branches) => self.read_union(branches, input, column)?,
            Type::Record(members) if members.is_empty() => column.push_bool(true),
            Type::Record(members) => {
                for (member, child) in members.iter().zip(&mut column.children) {
                    let read = self.read_value(member.of, input, child);
                    read.map_err(|fault| fault.within(&member.name))?;
                }
                column.end_value();
            }
            Type::Array(item) => {
                each_item(input, |input| self.read_value(*item, input, &mut column.children[0]))?;
                column.end_items()?;
            }
            Type::Map(value) => {
                let entries = &mut column.children[0];
                each_item(input, |input| {
                    entries.children[0].push_text(sized(input, None)?)?;
                    self.read_value(*value, input, &mut entries.children[1])?;
                    entries.end_value();
                    Ok(())
                })?;
                column.end_items()?;
            }
            Type::Recursive(record) => column.push_bytes(self.split_value(*record, input)?)?,
        }
        Ok(())
    }

    fn read_union(
        &self,
        branches: &[(String, TypeId)],
        input: &mut &[u8],
        column: &mut Column,
    ) -> Read<()> {
        let chosen = choice(input, branches)?;
        let of = branches[chosen].1;
        if matches!(self.schema.types[of], Type::Null) || self.schema.filled(branches).count() == 1
        {
            return self.read_value(of, input, column);
        }
        let place = self.schema.filled(&branches[..chosen]).count();
        for (index, child) in column.children.iter_mut().enumerate() {
            match index == place {
                true => self.read_value(of, input, child)?,
                false => child.push_null(),
            }
        }
        column.end_value();
        Ok(())
    }

    /// Takes the bytes of one value off the front.
    fn split_value<'a>(&self, id: TypeId, input: &mut &'a [u8]) -> Read<&'a [u8]> {
        let start = *input;
        self.skip(id, input, 0)?;
        Ok(&start[..start.len() - input.len()])
    }

    fn skip(&self, id: TypeId, input: &mut &[u8], depth: usize) -> Read<()> {
        if depth > 16 * DEEPEST_NESTING {
            return Err(Fault::new("the value is nested too deeply"));
        }
        let inner = |id: TypeId, input: &mut &[u8]| self.skip(id, input, depth + 1);
        match &self.schema.types[id] {
            Type::Null => Ok(()),
            Type::Int | Type::Long | Type::Date | Type::Clock { .. } | Type::Enum(_) => {
                zigzag(input).map(drop)
            }
            Type::Boolean => take(input, 1).map(drop),
            Type::Float => take(input, 4).map(drop),
            Type::Double => take(input, 8).map(drop),
            Type::Uuid => take(input, 16).map(drop),
            Type::String => sized(input, None).map(drop),
            Type::Bytes(size) | Type::Decimal { size, .. } => sized(input, *size).map(drop),
            Type::Array(item) => each_item(input, |input| inner(*item, input)),
            Type::Map(value) => {
                each_item(input, |input| sized(input, None).and_then(|_| inner(*value, input)))
            }
            Type::Union(branches) => inner(branches[choice(input, branches)?].1, input),
            Type::Record(members) => members.iter().try_for_each(|member| inner(member.of, input)),
            Type::Recursive(record) => inner(*record, input),
        }
    }
}

impl Layout for AvroLayout {
    fn fields(&self) -> &[SourceField] {
        &self.fields
    }

    fn read(&self, mut input: &[u8], columns: &mut [Column]) -> Read<()> {
        for ((of, field), column) in self.members.iter().zip(&self.fields).zip(columns) {
            self.read_value(*of, &mut input, column).map_err(|fault| fault.within(&field.name))?;
        }
        match input.len() {
            0 => Ok(()),
            left => Err(Fault::new(format!(
                "{left} bytes are left over, so it was written with another schema"
            ))),
        }
    }
}

/// `size` bytes, or as many as the input says.
#[inline]
fn sized<'a>(input: &mut &'a [u8], size: Option<usize>) -> Read<&'a [u8]> {
    let size = match size {
        Some(size) => size,
        None => usize::try_from(zigzag(input)?).map_err(|_| Fault::new("a length is negative"))?,
    };
    take(input, size)
}

#[inline]
fn choice<T>(input: &mut &[u8], among: &[T]) -> Read<usize> {
    let index = zigzag(input)?;
    (usize::try_from(index).ok().filter(|index| *index < among.len()))
        .ok_or_else(|| Fault::new(format!("the schema has no branch or symbol {index}")))
}

fn each_item(input: &mut &[u8], mut read: impl FnMut(&mut &[u8]) -> Read<()>) -> Read<()> {
    // Items may be empty, so without this a few bytes could ask for billions of them.
    let mut allowed = input.len() as u64;
    loop {
        let count = zigzag(input)?;
        if count == 0 {
            return Ok(());
        }
        if count < 0 {
            let _block_bytes = zigzag(input)?;
        }
        allowed = (allowed.checked_sub(count.unsigned_abs()))
            .ok_or_else(|| Fault::new("a list has more items than the message has bytes"))?;
        (0..count.unsigned_abs()).try_for_each(|_| read(input))?;
    }
}

fn micros(count: i64, unit_nanos: i64, data_type: &DataType) -> Read<i64> {
    let micros = match unit_nanos {
        1 => Some(count.div_euclid(1000)),
        _ => count.checked_mul(unit_nanos / 1000),
    };
    let is_time = matches!(data_type, DataType::Time64(_));
    micros
        .filter(|micros| (micros / DAY_MICROS).unsigned_abs() <= FARTHEST_DAYS)
        .filter(|micros| !is_time || (0..DAY_MICROS).contains(micros))
        .ok_or_else(|| Fault::new(format!("{count} is out of range for a time")))
}
