//! Arrow buffers that rows are written into, and that a bad row can be taken out of again.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, BinaryArray, BooleanArray, BooleanBufferBuilder, Date32Array, Decimal128Array,
    Float32Array, Float64Array, Int32Array, Int64Array, ListArray, MapArray, StringArray,
    StructArray, Time64MicrosecondArray, TimestampMicrosecondArray, new_null_array,
};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::datatypes::DataType;

use crate::block::append;
use crate::json::Keys;
use crate::shape::{Kind, Node};

/// The values of one [`Node`]. A column may be shorter than its struct; the rest is NULL.
pub(crate) struct Column<'a> {
    pub kind: Kind,
    pub node: &'a Node,
    pub len: usize,
    /// Every fixed-width kind but decimals. Floats are kept as the bits of a double.
    pub ints: Vec<i64>,
    pub decimals: Vec<i128>,
    pub offsets: Vec<i32>,
    /// For text, each value in here must be UTF-8.
    pub bytes: Vec<u8>,
    pub children: Vec<Column<'a>>,
    pub keys: Keys,
    nulls: Vec<Range<usize>>,
}

impl<'a> Column<'a> {
    pub fn new(node: &'a Node) -> Self {
        let has_offsets =
            matches!(node.kind, Kind::Blank | Kind::Text | Kind::Binary | Kind::List | Kind::Map);
        Self {
            kind: node.kind,
            node,
            len: 0,
            ints: Vec::new(),
            decimals: Vec::new(),
            offsets: if has_offsets { vec![0] } else { Vec::new() },
            bytes: Vec::new(),
            children: node.children.iter().map(Self::new).collect(),
            keys: Keys::of(node),
            nulls: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn push_int(&mut self, value: i64) {
        self.ints.push(value);
        self.len += 1;
    }

    #[inline(always)]
    pub fn push_decimal(&mut self, unscaled: i128) {
        self.decimals.push(unscaled);
        self.len += 1;
    }

    /// Appends `input[range]` as one value.
    #[inline(always)]
    pub fn append_bytes(&mut self, input: &[u8], range: Range<usize>) {
        append::<48>(&mut self.bytes, input, range);
        self.end_bytes();
    }

    /// Whether two of the values from `first` on are equal.
    pub fn repeats_since(&self, first: usize) -> bool {
        let value = |row: usize| {
            let ends = self.offsets.get(row..row + 2);
            let bytes = ends.map(|ends| &self.bytes[ends[0] as usize..ends[1] as usize]);
            (bytes, self.ints.get(row), self.decimals.get(row))
        };
        let mut values: Vec<_> = (first..self.len).map(value).collect();
        values.sort_unstable();
        values.windows(2).any(|pair| pair[0] == pair[1])
    }

    /// Ends the value that was appended to `bytes`.
    #[inline(always)]
    pub fn end_bytes(&mut self) {
        self.offsets.push(self.bytes.len() as i32);
        self.len += 1;
    }

    /// Ends the list or map whose elements were appended to the child.
    pub fn end_list(&mut self) {
        self.offsets.push(self.children[0].len as i32);
        self.len += 1;
    }

    pub fn push_null(&mut self) {
        self.pad(self.len + 1);
    }

    /// Appends NULLs up to `len`.
    pub fn pad(&mut self, len: usize) {
        if len == self.len {
            return;
        }
        match self.nulls.last_mut() {
            Some(run) if run.end == self.len => run.end = len,
            _ => self.nulls.push(self.len..len),
        }
        match (self.kind, self.offsets.last()) {
            (_, Some(&end)) => self.offsets.resize(len + 1, end),
            (Kind::Unknown | Kind::Struct, _) => {}
            (Kind::Decimal(..), _) => self.decimals.resize(len, 0),
            _ => self.ints.resize(len, 0),
        }
        self.len = len;
    }

    /// Drops the values from `len` on, and any value that was left half written.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.ints.truncate(len);
        self.decimals.truncate(len);
        self.offsets.truncate(len + 1);
        while self.nulls.pop_if(|run| run.start >= len).is_some() {}
        if let Some(run) = self.nulls.last_mut() {
            run.end = run.end.min(len);
        }
        let inner = self.offsets.last().map_or(len, |end| *end as usize);
        self.bytes.truncate(inner);
        self.children.iter_mut().for_each(|child| child.truncate(inner));
    }

    /// Makes room for `factor` times what it holds, so that buffers are allocated about once.
    pub fn reserve_times(&mut self, factor: f64) {
        fn reserve<T>(values: &mut Vec<T>, factor: f64) {
            values.reserve_exact((values.len() as f64 * (factor - 1.0)).ceil() as usize);
        }
        reserve(&mut self.ints, factor);
        reserve(&mut self.decimals, factor);
        reserve(&mut self.offsets, factor);
        reserve(&mut self.bytes, factor * 1.06);
        self.children.iter_mut().for_each(|child| child.reserve_times(factor));
    }

    /// What the shape must remember of these values.
    pub fn summary(&self) -> Summary {
        let largest = match self.kind {
            Kind::Int32 | Kind::Int64 => {
                self.ints.iter().map(|value| value.unsigned_abs()).max().map(u128::from)
            }
            _ => self.decimals.iter().map(|value| value.unsigned_abs()).max(),
        };
        let scale = if let Kind::Decimal(_, scale) = self.kind { scale } else { 0 };
        let digits = largest.and_then(u128::checked_ilog10).map_or(0, |log| log as u8 + 1);
        Summary {
            has_values: self.len > 0 && self.nulls.first() != Some(&(0..self.len)),
            whole_digits: digits.saturating_sub(scale),
            children: self.children.iter().map(Self::summary).collect(),
        }
    }

    /// The arrays of a struct's children that have a type.
    pub fn finish_children(self) -> Vec<ArrayRef> {
        let len = self.len;
        self.children.into_iter().filter_map(|child| child.finish(len)).collect()
    }

    fn finish(mut self, len: usize) -> Option<ArrayRef> {
        let data_type = self.node.data_type()?;
        self.pad(len);
        let nulls = self.null_buffer();
        let narrow = |ints: Vec<i64>| ints.iter().map(|value| *value as i32).collect();
        Some(match data_type {
            DataType::Boolean => {
                Arc::new(BooleanArray::new(self.ints.iter().map(|bit| *bit != 0).collect(), nulls))
            }
            DataType::Int32 => Arc::new(Int32Array::new(narrow(self.ints), nulls)),
            DataType::Date32 => Arc::new(Date32Array::new(narrow(self.ints), nulls)),
            DataType::Int64 => Arc::new(Int64Array::new(trimmed(self.ints).into(), nulls)),
            DataType::Float32 => {
                let values = self.ints.iter().map(|bits| f64::from_bits(*bits as u64) as f32);
                Arc::new(Float32Array::new(values.collect(), nulls))
            }
            DataType::Float64 => Arc::new(Float64Array::new(trimmed(self.ints).into(), nulls)),
            DataType::Decimal128(..) => Arc::new(
                Decimal128Array::new(trimmed(self.decimals).into(), nulls)
                    .with_data_type(data_type),
            ),
            DataType::Time64(_) => {
                Arc::new(Time64MicrosecondArray::new(trimmed(self.ints).into(), nulls))
            }
            DataType::Timestamp(..) => Arc::new(
                TimestampMicrosecondArray::new(trimmed(self.ints).into(), nulls)
                    .with_data_type(data_type),
            ),
            DataType::Binary => {
                Arc::new(BinaryArray::new(offsets(self.offsets), trimmed(self.bytes), nulls))
            }
            DataType::Struct(fields) => {
                Arc::new(StructArray::new(fields, self.finish_children(), nulls))
            }
            DataType::List(element) => {
                let child = self.children.pop()?;
                let len = child.len;
                let values = child.finish(len);
                let values = values.unwrap_or_else(|| new_null_array(element.data_type(), len));
                Arc::new(ListArray::new(element, offsets(self.offsets), values, nulls))
            }
            DataType::Map(entry, _) => {
                let DataType::Struct(pair) = entry.data_type().clone() else { return None };
                let entries = StructArray::new(pair, self.children.pop()?.finish_children(), None);
                Arc::new(MapArray::new(entry, offsets(self.offsets), entries, nulls, false))
            }
            _ => {
                let (offsets, bytes) = (offsets(self.offsets), trimmed(self.bytes));
                debug_assert!(StringArray::try_new(offsets.clone(), bytes.clone(), None).is_ok());
                // SAFETY: the readers check that each value is UTF-8 before they end it, and
                // every offset was the length of `bytes` at the end of a value.
                Arc::new(unsafe { StringArray::new_unchecked(offsets, bytes, nulls) })
            }
        })
    }

    fn null_buffer(&self) -> Option<NullBuffer> {
        if self.nulls.is_empty() {
            return None;
        }
        let mut valid = BooleanBufferBuilder::new(self.len);
        for run in &self.nulls {
            valid.append_n(run.start - valid.len(), true);
            valid.append_n(run.len(), false);
        }
        valid.append_n(self.len - valid.len(), true);
        Some(valid.finish().into())
    }
}

pub(crate) struct Summary {
    pub has_values: bool,
    pub whole_digits: u8,
    pub children: Vec<Summary>,
}

/// Shrinking may copy, so a little slack is left alone.
fn trimmed<T: arrow::datatypes::ArrowNativeType>(mut values: Vec<T>) -> Buffer {
    if values.capacity() > values.len() + values.len() / 4 {
        values.shrink_to_fit();
    }
    Buffer::from_vec(values)
}

fn offsets(ends: Vec<i32>) -> OffsetBuffer<i32> {
    OffsetBuffer::new(ScalarBuffer::from(trimmed(ends)))
}
