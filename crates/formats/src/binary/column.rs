//! An Arrow builder that can take back the values of a record that turned out to be bad.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, BooleanBufferBuilder, NullBufferBuilder, make_array};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Field, Fields};
use arrow::error::ArrowError;

use super::wire::{Fault, Read};

/// So many keys are quicker to compare in pairs than to hash.
const FEW_KEYS: usize = 12;

pub(crate) struct Column {
    data_type: DataType,
    valid: NullBufferBuilder,
    len: usize,
    /// Only the buffers of its type are used; the others never allocate.
    bits: BooleanBufferBuilder,
    narrow: Vec<u32>,
    wide: Vec<u64>,
    decimals: Vec<i128>,
    bytes: Vec<u8>,
    offsets: Vec<i32>,
    pub children: Vec<Column>,
}

pub(crate) fn field(name: &str, data_type: DataType) -> Field {
    Field::new(name, data_type, true)
}

pub(crate) fn list_of(element: DataType) -> DataType {
    DataType::List(Arc::new(field("element", element)))
}

pub(crate) fn map_of(key: DataType, value: DataType) -> DataType {
    let pair = vec![Field::new("key", key, false), field("value", value)];
    DataType::Map(Arc::new(Field::new_struct("key_value", pair, false)), false)
}

impl Column {
    pub fn new(data_type: &DataType, capacity: usize) -> Self {
        let mut column = Self {
            data_type: data_type.clone(),
            valid: NullBufferBuilder::new(capacity),
            len: 0,
            bits: BooleanBufferBuilder::new(0),
            narrow: Vec::new(),
            wide: Vec::new(),
            decimals: Vec::new(),
            bytes: Vec::new(),
            offsets: Vec::new(),
            children: Vec::new(),
        };
        match data_type {
            DataType::Struct(fields) => column.children = Self::for_fields(fields, capacity),
            DataType::List(item) | DataType::Map(item, _) => {
                column.children = vec![Self::new(item.data_type(), 0)];
            }
            _ => {}
        }
        match column.storage() {
            Storage::Narrow => column.narrow.reserve(capacity),
            Storage::Wide => column.wide.reserve(capacity),
            Storage::Decimals => column.decimals.reserve(capacity),
            Storage::Bytes | Storage::Items => {
                column.offsets.reserve(capacity + 1);
                column.offsets.push(0);
            }
            Storage::Bits | Storage::Fields => {}
        }
        column
    }

    pub fn for_fields(fields: &Fields, capacity: usize) -> Vec<Self> {
        fields.iter().map(|field| Self::new(field.data_type(), capacity)).collect()
    }

    fn storage(&self) -> Storage {
        match self.data_type {
            DataType::Boolean => Storage::Bits,
            DataType::Int32 | DataType::Float32 | DataType::Date32 => Storage::Narrow,
            DataType::Decimal128(..) => Storage::Decimals,
            DataType::Utf8 | DataType::Binary => Storage::Bytes,
            DataType::List(_) | DataType::Map(..) => Storage::Items,
            DataType::Struct(_) => Storage::Fields,
            _ => Storage::Wide,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Ends a value. For a struct, its children must each have been given one.
    #[inline]
    pub fn end_value(&mut self) {
        self.valid.append_non_null();
        self.len += 1;
    }

    #[inline]
    pub fn push_bool(&mut self, value: bool) {
        self.bits.append(value);
        self.end_value();
    }

    /// The bits of any four-byte type.
    #[inline]
    pub fn push_32(&mut self, bits: u32) {
        self.narrow.push(bits);
        self.end_value();
    }

    /// The bits of any eight-byte type.
    #[inline]
    pub fn push_64(&mut self, bits: u64) {
        self.wide.push(bits);
        self.end_value();
    }

    #[inline]
    pub fn push_decimal(&mut self, unscaled: i128) {
        self.decimals.push(unscaled);
        self.end_value();
    }

    #[inline]
    pub fn push_bytes(&mut self, value: &[u8]) -> Read<()> {
        self.bytes.extend_from_slice(value);
        self.end_at(self.bytes.len())
    }

    #[inline]
    pub fn push_text(&mut self, value: &[u8]) -> Read<()> {
        if !value.is_ascii() && simdutf8::basic::from_utf8(value).is_err() {
            return Err(Fault::new("the text is not UTF-8"));
        }
        self.push_bytes(value)
    }

    /// Ends a list or map with the items that its child was given since the last one.
    pub fn end_items(&mut self) -> Read<()> {
        let (start, items) = (self.offsets[self.len] as usize, &self.children[0]);
        // Other engines refuse a whole file for one such map.
        if matches!(self.data_type, DataType::Map(..)) && items.children[0].repeats_from(start) {
            return Err(Fault::new("the map has a key twice"));
        }
        self.end_at(items.len)
    }

    fn repeats_from(&self, start: usize) -> bool {
        let value = |row: usize| -> (i128, &[u8]) {
            match self.storage() {
                Storage::Bits => (self.bits.get_bit(row).into(), &[]),
                Storage::Narrow => (self.narrow[row].into(), &[]),
                Storage::Wide => (self.wide[row].into(), &[]),
                Storage::Decimals => (self.decimals[row], &[]),
                _ => (0, &self.bytes[self.offsets[row] as usize..self.offsets[row + 1] as usize]),
            }
        };
        if self.len - start <= FEW_KEYS {
            return (start..self.len)
                .any(|row| (start..row).any(|other| value(other) == value(row)));
        }
        let mut seen = hashbrown::HashSet::with_capacity(self.len - start);
        !(start..self.len).all(|row| seen.insert(value(row)))
    }

    #[inline]
    fn end_at(&mut self, end: usize) -> Read<()> {
        let end = end.try_into().map_err(|_| Fault::new("the column passes 2 GB in one batch"))?;
        self.offsets.push(end);
        self.end_value();
        Ok(())
    }

    pub fn push_null(&mut self) {
        match self.storage() {
            Storage::Bits => self.bits.append(false),
            Storage::Narrow => self.narrow.push(0),
            Storage::Wide => self.wide.push(0),
            Storage::Decimals => self.decimals.push(0),
            Storage::Bytes | Storage::Items => self.offsets.push(self.offsets[self.len]),
            Storage::Fields => self.children.iter_mut().for_each(Self::push_null),
        }
        self.valid.append_null();
        self.len += 1;
    }

    /// Forgets everything after the first `len` values, a half-written one included.
    pub fn truncate(&mut self, len: usize) {
        match self.storage() {
            Storage::Bits => self.bits.truncate(len),
            Storage::Narrow => self.narrow.truncate(len),
            Storage::Wide => self.wide.truncate(len),
            Storage::Decimals => self.decimals.truncate(len),
            Storage::Bytes => self.bytes.truncate(self.offsets[len] as usize),
            Storage::Items => self.children[0].truncate(self.offsets[len] as usize),
            Storage::Fields => self.children.iter_mut().for_each(|child| child.truncate(len)),
        }
        self.offsets.truncate(len + 1);
        self.valid.truncate(len);
        self.len = len;
    }

    pub fn finish(self) -> Result<ArrayRef, ArrowError> {
        self.into_data().map(make_array)
    }

    fn into_data(mut self) -> Result<ArrayData, ArrowError> {
        let buffers = match self.storage() {
            Storage::Bits => vec![self.bits.finish().into_inner()],
            Storage::Narrow => vec![Buffer::from_vec(self.narrow)],
            Storage::Wide => vec![Buffer::from_vec(self.wide)],
            Storage::Decimals => vec![Buffer::from_vec(self.decimals)],
            Storage::Bytes => {
                // Growth by doubling leaves spare room, which would count against the queue.
                self.bytes.shrink_to_fit();
                vec![Buffer::from_vec(self.offsets), Buffer::from_vec(self.bytes)]
            }
            Storage::Items => vec![Buffer::from_vec(self.offsets)],
            Storage::Fields => Vec::new(),
        };
        let children = self.children.into_iter().map(Self::into_data);
        ArrayData::builder(self.data_type)
            .len(self.len)
            .nulls(self.valid.finish())
            .buffers(buffers)
            .child_data(children.collect::<Result<_, _>>()?)
            .build()
    }
}

enum Storage {
    Bits,
    Narrow,
    Wide,
    Decimals,
    Bytes,
    Items,
    Fields,
}
