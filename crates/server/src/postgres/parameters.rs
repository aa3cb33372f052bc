//! The values bound to `$1`, `$2`... They travel beside the query and never enter its text.

use anyhow::{Context, Result, bail};
use arrow::temporal_conversions::{date32_to_datetime, time64us_to_time, timestamp_us_to_datetime};
use bytes::Buf;
use postgres_types::{FromSql, Type};
use serde_json::Value;

use super::failure::{NOT_SUPPORTED, failure};
use super::types::{EPOCH_DAYS, EPOCH_MICROS};
use crate::sql_text::{Piece, pieces};

pub(super) struct Parameter {
    pub value: Value,
    /// The SQL type that the value is cast to, where JSON does not tell it.
    cast: Option<String>,
}

impl Parameter {
    /// A parameter of no stated type is text, which the query converts as it would a literal.
    pub fn decode(oid: u32, binary: bool, bytes: Option<&[u8]>) -> Result<Self> {
        let kind = Type::from_oid(oid).unwrap_or(Type::TEXT);
        let text = match bytes {
            Some(bytes) if binary => Some(binary_as_text(&kind, bytes)?),
            Some(bytes) => Some(in_engine_terms(&kind, str::from_utf8(bytes)?)),
            None => None,
        };
        let cast = match kind {
            Type::BOOL => "boolean".into(),
            Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => {
                let number = text.map(|text| text.trim().parse::<i64>()).transpose()?;
                // Left bare, so that it can stand in LIMIT.
                return Ok(Self {
                    value: number.into(),
                    cast: number.is_none().then(|| "bigint".into()),
                });
            }
            Type::FLOAT4 => "real".into(),
            Type::FLOAT8 => "double".into(),
            Type::NUMERIC => format!("decimal(38, {})", text.as_deref().map_or(0, scale_of)),
            Type::DATE | Type::TIME | Type::TIMESTAMP | Type::TIMESTAMPTZ | Type::INTERVAL => {
                kind.name().into()
            }
            _ if kind == Type::BYTEA || matches!(kind.kind(), postgres_types::Kind::Array(_)) => {
                return Err(unsupported(&kind));
            }
            _ => return Ok(Self { value: text.into(), cast: None }),
        };
        Ok(Self { value: text.into(), cast: Some(cast) })
    }
}

fn unsupported(kind: &Type) -> anyhow::Error {
    failure(NOT_SUPPORTED, format!("a parameter of type {kind} is not supported; pass it as text"))
}

/// Rewrites the spellings that Postgres takes and the query engine reads otherwise or not at all.
fn in_engine_terms(kind: &Type, text: &str) -> String {
    match *kind {
        // JDBC adds its zone to every date and time, and a type without one ignores it.
        Type::DATE => text.split(' ').next().unwrap_or(text).into(),
        Type::TIME | Type::TIMESTAMP => {
            let clock = text.find(':').unwrap_or(text.len());
            text[clock..]
                .find(['+', '-', 'Z'])
                .map_or(text, |zone| &text[..clock + zone])
                .trim()
                .into()
        }
        Type::INTERVAL => {
            let spell_out = |word: &str| {
                let sign = if word.starts_with('-') { "-" } else { "" };
                match word.trim_start_matches(['+', '-']).split(':').collect::<Vec<_>>()[..] {
                    [h, m, s] => format!("{sign}{h} hours {sign}{m} minutes {sign}{s} seconds"),
                    _ => word.into(),
                }
            };
            text.split(' ').map(spell_out).collect::<Vec<_>>().join(" ")
        }
        _ => text.into(),
    }
}

fn scale_of(number: &str) -> i64 {
    let (digits, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let fraction = digits.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i64);
    fraction.saturating_sub(exponent.parse().unwrap_or(0)).max(0)
}

fn binary_as_text(kind: &Type, mut bytes: &[u8]) -> Result<String> {
    const FAR: &str = "a date or time is out of range";
    let instant = |micros: i64| timestamp_us_to_datetime(micros.checked_add(EPOCH_MICROS)?);
    Ok(match *kind {
        Type::BOOL => (bytes.try_get_u8()? != 0).to_string(),
        Type::INT2 => bytes.try_get_i16()?.to_string(),
        Type::INT4 => bytes.try_get_i32()?.to_string(),
        Type::OID => bytes.try_get_u32()?.to_string(),
        Type::INT8 => bytes.try_get_i64()?.to_string(),
        Type::FLOAT4 => bytes.try_get_f32()?.to_string(),
        Type::FLOAT8 => bytes.try_get_f64()?.to_string(),
        Type::NUMERIC => numeric_as_text(bytes)?,
        Type::DATE => {
            let days = bytes.try_get_i32()?.checked_add(EPOCH_DAYS);
            days.and_then(date32_to_datetime).context(FAR)?.date().to_string()
        }
        Type::TIME => time64us_to_time(bytes.try_get_i64()?).context(FAR)?.to_string(),
        Type::TIMESTAMP => instant(bytes.try_get_i64()?).context(FAR)?.to_string(),
        Type::TIMESTAMPTZ => format!("{}Z", instant(bytes.try_get_i64()?).context(FAR)?),
        Type::INTERVAL => {
            let (micros, days) = (bytes.try_get_i64()?, bytes.try_get_i32()?);
            format!("{} months {days} days {micros} microseconds", bytes.try_get_i32()?)
        }
        Type::UUID => uuid::Uuid::from_slice(bytes)?.to_string(),
        _ if <&str>::accepts(kind) => str::from_utf8(bytes)?.into(),
        _ => return Err(unsupported(kind)),
    })
}

fn numeric_as_text(mut bytes: &[u8]) -> Result<String> {
    let (_count, weight) = (bytes.try_get_i16()?, i32::from(bytes.try_get_i16()?));
    let (sign, scale) = (bytes.try_get_u16()?, usize::from(bytes.try_get_u16()?));
    let sign = match sign {
        0 => "",
        0x4000 => "-",
        _ => bail!("a decimal cannot be NaN or infinite"),
    };
    let group = |power: i32| {
        let at = usize::try_from(weight - power).ok().and_then(|index| bytes.get(index * 2..));
        format!("{:04}", at.and_then(|mut rest| rest.try_get_u16().ok()).unwrap_or(0))
    };
    let whole: String = (0..=weight.max(0)).rev().map(group).collect();
    let fraction: String = (1..=scale.div_ceil(4) as i32).map(|place| group(-place)).collect();
    Ok(format!("{sign}{whole}.{}", &fraction[..scale]))
}

fn position(piece: Piece, text: &str) -> Option<usize> {
    let number: u16 = text.strip_prefix('$').filter(|_| piece == Piece::Code)?.parse().ok()?;
    usize::from(number).checked_sub(1)
}

/// The highest `$n` in the statement.
pub(super) fn count(sql: &str) -> usize {
    pieces(sql).filter_map(|(piece, text)| position(piece, text)).max().map_or(0, |last| last + 1)
}

/// Wraps each placeholder in the cast that its parameter needs.
pub(super) fn with_casts(sql: &str, parameters: &[Parameter]) -> String {
    let mut typed = String::with_capacity(sql.len());
    for (piece, text) in pieces(sql) {
        match position(piece, text).and_then(|index| parameters.get(index)?.cast.as_ref()) {
            Some(cast) => typed.extend(["cast(", text, " as ", cast, ")"]),
            None => typed += text,
        }
    }
    typed
}
