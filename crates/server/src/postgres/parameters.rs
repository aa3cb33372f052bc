//! The values bound to `$1`, `$2`... They travel beside the query and never enter its text.

use anyhow::{Context, Result, anyhow, bail, ensure};
use arrow::datatypes::DataType;
use arrow::temporal_conversions::{date32_to_datetime, time64us_to_time, timestamp_us_to_datetime};
use bytes::Buf;
use datafusion::common::ScalarValue;
use postgres_types::{FromSql, Kind, Type};

use super::failure::{NOT_SUPPORTED, failure};
use super::literals::{array_items, unescape};
use super::types::{EPOCH_DAYS, EPOCH_MICROS, FAR};
use crate::sql_text::{Piece, pieces, tokens};

pub(super) struct Parameter {
    /// A whole number, bytes, text, or a list of one of these.
    pub value: ScalarValue,
    /// The SQL type that the value is cast to, where it is none of those.
    cast: Option<String>,
}

impl Parameter {
    /// A parameter of no stated type is text, which the query converts as it would a literal.
    pub fn decode(oid: u32, binary: bool, bytes: Option<&[u8]>) -> Result<Self> {
        let kind = Type::from_oid(oid).unwrap_or(Type::TEXT);
        let Kind::Array(element) = kind.kind() else {
            let value = scalar(&kind, binary, bytes)?;
            return Ok(Self { cast: cast(&kind, std::slice::from_ref(&value)), value });
        };
        let values: Vec<_> = match bytes {
            None => Vec::new(),
            Some(bytes) if binary => {
                // The library reserves room for as many items as the header claims.
                let claimed = bytes.get(12..16).map_or(0, |mut length| length.get_u32());
                ensure!(claimed as usize <= bytes.len(), "an array has fewer items than it claims");
                let items = Vec::<Option<&[u8]>>::from_sql(&kind, bytes).map_err(|e| anyhow!(e))?;
                items.into_iter().map(|item| scalar(element, true, item)).collect::<Result<_>>()?
            }
            Some(bytes) => (array_items(str::from_utf8(bytes)?)?.iter())
                .map(|item| scalar(element, false, item.as_deref().map(str::as_bytes)))
                .collect::<Result<_>>()?,
        };
        let data_type = scalar(element, false, None)?.data_type();
        let plain = match data_type {
            DataType::Int64 => "bigint",
            DataType::Binary => "bytea",
            _ => "text",
        };
        let value = match bytes {
            Some(_) => ScalarValue::List(ScalarValue::new_list_nullable(&values, &data_type)),
            None => ScalarValue::new_null_list(data_type, true, 1),
        };
        // `unnest` must know the type before it has the value.
        let element = cast(element, &values).unwrap_or_else(|| plain.into());
        Ok(Self { value, cast: Some(element + "[]") })
    }
}

fn scalar(kind: &Type, binary: bool, bytes: Option<&[u8]>) -> Result<ScalarValue> {
    if *kind == Type::BYTEA {
        let decode = |bytes: &[u8]| if binary { Ok(bytes.to_vec()) } else { unescape(bytes) };
        return Ok(ScalarValue::Binary(bytes.map(decode).transpose()?));
    }
    let text = match bytes {
        Some(bytes) if binary => Some(binary_as_text(kind, bytes)?),
        Some(bytes) => Some(in_engine_terms(kind, str::from_utf8(bytes)?)),
        None => None,
    };
    Ok(match *kind {
        Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => {
            ScalarValue::Int64(text.map(|text| text.trim().parse()).transpose()?)
        }
        _ => ScalarValue::Utf8(text),
    })
}

/// Whole numbers are left bare, so that they can stand in LIMIT.
fn cast(kind: &Type, values: &[ScalarValue]) -> Option<String> {
    Some(match *kind {
        Type::BOOL => "boolean".into(),
        Type::FLOAT4 => "real".into(),
        Type::FLOAT8 => "double".into(),
        Type::NUMERIC => {
            // No wider than it must be, so that a column's type can be widened to hold it too.
            let digits = values.iter().filter_map(|value| value.try_as_str()?.map(digits_of));
            let (whole, scale) =
                digits.fold((1, 0), |most, it| (it.0.max(most.0), it.1.max(most.1)));
            format!("decimal({}, {scale})", whole.saturating_add(scale).min(38))
        }
        Type::DATE | Type::TIME | Type::TIMESTAMP | Type::TIMESTAMPTZ | Type::INTERVAL => {
            kind.name().into()
        }
        _ => return None,
    })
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

/// How many come before the point, and after it.
fn digits_of(number: &str) -> (i64, i64) {
    let (digits, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let (whole, exponent) = (whole.trim_start_matches(['-', '0']), exponent.parse().unwrap_or(0));
    (
        (whole.len() as i64).saturating_add(exponent),
        (fraction.len() as i64).saturating_sub(exponent),
    )
}

fn binary_as_text(kind: &Type, mut bytes: &[u8]) -> Result<String> {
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
        _ => {
            let message = format!("a parameter of type {kind} is not supported; pass it as text");
            return Err(failure(NOT_SUPPORTED, message));
        }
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

/// The statement with `any($1)` turned to `($1)`, where it takes the type of what it is compared
/// with, and the parameters that this or a cast shows to be arrays.
pub(super) fn without_arrays(sql: &str) -> (String, Vec<usize>) {
    let (words, mut arrays): (Vec<_>, _) = (tokens(sql).collect(), Vec::new());
    let is = |word: &str, keywords: &[&str]| keywords.iter().any(|k| word.eq_ignore_ascii_case(k));
    let mut plain = sql.to_owned();
    for start in 0..words.len() {
        let array = match &words[start..] {
            [word, "(", array, ")", ..]
                if is(word, &["any", "some", "all"]) && array.starts_with('$') =>
            {
                let offset = word.as_ptr().addr() - sql.as_ptr().addr();
                plain.replace_range(offset..offset + word.len(), &" ".repeat(word.len()));
                array
            }
            [word, "(", array, ")", ..] if is(word, &["unnest", "cardinality"]) => array,
            [array, ":", ":", _, "[", ..] => array,
            [array, word, _, "[", ..] if is(word, &["as"]) => array,
            _ => continue,
        };
        arrays.extend(position(Piece::Code, array));
    }
    (plain, arrays)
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
