//! Messages that stand for one plain value.

use arrow::datatypes::{DataType, Date32Type, Decimal128Type, DecimalType, TimeUnit};
use chrono::{NaiveDate, NaiveTime, Timelike};
use prost_reflect::prost::Message;
use prost_reflect::prost_types::value::Kind;
use prost_reflect::prost_types::{self as protobuf, ListValue, Struct};
use serde_json::Value;

use super::{Raw, next_field};
use crate::binary::column::Column;
use crate::binary::instant;
use crate::binary::wire::{FARTHEST_DAYS, Fault, Read, unscaled};

#[derive(Clone, Copy)]
pub(super) enum WellKnown {
    Timestamp,
    Date,
    TimeOfDay,
    /// Each value has its own scale, so it becomes text, which `columns` can declare a decimal.
    Decimal,
    JsonObject,
    JsonList,
    JsonValue,
}

impl WellKnown {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "google.protobuf.Timestamp" => Self::Timestamp,
            "google.type.Date" => Self::Date,
            "google.type.TimeOfDay" => Self::TimeOfDay,
            "confluent.type.Decimal" => Self::Decimal,
            "google.protobuf.Struct" => Self::JsonObject,
            "google.protobuf.ListValue" => Self::JsonList,
            "google.protobuf.Value" => Self::JsonValue,
            _ => return None,
        })
    }

    pub fn data_type(self) -> DataType {
        match self {
            Self::Timestamp => instant(),
            Self::Date => DataType::Date32,
            Self::TimeOfDay => DataType::Time64(TimeUnit::Microsecond),
            _ => DataType::Utf8,
        }
    }

    pub fn read(self, bytes: &[u8], column: &mut Column) -> Read<()> {
        let invalid = |what: &str| Fault::new(format!("it is not a valid {what}"));
        let tree = match self {
            Self::Timestamp => {
                let [seconds, nanos] = small_fields(bytes)?.map(|raw| raw.number as i64);
                let micros =
                    seconds.checked_mul(1_000_000).and_then(|m| m.checked_add(nanos / 1000));
                let is_near = (seconds / 86_400).unsigned_abs() <= FARTHEST_DAYS;
                let micros = micros.filter(|_| is_near && (0..1_000_000_000).contains(&nanos));
                column.push_64(micros.ok_or_else(|| invalid("timestamp"))? as u64);
                return Ok(());
            }
            Self::Date => {
                let [year, month, day] = small_fields(bytes)?.map(|raw| raw.number as u32);
                let date = NaiveDate::from_ymd_opt(year as i32, month, day);
                let date = date.ok_or_else(|| invalid("date"))?;
                column.push_32(Date32Type::from_naive_date(date) as u32);
                return Ok(());
            }
            Self::TimeOfDay => {
                let [hour, minute, second, nanos] = small_fields(bytes)?.map(|r| r.number as u32);
                let time = NaiveTime::from_hms_nano_opt(hour, minute, second, nanos);
                let seconds = time.ok_or_else(|| invalid("time"))?.num_seconds_from_midnight();
                column.push_64(u64::from(seconds) * 1_000_000 + u64::from(nanos / 1000));
                return Ok(());
            }
            Self::Decimal => {
                let [digits, _precision, scale] = small_fields(bytes)?;
                let scale = i8::try_from(scale.number as i32).map_err(|_| invalid("decimal"))?;
                let text = Decimal128Type::format_decimal(unscaled(digits.bytes)?, u8::MAX, scale);
                return column.push_bytes(text.as_bytes());
            }
            Self::JsonObject => Struct::decode(bytes).map(Kind::StructValue).map(Some),
            Self::JsonList => ListValue::decode(bytes).map(Kind::ListValue).map(Some),
            Self::JsonValue => protobuf::Value::decode(bytes).map(|value| value.kind),
        };
        let tree = tree.map_err(|error| Fault::new(error.to_string()))?;
        column.push_bytes(json(tree).to_string().as_bytes())
    }
}

/// Fields 1 to N, each zero if it was not sent.
fn small_fields<const N: usize>(mut input: &[u8]) -> Read<[Raw<'_>; N]> {
    let mut fields = [Raw::default(); N];
    while !input.is_empty() {
        let (number, _, raw) = next_field(&mut input)?;
        if let Some(field) = fields.get_mut(number as usize - 1) {
            *field = raw;
        }
    }
    Ok(fields)
}

fn json(kind: Option<Kind>) -> Value {
    match kind {
        None | Some(Kind::NullValue(_)) => Value::Null,
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::BoolValue(truth)) => truth.into(),
        Some(Kind::ListValue(list)) => {
            list.values.into_iter().map(|item| json(item.kind)).collect()
        }
        Some(Kind::StructValue(object)) => {
            object.fields.into_iter().map(|(name, value)| (name, json(value.kind))).collect()
        }
    }
}
