//! Dates and times in the three forms that the server sends: binlog rows, JSON and query results.

use std::fmt::Write;

use anyhow::Result;

use super::reader::Reader;
use crate::text::civil_days;

const MICROS_PER_SECOND: i64 = 1_000_000;
/// A packed value is its calendar fields above this many bits of microseconds.
const FRACTION_BITS: u32 = 24;

/// A DATE, DATETIME or TIME, which need not be on the calendar.
#[derive(Clone, Copy, Default)]
pub struct Clock {
    negative: bool,
    year: u32,
    month: u32,
    day: u32,
    hour: u32,
    minute: u32,
    second: u32,
    micros: u32,
}

impl Clock {
    #[inline]
    pub fn from_packed_time(packed: i64) -> Self {
        let fields = (packed.unsigned_abs() >> FRACTION_BITS) as u32;
        Self {
            negative: packed < 0,
            hour: fields >> 12 & 0x3ff,
            minute: fields >> 6 & 0x3f,
            second: fields & 0x3f,
            micros: (packed.unsigned_abs() % (1 << FRACTION_BITS)) as u32,
            ..Self::default()
        }
    }

    #[inline]
    pub fn from_packed_datetime(packed: i64) -> Self {
        let date = (packed >> (FRACTION_BITS + 17)) as u32;
        let time = Self::from_packed_time(packed % (1 << (FRACTION_BITS + 17)));
        Self { year: (date >> 5) / 13, month: (date >> 5) % 13, day: date & 0x1f, ..time }
    }

    #[inline]
    pub fn logged_date(reader: &mut Reader) -> Result<Self> {
        let date = reader.uint(3)? as u32;
        Ok(Self { year: date >> 9, month: date >> 5 & 0xf, day: date & 0x1f, ..Self::default() })
    }

    #[inline]
    pub fn logged_datetime(reader: &mut Reader, digits: u8) -> Result<Self> {
        let fields = reader.big_endian(5)? as i64 & 0x7f_ffff_ffff;
        Ok(Self::from_packed_datetime(fields << FRACTION_BITS | logged_fraction(reader, digits)?))
    }

    pub fn logged_time(reader: &mut Reader, digits: u8) -> Result<Self> {
        // Fields and fraction are one number, offset so that it sorts as unsigned.
        let (width, unit) = fraction_layout(digits);
        let value = reader.big_endian(3 + width)? as i64 - (0x80_0000 << (8 * width));
        let (fields, fraction) = (value.abs() >> (8 * width), value.abs() % (1 << (8 * width)));
        Ok(Self::from_packed_time(value.signum() * ((fields << FRACTION_BITS) + fraction * unit)))
    }

    /// Trailing fields that are zero are left out of a result.
    #[inline]
    pub fn queried_datetime(reader: &mut Reader) -> Result<Self> {
        let mut value = Reader(reader.prefixed(1)?);
        if value.is_empty() {
            return Ok(Self::default());
        }
        let (year, [month, day]) = (value.uint(2)? as u32, value.array()?.map(u32::from));
        Ok(Self { year, month, day, ..Self::queried_time_of_day(value)? })
    }

    pub fn queried_time(reader: &mut Reader) -> Result<Self> {
        let mut value = Reader(reader.prefixed(1)?);
        if value.is_empty() {
            return Ok(Self::default());
        }
        let (negative, days) = (value.byte()? == 1, value.uint(4)? as u32);
        let time = Self::queried_time_of_day(value)?;
        Ok(Self { negative, hour: days.wrapping_mul(24).wrapping_add(time.hour), ..time })
    }

    #[inline]
    fn queried_time_of_day(mut value: Reader) -> Result<Self> {
        if value.is_empty() {
            return Ok(Self::default());
        }
        let [hour, minute, second] = value.array()?.map(u32::from);
        let micros = if value.is_empty() { 0 } else { value.uint(4)? as u32 };
        Ok(Self { hour, minute, second, micros, ..Self::default() })
    }

    /// Days since 1970, or nothing for a date such as 0000-00-00 or 2024-02-31.
    #[inline]
    pub fn days(&self) -> Option<i64> {
        civil_days(self.year as i32, self.month, self.day)
    }

    #[inline]
    pub fn micros(&self) -> Option<i64> {
        let seconds = i64::from(self.hour * 3600 + self.minute * 60 + self.second);
        Some((self.days()? * 86_400 + seconds) * MICROS_PER_SECOND + i64::from(self.micros))
    }

    pub fn write_date(&self, out: &mut String) {
        write!(out, "{:04}-{:02}-{:02}", self.year, self.month, self.day).ok();
    }

    pub fn write_time(&self, digits: u8, out: &mut String) {
        let sign = if self.negative { "-" } else { "" };
        write!(out, "{sign}{:02}:{:02}:{:02}", self.hour, self.minute, self.second).ok();
        if digits > 0 {
            write!(out, ".{:06}", self.micros).ok();
            out.truncate(out.len() - usize::from(6u8.saturating_sub(digits)));
        }
    }
}

/// Microseconds since 1970, or nothing for the zero timestamp.
#[inline]
pub fn logged_timestamp(reader: &mut Reader, digits: u8) -> Result<Option<i64>> {
    let micros =
        reader.big_endian(4)? as i64 * MICROS_PER_SECOND + logged_fraction(reader, digits)?;
    Ok((micros != 0).then_some(micros))
}

#[inline]
fn logged_fraction(reader: &mut Reader, digits: u8) -> Result<i64> {
    let (width, unit) = fraction_layout(digits);
    Ok(reader.big_endian(width)? as i64 * unit)
}

/// The bytes that a fraction takes, and the microseconds of its unit.
#[inline]
pub fn fraction_layout(digits: u8) -> (usize, i64) {
    match digits {
        0 => (0, 0),
        1 | 2 => (1, 10_000),
        3 | 4 => (2, 100),
        _ => (3, 1),
    }
}
