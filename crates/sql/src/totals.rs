//! Exact sums and averages by group. Queries and incremental models share them, so they agree to
//! the last bit.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, BinaryBuilder, Decimal128Array, Float64Array,
    Int64Array, PrimitiveArray,
};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, i256};
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::logical_expr::EmitTo;

use crate::float_sum::FloatSum;

pub(crate) const WHOLE: DataType = DataType::Decimal128(38, 0);

#[derive(Clone, Debug)]
enum Sums {
    /// Integers, or decimals without their scale.
    Exact(Vec<i128>),
    Float(Vec<FloatSum>),
}

#[derive(Clone, Debug)]
pub(crate) struct Totals {
    sums: Sums,
    /// How many values that are not NULL each sum holds.
    counts: Vec<i64>,
    average: bool,
    /// The digits that an average of decimals has beyond those of its input.
    extra_digits: u32,
    output: DataType,
}

/// Calls `visit` with each row that is not NULL.
#[inline]
fn each_value<T: ArrowPrimitiveType>(
    values: &PrimitiveArray<T>,
    mut visit: impl FnMut(usize, T::Native),
) {
    let raw = values.values();
    match values.nulls().filter(|nulls| nulls.null_count() > 0) {
        Some(nulls) => nulls.valid_indices().for_each(|row| visit(row, raw[row])),
        None => raw.iter().enumerate().for_each(|(row, value)| visit(row, *value)),
    }
}

/// The total of each frame, from adding the rows that enter (sign 1) and leave (sign -1).
fn slide<T: Clone + Default>(
    frames: &[Range<usize>],
    mut add: impl FnMut(&mut T, usize, i64),
) -> Vec<T> {
    let (mut total, mut held) = (T::default(), 0..0);
    let next = |frame: &Range<usize>| {
        if frame.start >= held.end {
            (total, held) = (T::default(), frame.start..frame.start);
        }
        (held.start..frame.start).for_each(|row| add(&mut total, row, -1));
        (held.end..frame.end).for_each(|row| add(&mut total, row, 1));
        held = frame.clone();
        total.clone()
    };
    frames.iter().map(next).collect()
}

impl Totals {
    /// `None` for a type that is not summed here, such as an interval.
    pub(crate) fn new(input: &DataType, output: &DataType, average: bool) -> Option<Self> {
        let (sums, extra_digits) = match (input, output) {
            (DataType::Float64, DataType::Float64 | DataType::Binary) => {
                (Sums::Float(Vec::new()), 0)
            }
            (DataType::Int64, DataType::Int64) => (Sums::Exact(Vec::new()), 0),
            (DataType::Decimal128(_, from), DataType::Decimal128(_, to)) => {
                (Sums::Exact(Vec::new()), from.abs_diff(*to).into())
            }
            _ => return None,
        };
        Some(Self { sums, counts: Vec::new(), average, extra_digits, output: output.clone() })
    }

    pub(crate) fn resize(&mut self, groups: usize) {
        self.counts.resize(groups, 0);
        match &mut self.sums {
            Sums::Exact(sums) => sums.resize(groups, 0),
            Sums::Float(sums) => sums.resize(groups, FloatSum::default()),
        }
    }

    /// Adds each value to its row's group (`sign` 1), or takes it out (`sign` -1).
    pub(crate) fn add(
        &mut self,
        values: &dyn Array,
        group_of: impl Fn(usize) -> usize,
        sign: i64,
    ) -> Result<()> {
        self.accumulate(values, group_of, sign, |_| sign)
    }

    /// Adds what [`Self::state`] returned. An exact sum's own value may stand for its first column.
    pub(crate) fn merge(
        &mut self,
        state: &[ArrayRef],
        group_of: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let counts = state[1].as_primitive::<Int64Type>().values();
        self.accumulate(&state[0], group_of, 1, |row| counts[row])
    }

    fn accumulate(
        &mut self,
        values: &dyn Array,
        group_of: impl Fn(usize) -> usize,
        sign: i64,
        count_of: impl Fn(usize) -> i64,
    ) -> Result<()> {
        let counts = &mut self.counts;
        let mut count = |row: usize| {
            let group = group_of(row);
            counts[group] += count_of(row);
            group
        };
        let mut overflowed = false;
        match (&mut self.sums, values.data_type()) {
            (Sums::Exact(sums), DataType::Int64) => {
                each_value(values.as_primitive::<Int64Type>(), |row, value| {
                    sums[count(row)] += i128::from(value) * i128::from(sign);
                });
            }
            (Sums::Exact(sums), _) => {
                each_value(values.as_primitive::<Decimal128Type>(), |row, value| {
                    let sum = &mut sums[count(row)];
                    let (next, wrapped) =
                        sum.overflowing_add(if sign < 0 { -value } else { value });
                    *sum = next;
                    overflowed |= wrapped;
                });
            }
            (Sums::Float(sums), DataType::Float64) => {
                each_value(values.as_primitive::<Float64Type>(), |row, value| {
                    sums[count(row)].add(value, sign as f64);
                });
            }
            (Sums::Float(sums), _) => {
                for (row, encoded) in values.as_binary::<i32>().iter().enumerate() {
                    sums[count(row)].add_encoded(encoded.unwrap_or_default());
                }
            }
        }
        if overflowed { Err(self.overflow()) } else { Ok(()) }
    }

    /// A group for each range of the values. Neither end of a range lies before that of the last.
    pub(crate) fn over_frames(
        &self,
        values: &dyn Array,
        frames: impl Iterator<Item = Range<usize>>,
    ) -> Result<Self> {
        let (mut each_row, mut totals) = (self.clone(), self.clone());
        each_row.resize(values.len());
        each_row.add(values, |row| row, 1)?;
        let (frames, counts) = (frames.collect::<Vec<_>>(), &each_row.counts);
        totals.counts = slide(&frames, |count, row, sign| *count += sign * counts[row]);
        let mut overflowed = false;
        totals.sums = match &each_row.sums {
            Sums::Exact(values) => Sums::Exact(slide(&frames, |sum: &mut i128, row, sign| {
                let wrapped;
                (*sum, wrapped) = sum.overflowing_add(values[row] * i128::from(sign));
                overflowed |= wrapped;
            })),
            Sums::Float(values) => Sums::Float(slide(&frames, |sum: &mut FloatSum, row, sign| {
                sum.add(values[row].value(), sign as f64);
            })),
        };
        if overflowed { Err(self.overflow()) } else { Ok(totals) }
    }

    fn overflow(&self) -> datafusion::common::DataFusionError {
        exec_datafusion_err!("overflow: a sum does not fit in {}", self.output)
    }

    /// Splits off the first groups, or all.
    pub(crate) fn take(&mut self, groups: EmitTo) -> Self {
        let sums = match &mut self.sums {
            Sums::Exact(sums) => Sums::Exact(groups.take_needed(sums)),
            Sums::Float(sums) => Sums::Float(groups.take_needed(sums)),
        };
        let counts = groups.take_needed(&mut self.counts);
        Self { sums, counts, output: self.output.clone(), ..*self }
    }

    /// Whether [`Self::values`] and the counts are enough to go on from.
    pub(crate) fn is_own_state(&self) -> bool {
        !self.average && matches!(self.sums, Sums::Exact(_))
    }

    pub(crate) fn state_types(&self) -> [DataType; 2] {
        match self.sums {
            Sums::Exact(_) => [WHOLE, DataType::Int64],
            Sums::Float(_) => [DataType::Binary, DataType::Int64],
        }
    }

    pub(crate) fn counts(&self) -> ArrayRef {
        Arc::new(Int64Array::from(self.counts.clone()))
    }

    pub(crate) fn state(&self) -> Vec<ArrayRef> {
        let sums: ArrayRef = match &self.sums {
            Sums::Exact(sums) => {
                Arc::new(Decimal128Array::from(sums.clone()).with_data_type(WHOLE))
            }
            Sums::Float(sums) => {
                let mut column = BinaryBuilder::with_capacity(sums.len(), 16 * sums.len());
                let mut bytes = Vec::new();
                for sum in sums {
                    bytes.clear();
                    sum.encode(&mut bytes);
                    column.append_value(&bytes);
                }
                Arc::new(column.finish())
            }
        };
        vec![sums, self.counts()]
    }

    /// Each group's sum or average, which is NULL where the group has no values.
    pub(crate) fn values(&self) -> Result<ArrayRef> {
        let nulls = Some(self.counts.iter().map(|count| *count > 0).collect::<NullBuffer>());
        let divisors =
            self.counts.iter().map(|count| if self.average { *count.max(&1) } else { 1 });
        Ok(match (&self.sums, &self.output) {
            (Sums::Float(_), DataType::Binary) => self.state().remove(0),
            (Sums::Float(sums), _) => {
                let values = sums.iter().zip(divisors).map(|(sum, n)| sum.value() / n as f64);
                Arc::new(Float64Array::new(values.collect(), nulls))
            }
            (Sums::Exact(sums), DataType::Decimal128(precision, _)) => {
                let values = sums.iter().zip(divisors).map(|(sum, n)| self.quotient(*sum, n));
                let values = values.collect::<Option<Vec<_>>>().ok_or_else(|| self.overflow())?;
                let values =
                    Decimal128Array::new(values.into(), nulls).with_data_type(self.output.clone());
                values.validate_decimal_precision(*precision).map_err(|_| self.overflow())?;
                Arc::new(values)
            }
            (Sums::Exact(sums), _) => {
                let values = sums.iter().map(|sum| i64::try_from(*sum));
                let values = values.collect::<Result<Vec<_>, _>>().map_err(|_| self.overflow())?;
                Arc::new(Int64Array::new(values.into(), nulls))
            }
        })
    }

    /// Rounds half away from zero, as Postgres does.
    fn quotient(&self, sum: i128, count: i64) -> Option<i128> {
        if !self.average {
            return Some(sum);
        }
        let scaled = i256::from_i128(sum) * i256::from_i128(10i128.pow(self.extra_digits));
        let half = i256::from_i128(sum.signum() * i128::from(count / 2));
        ((scaled + half) / i256::from_i128(count.into())).to_i128()
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.counts.capacity() * (size_of::<i64>() + size_of::<FloatSum>())
    }
}
