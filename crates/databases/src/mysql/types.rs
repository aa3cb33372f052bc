//! The one mapping from MySQL's types to the lake's, for both the copy and the stream.

use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, TimeUnit};
use mysql_common::uuid::Uuid;

use super::charset::Charset;
use super::decimal::{Decimal, without_zerofill};
use super::json;
use super::reader::Reader;
use super::temporal::{Clock, logged_timestamp};
use crate::column::{ColumnBuilder, instant_type};
use crate::table::Column;
use crate::text;

/// The numbers by which the binlog names types.
pub mod code {
    pub const TINYINT: u8 = 1;
    pub const SMALLINT: u8 = 2;
    pub const INT: u8 = 3;
    pub const FLOAT: u8 = 4;
    pub const DOUBLE: u8 = 5;
    pub const OLD_TIMESTAMP: u8 = 7;
    pub const BIGINT: u8 = 8;
    pub const MEDIUMINT: u8 = 9;
    pub const DATE: u8 = 10;
    pub const OLD_TIME: u8 = 11;
    pub const OLD_DATETIME: u8 = 12;
    pub const YEAR: u8 = 13;
    pub const VARCHAR: u8 = 15;
    pub const BIT: u8 = 16;
    pub const TIMESTAMP: u8 = 17;
    pub const DATETIME: u8 = 18;
    pub const TIME: u8 = 19;
    pub const COMPRESSED_BLOB: u8 = 140;
    pub const COMPRESSED_VARCHAR: u8 = 141;
    pub const VECTOR: u8 = 242;
    pub const JSON: u8 = 245;
    pub const DECIMAL: u8 = 246;
    pub const ENUM: u8 = 247;
    pub const SET: u8 = 248;
    pub const BLOB: u8 = 252;
    pub const VAR_STRING: u8 = 253;
    pub const CHAR: u8 = 254;
    pub const GEOMETRY: u8 = 255;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Integer {
        bytes: usize,
        unsigned: bool,
    },
    Float,
    Double,
    Decimal(Decimal),
    /// A decimal with more digits than the lake's have.
    LongDecimal(Decimal),
    Bit {
        bits: u8,
    },
    Year,
    Date,
    Time {
        digits: u8,
    },
    DateTime {
        digits: u8,
    },
    Timestamp {
        digits: u8,
    },
    Text,
    Json,
    Bytes,
    /// MariaDB logs these as it does BINARY.
    Uuid,
    Inet4,
    Inet6,
}

impl Kind {
    /// A type as SQL spells it, in lower case, with the numbers in its brackets.
    pub fn named(name: &str, numbers: &[u8], unsigned: bool) -> Option<Self> {
        let integer = |bytes| Self::Integer { bytes, unsigned };
        let number = |index: usize, default| numbers.get(index).copied().unwrap_or(default);
        Some(match name {
            "tinyint" | "bool" | "boolean" => integer(1),
            "smallint" => integer(2),
            "mediumint" => integer(3),
            "int" | "integer" => integer(4),
            "bigint" => integer(8),
            "float" => Self::Float,
            "double" => Self::Double,
            "decimal" | "numeric" => Self::decimal(number(0, 10), number(1, 0)),
            "bit" => Self::Bit { bits: number(0, 1) },
            "year" => Self::Year,
            "date" => Self::Date,
            "time" => Self::Time { digits: number(0, 0) },
            "datetime" => Self::DateTime { digits: number(0, 0) },
            "timestamp" => Self::Timestamp { digits: number(0, 0) },
            "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" | "enum"
            | "set" => Self::Text,
            "json" => Self::Json,
            "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" | "vector"
            | "geometry" | "point" | "linestring" | "polygon" | "multipoint"
            | "multilinestring" | "multipolygon" | "geometrycollection" | "geomcollection" => {
                Self::Bytes
            }
            "uuid" => Self::Uuid,
            "inet4" => Self::Inet4,
            "inet6" => Self::Inet6,
            _ => return None,
        })
    }

    pub fn decimal(precision: u8, scale: u8) -> Self {
        let decimal = Decimal { precision, scale };
        if precision > DECIMAL128_MAX_PRECISION {
            Self::LongDecimal(decimal)
        } else {
            Self::Decimal(decimal)
        }
    }

    pub fn data_type(self) -> DataType {
        match self {
            Self::Bit { bits: 1 } => DataType::Boolean,
            Self::Integer { bytes: 8, unsigned: true } | Self::Bit { bits: 64 } => {
                DataType::Decimal128(20, 0)
            }
            Self::Integer { bytes: 8, .. }
            | Self::Integer { bytes: 4, unsigned: true }
            | Self::Bit { .. } => DataType::Int64,
            Self::Integer { .. } | Self::Year => DataType::Int32,
            Self::Float => DataType::Float32,
            Self::Double => DataType::Float64,
            Self::Decimal(decimal) => DataType::Decimal128(decimal.precision, decimal.scale as i8),
            Self::Date => DataType::Date32,
            Self::DateTime { .. } => DataType::Timestamp(TimeUnit::Microsecond, None),
            Self::Timestamp { .. } => instant_type(),
            Self::Bytes => DataType::Binary,
            // A TIME is a span of up to 838 hours either way, which a time of day cannot hold.
            Self::Time { .. }
            | Self::LongDecimal(_)
            | Self::Text
            | Self::Json
            | Self::Uuid
            | Self::Inet4
            | Self::Inet6 => DataType::Utf8,
        }
    }

    /// The name of a type that the binlog does not tell from BINARY.
    pub fn disguised_name(self) -> Option<&'static str> {
        match self {
            Self::Uuid => Some("uuid"),
            Self::Inet4 => Some("inet4"),
            Self::Inet6 => Some("inet6"),
            _ => None,
        }
    }

    pub fn column(self, name: &str) -> Column {
        let encoding = self.disguised_name().unwrap_or_default().to_owned();
        Column { name: name.to_owned(), data_type: self.data_type(), encoding, id: None }
    }
}

/// Adds values to columns, with room for the text that some pass through.
#[derive(Default)]
pub struct ValueWriter {
    scratch: String,
}

impl ValueWriter {
    /// Adds the next value of a query's row.
    #[inline]
    pub fn queried(
        &mut self,
        kind: Kind,
        charset: &Charset,
        row: &mut Reader,
        out: &mut ColumnBuilder,
    ) -> Result<()> {
        match kind {
            Kind::Integer { bytes: 3, .. } => out.int(row.int(4)?),
            Kind::Integer { bytes, unsigned } => integer(row, bytes, unsigned, out)?,
            Kind::Float => self.logged(kind, charset, row.take(4)?, out)?,
            Kind::Double => self.logged(kind, charset, row.take(8)?, out)?,
            Kind::Decimal(decimal) => {
                out.fit(
                    text::decimal(row.packed_bytes()?, decimal.scale as i8),
                    ColumnBuilder::decimal,
                );
            }
            Kind::LongDecimal(_) => {
                out.bytes(without_zerofill(str::from_utf8(row.packed_bytes()?)?).as_bytes())
            }
            Kind::Year => out.int(row.int(2)?),
            Kind::Date => out.fit(Clock::queried_datetime(row)?.days(), ColumnBuilder::date),
            Kind::Time { digits } => self.time(Clock::queried_time(row)?, digits, out),
            Kind::DateTime { .. } | Kind::Timestamp { .. } => {
                out.fit(Clock::queried_datetime(row)?.micros(), ColumnBuilder::timestamp);
            }
            Kind::Text | Kind::Json => self.text(charset, row.packed_bytes()?, out),
            Kind::Bit { .. } | Kind::Bytes | Kind::Uuid | Kind::Inet4 | Kind::Inet6 => {
                self.logged(kind, charset, row.packed_bytes()?, out)?;
            }
        }
        Ok(())
    }

    /// Adds a value of a binlog row.
    #[inline]
    pub fn logged(
        &mut self,
        kind: Kind,
        charset: &Charset,
        bytes: &[u8],
        out: &mut ColumnBuilder,
    ) -> Result<()> {
        let value = &mut Reader(bytes);
        match kind {
            Kind::Integer { bytes, unsigned } => integer(value, bytes, unsigned, out)?,
            Kind::Float => out.float(f32::from_le_bytes(value.array()?).into()),
            Kind::Double => out.float(f64::from_le_bytes(value.array()?)),
            Kind::Decimal(decimal) => out.decimal(decimal.read(value)?),
            Kind::LongDecimal(decimal) => {
                self.written(out, |text| decimal.read_text(value, text))?
            }
            Kind::Bit { bits: 64 } => out.decimal(value.big_endian(bytes.len())?.into()),
            Kind::Bit { .. } => out.int(value.big_endian(bytes.len())? as i64),
            Kind::Year => out.int(match value.byte()? {
                0 => 0,
                year => 1900 + i64::from(year),
            }),
            Kind::Date => out.fit(Clock::logged_date(value)?.days(), ColumnBuilder::date),
            Kind::Time { digits } => self.time(Clock::logged_time(value, digits)?, digits, out),
            Kind::DateTime { digits } => {
                out.fit(Clock::logged_datetime(value, digits)?.micros(), ColumnBuilder::timestamp);
            }
            Kind::Timestamp { digits } => {
                out.fit(logged_timestamp(value, digits)?, ColumnBuilder::timestamp)
            }
            Kind::Text => self.text(charset, bytes, out),
            Kind::Json => self.written(out, |text| json::write(bytes, text))?,
            Kind::Bytes => out.bytes(bytes),
            Kind::Uuid => out.write(|text| write!(text, "{}", Uuid::from_bytes(padded(bytes))))?,
            Kind::Inet4 => {
                out.write(|text| write!(text, "{}", Ipv4Addr::from(padded::<4>(bytes))))?
            }
            Kind::Inet6 => {
                out.write(|text| write!(text, "{}", Ipv6Addr::from(padded::<16>(bytes))))?
            }
        }
        Ok(())
    }

    /// Adds the text that `write` writes.
    pub fn written<T>(
        &mut self,
        out: &mut ColumnBuilder,
        write: impl FnOnce(&mut String) -> T,
    ) -> T {
        self.scratch.clear();
        let outcome = write(&mut self.scratch);
        out.bytes(self.scratch.as_bytes());
        outcome
    }

    #[inline]
    fn text(&mut self, charset: &Charset, bytes: &[u8], out: &mut ColumnBuilder) {
        let as_it_is = matches!(charset, Charset::Utf8) && bytes.is_ascii();
        out.bytes(if as_it_is {
            bytes
        } else {
            charset.decode(bytes, &mut self.scratch).as_bytes()
        });
    }

    fn time(&mut self, time: Clock, digits: u8, out: &mut ColumnBuilder) {
        self.written(out, |text| time.write_time(digits, text));
    }
}

#[inline]
fn integer(
    value: &mut Reader,
    bytes: usize,
    unsigned: bool,
    out: &mut ColumnBuilder,
) -> Result<()> {
    match (bytes, unsigned) {
        (8, true) => out.decimal(value.uint(8)?.into()),
        (_, true) => out.int(value.uint(bytes)? as i64),
        (_, false) => out.int(value.int(bytes)?),
    }
    Ok(())
}

/// The binlog leaves out the zero bytes that end a value of fixed length.
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}
