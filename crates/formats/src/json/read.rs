//! One JSON record into the columns of a known shape.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::scan::{self, expected, peek, skip_space};
use crate::column::Column;
use crate::infer::{Fit, Found, Misfit};
use crate::number::{Number, Short, twos_complement};
use crate::scalar::Style;
use crate::shape::{Kind, Node, Spelling};

/// Appends a record to `root`. After a misfit the caller must truncate it.
#[inline]
pub(crate) fn read_record(root: &mut Column, input: &[u8], style: &Style) -> Fit {
    let start = skip_space(input, 0);
    if peek(input, start) != b'{' {
        return Err(expected("an object", input, start));
    }
    scan::finish(input, read_struct(root, input, start, style)?)
}

fn read_struct(column: &mut Column, input: &[u8], start: usize, style: &Style) -> Fit<usize> {
    let Column { keys, children, len: row, .. } = column;
    let mut previous = children.len();
    let end = scan::items(
        input,
        start,
        b'}',
        #[inline(always)]
        |position| {
            let (index, value) = keys.next(previous, input, position)?;
            previous = index;
            let child = &mut children[index];
            if child.len > *row {
                return Err(Misfit::malformed("the key appears twice").within(index));
            }
            if child.len < *row {
                child.pad(*row);
            }
            read_value(child, input, value, style).map_err(|misfit| misfit.within(index))
        },
    )?;
    *row += 1;
    Ok(end)
}

/// Only the commonest values are handled in line, which keeps the loop over a record small.
#[inline(always)]
fn read_value(column: &mut Column, input: &[u8], start: usize, style: &Style) -> Fit<usize> {
    let first = peek(input, start);
    if first == b'"' {
        let end = scan::plain_end(input, start);
        if peek(input, end) == b'"' {
            if column.kind == Kind::Text {
                column.append_bytes(input, start + 1..end);
                return Ok(end + 1);
            }
            if column.push_string(&input[start + 1..end], style).is_some() {
                return Ok(end + 1);
            }
        }
    } else if let Some((number, end)) = Short::read(input, start)
        && column.push_short(number)
    {
        return Ok(end);
    }
    read_any(column, input, start, style)
}

#[inline(never)]
fn read_any(column: &mut Column, input: &[u8], start: usize, style: &Style) -> Fit<usize> {
    let start = skip_space(input, start);
    match (peek(input, start), column.kind) {
        (b'n', _) => {
            column.push_null();
            scan::word(input, start, "null")
        }
        (b'"', Kind::Text) => {
            let end = scan::append_string(input, start, &mut column.bytes)?;
            column.end_bytes();
            Ok(end)
        }
        (b'"', _) => {
            let (text, end) = scan::string(input, start)?;
            let pushed = column.push_string(&text, style);
            pushed.map(|()| end).ok_or_else(|| Misfit::value(Found::String, &text))
        }
        (_, Kind::Text) if column.node.spelling == Spelling::AnyJson => {
            read_as_text(column, input, start)
        }
        (first @ (b't' | b'f'), kind) => {
            let end = scan::word(input, start, if first == b't' { "true" } else { "false" })?;
            if kind != Kind::Boolean {
                return Err(Misfit::value(Found::Boolean, b""));
            }
            column.push_int((first == b't').into());
            Ok(end)
        }
        (b'{', Kind::Struct) => read_struct(column, input, start, style),
        (b'{', Kind::Map) => read_map(column, input, start, style),
        (b'{', kind) if is_scale_and_value(column.node, kind, style) => {
            let end = scan::skip_value(input, start)?;
            let digits = scale_and_value(&input[start..end]);
            read_number(column, &digits.ok_or(Misfit::value(Found::Object, b""))?, style)?;
            Ok(end)
        }
        (b'{', _) => Err(Misfit::value(Found::Object, b"")),
        (b'[', Kind::List) => {
            let element = &mut column.children[0];
            let end = scan::items(input, start, b']', |position| {
                read_value(element, input, skip_space(input, position), style)
            });
            let end = end.map_err(|misfit| misfit.within(0))?;
            column.end_list();
            Ok(end)
        }
        (b'[', _) => Err(Misfit::value(Found::List, b"")),
        _ => {
            let end = scan::number_end(input, start)?;
            read_number(column, &input[start..end], style).map(|()| end)
        }
    }
}

fn read_number(column: &mut Column, text: &[u8], style: &Style) -> Fit {
    if column.kind == Kind::Text && column.node.spelling != Spelling::Plain {
        column.append_bytes(text, 0..text.len());
        return Ok(());
    }
    Number::parse(text)
        .and_then(|number| column.push_number(&number, style))
        .ok_or_else(|| Misfit::value(Found::Number, text))
}

fn read_as_text(column: &mut Column, input: &[u8], start: usize) -> Fit<usize> {
    let end = scan::skip_value(input, start)?;
    let text = simdutf8::basic::from_utf8(&input[start..end]).map_err(|_| scan::not_utf8())?;
    serde_json::from_str::<IgnoredAny>(text)
        .map_err(|error| Misfit::malformed(format!("invalid JSON: {error}")))?;
    column.append_bytes(input, start..end);
    Ok(end)
}

fn read_map(column: &mut Column, input: &[u8], start: usize, style: &Style) -> Fit<usize> {
    let entries = &mut column.children[0];
    let first = entries.len;
    let end = scan::members(input, start, |key, value| {
        let keys = &mut entries.children[0];
        if keys.kind == Kind::Text {
            keys.append_bytes(key, 0..key.len());
        } else if key.trim_ascii().is_empty() || keys.push_cell(key, style).is_none() {
            return Err(Misfit::value(Found::String, key).within(0).within(0));
        }
        entries.len += 1;
        read_any(&mut entries.children[1], input, value, style)
            .map_err(|misfit| misfit.within(1).within(0))
    })?;
    if entries.children[0].repeats_since(first) {
        return Err(Misfit::malformed("a key appears twice"));
    }
    column.end_list();
    Ok(end)
}

fn is_scale_and_value(node: &Node, kind: Kind, style: &Style) -> bool {
    let declared = node.fixed && matches!(kind, Kind::Decimal(..) | Kind::Float64);
    node.spelling == Spelling::ScaleAndValue
        || (declared && style.format == lakefeed_project::Format::Debezium)
}

/// The digits of Debezium's decimal of variable scale.
fn scale_and_value(object: &[u8]) -> Option<Vec<u8>> {
    #[derive(Deserialize)]
    struct Scaled {
        scale: i16,
        value: String,
    }
    let Scaled { scale, value } = serde_json::from_slice(object).ok()?;
    let unscaled = twos_complement(&BASE64_STANDARD.decode(value).ok()?)?;
    let sign = if unscaled < 0 { "-" } else { "" };
    let (places, zeros) = (scale.max(0) as usize, "0".repeat(scale.min(0).unsigned_abs().into()));
    let mut digits = format!("{sign}{:01$}{zeros}", unscaled.unsigned_abs(), places + 1);
    if places > 0 {
        digits.insert(digits.len() - places, '.');
    }
    Some(digits.into_bytes())
}
