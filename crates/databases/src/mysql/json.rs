//! MySQL's binary JSON to the text that the server itself prints for it.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::decimal::Decimal;
use super::reader::Reader;
use super::temporal::Clock;
use super::types::code;

/// The server refuses documents deeper than 100.
const MAX_DEPTH: usize = 128;

/// A value that is still in its binary form. Its bytes may run on past its end.
#[derive(Clone, Copy)]
struct Encoded<'a> {
    tag: u8,
    bytes: Reader<'a>,
}

/// An object or an array.
struct Container<'a> {
    bytes: Reader<'a>,
    is_object: bool,
    /// The size of each count and offset.
    width: usize,
    count: usize,
}

/// A document that is opened only along the paths that a partial update touches.
enum Node<'a> {
    Encoded(Encoded<'a>),
    Open { is_object: bool, members: Vec<(Vec<u8>, Node<'a>)> },
}

enum Step {
    Key(Vec<u8>),
    Index(usize),
    FromLast(usize),
}

pub fn write(document: &[u8], out: &mut String) -> Result<()> {
    Encoded::document(document).write(0, out)
}

/// Writes the document as it is after the edits of a partial update.
pub fn write_edited(document: &[u8], edits: &[u8], out: &mut String) -> Result<()> {
    const REMOVE: u8 = 2;
    let (mut root, mut edits) = (Node::Encoded(Encoded::document(document)), Reader(edits));
    while !edits.is_empty() {
        let operation = edits.byte()?;
        let path = std::str::from_utf8(edits.packed_bytes()?)?;
        let value = if operation == REMOVE { None } else { Some(edits.packed_bytes()?) };
        let value = value.map(|value| Node::Encoded(Encoded::document(value)));
        parse_path(path)
            .and_then(|steps| root.edit(&steps, operation == 0, value))
            .with_context(|| format!("a partial JSON update of {path} does not apply"))?;
    }
    root.write(out)
}

impl<'a> Encoded<'a> {
    fn document(bytes: &'a [u8]) -> Self {
        match bytes {
            [tag, bytes @ ..] => Self { tag: *tag, bytes: Reader(bytes) },
            // What a NOT NULL column holds before anything is put in it reads as `null`.
            [] => Self { tag: 4, bytes: Reader(&[0]) },
        }
    }

    fn container(self) -> Result<Container<'a>> {
        ensure!(self.tag <= 3, "a JSON value is neither an object nor an array");
        let width = if self.tag & 1 == 0 { 2 } else { 4 };
        let count = self.bytes.at(0)?.uint(width)? as usize;
        Ok(Container { bytes: self.bytes, is_object: self.tag <= 1, width, count })
    }

    fn write(self, depth: usize, out: &mut String) -> Result<()> {
        let mut bytes = self.bytes;
        match self.tag {
            0..=3 => {
                ensure!(depth < MAX_DEPTH, "a JSON value is nested too deeply");
                let container = self.container()?;
                write_members(container.is_object, container.members(), out, |value, out| {
                    value.write(depth + 1, out)
                })?;
            }
            4 => out.push_str(match bytes.byte()? {
                0 => "null",
                1 => "true",
                _ => "false",
            }),
            5 | 7 | 9 => write!(out, "{}", bytes.int(2 << ((self.tag - 5) / 2))?)?,
            6 | 8 | 10 => write!(out, "{}", bytes.uint(2 << ((self.tag - 6) / 2))?)?,
            11 => write_double(f64::from_le_bytes(bytes.array()?), out)?,
            12 => write_string(sized(&mut bytes)?, out),
            15 => write_opaque(bytes.byte()?, sized(&mut bytes)?, out)?,
            other => bail!("a JSON value has the unknown type {other}"),
        }
        Ok(())
    }
}

impl<'a> Container<'a> {
    fn members(&self) -> impl Iterator<Item = Result<(&'a [u8], Encoded<'a>)>> {
        let Self { bytes, is_object, width, count } = *self;
        let values = 2 * width + if is_object { count * (width + 2) } else { 0 };
        (0..count).map(move |index| {
            let mut key: &[u8] = &[];
            if is_object {
                let mut entry = bytes.at(2 * width + index * (width + 2))?;
                key = bytes.at(entry.uint(width)? as usize)?.take(entry.uint(2)? as usize)?;
            }
            let mut entry = bytes.at(values + index * (1 + width))?;
            let tag = entry.byte()?;
            let inlined = matches!((tag, width), (4..=6, _) | (7 | 8, 4));
            let bytes = if inlined { entry } else { bytes.at(entry.uint(width)? as usize)? };
            Ok((key, Encoded { tag, bytes }))
        })
    }
}

impl<'a> Node<'a> {
    /// Replaces, inserts or, without a value, removes what the path names.
    fn edit(&mut self, path: &[Step], replace: bool, value: Option<Self>) -> Result<()> {
        let Some((step, rest)) = path.split_first() else {
            *self = value.context("it removes the whole document")?;
            return Ok(());
        };
        let (is_object, members) = match self {
            Self::Open { is_object, members } => (*is_object, members),
            Self::Encoded(encoded) => {
                let container = encoded.container()?;
                let members = container
                    .members()
                    .map(|member| member.map(|(key, value)| (key.to_vec(), Self::Encoded(value))));
                let members = members.collect::<Result<_>>()?;
                *self = Self::Open { is_object: container.is_object, members };
                return self.edit(path, replace, value);
            }
        };
        let (key, place) = match (step, is_object) {
            (Step::Key(key), true) => (
                key.clone(),
                members.binary_search_by(|(other, _)| (other.len(), other).cmp(&(key.len(), key))),
            ),
            (Step::Index(index), false) if *index < members.len() => (Vec::new(), Ok(*index)),
            (Step::Index(_), false) => (Vec::new(), Err(members.len())),
            (Step::FromLast(back), false) => {
                (Vec::new(), members.len().checked_sub(back.saturating_add(1)).ok_or(0))
            }
            _ => bail!("the document has another shape"),
        };
        match (place, value) {
            (Ok(index), value) if replace || !rest.is_empty() => {
                members[index].1.edit(rest, replace, value)?
            }
            (Ok(index), None) => drop(members.remove(index)),
            (Ok(index), Some(value)) if !is_object => members.insert(index, (key, value)),
            (Err(index), Some(value)) if !replace && rest.is_empty() => {
                members.insert(index, (key, value))
            }
            _ => bail!("the document has no such place"),
        }
        Ok(())
    }

    fn write(&self, out: &mut String) -> Result<()> {
        match self {
            Self::Encoded(encoded) => encoded.write(0, out),
            Self::Open { is_object, members } => {
                let members = members.iter().map(|(key, value)| Ok((key.as_slice(), value)));
                write_members(*is_object, members, out, Self::write)
            }
        }
    }
}

/// Reads a path such as `$.a."b c"[2][last-1]`.
fn parse_path(path: &str) -> Result<Vec<Step>> {
    let mut rest = path.strip_prefix('$').context("the path does not start with $")?;
    let mut steps = Vec::new();
    while !rest.is_empty() {
        if rest.starts_with(".\"") {
            let mut strings = serde_json::Deserializer::from_str(&rest[1..]).into_iter::<String>();
            steps.push(Step::Key(strings.next().context("the path ends early")??.into_bytes()));
            rest = &rest[1 + strings.byte_offset()..];
        } else if let Some(member) = rest.strip_prefix('.') {
            let key;
            (key, rest) = member.split_at(member.find(['.', '[']).unwrap_or(member.len()));
            steps.push(Step::Key(key.into()));
        } else {
            let index;
            (index, rest) = rest
                .strip_prefix('[')
                .and_then(|cell| cell.split_once(']'))
                .context("the path is malformed")?;
            steps.push(match index.strip_prefix("last") {
                Some("") => Step::FromLast(0),
                Some(back) => Step::FromLast(back.trim_start_matches('-').parse()?),
                None => Step::Index(index.parse()?),
            });
        }
    }
    Ok(steps)
}

/// Bytes that follow their length, which has seven bits to a byte.
fn sized<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8]> {
    let mut length = 0;
    for shift in (0..35).step_by(7) {
        let byte = reader.byte()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    reader.take(length)
}

fn write_members<'a, T>(
    is_object: bool,
    members: impl Iterator<Item = Result<(&'a [u8], T)>>,
    out: &mut String,
    write_value: impl Fn(T, &mut String) -> Result<()>,
) -> Result<()> {
    out.push(if is_object { '{' } else { '[' });
    for (index, member) in members.enumerate() {
        let (key, value) = member?;
        if index > 0 {
            out.push_str(", ");
        }
        if is_object {
            write_string(key, out);
            out.push_str(": ");
        }
        write_value(value, out)?;
    }
    out.push(if is_object { '}' } else { ']' });
    Ok(())
}

fn write_string(bytes: &[u8], out: &mut String) {
    let text = String::from_utf8_lossy(bytes);
    let mut rest = &*text;
    out.push('"');
    while let Some(at) = rest.bytes().position(|byte| byte < 0x20 || byte == b'"' || byte == b'\\')
    {
        out.push_str(&rest[..at]);
        match rest.as_bytes()[at] {
            b'"' => out.push_str("\\\""),
            b'\\' => out.push_str("\\\\"),
            b'\n' => out.push_str("\\n"),
            b'\r' => out.push_str("\\r"),
            b'\t' => out.push_str("\\t"),
            0x08 => out.push_str("\\b"),
            0x0c => out.push_str("\\f"),
            control => write!(out, "\\u{control:04x}").unwrap_or_default(),
        }
        rest = &rest[at + 1..];
    }
    out.push_str(rest);
    out.push('"');
}

/// The shortest digits that read back exactly, with an exponent only where the server uses one.
fn write_double(value: f64, out: &mut String) -> Result<()> {
    let whole = value.fract() == 0.0;
    if value != 0.0 && (value.abs() < 1e-15 || (whole && value.abs() >= 1e15)) {
        write!(out, "{value:e}")?;
    } else {
        write!(out, "{value}{}", if whole { ".0" } else { "" })?;
    }
    Ok(())
}

/// A value of a SQL type that JSON lacks.
fn write_opaque(sql_type: u8, bytes: &[u8], out: &mut String) -> Result<()> {
    const BASE64_LINE_BYTES: usize = 57;
    let mut reader = Reader(bytes);
    match sql_type {
        code::DECIMAL => {
            let [precision, scale] = reader.array()?;
            return Decimal { precision, scale }.read_text(&mut reader, out);
        }
        code::VAR_STRING => {
            write_string(bytes, out);
            return Ok(());
        }
        _ => out.push('"'),
    }
    match sql_type {
        code::OLD_TIME => Clock::from_packed_time(reader.int(8)?).write_time(6, out),
        code::DATE => Clock::from_packed_datetime(reader.int(8)?).write_date(out),
        code::OLD_DATETIME | code::OLD_TIMESTAMP => {
            let clock = Clock::from_packed_datetime(reader.int(8)?);
            clock.write_date(out);
            out.push(' ');
            clock.write_time(6, out);
        }
        _ => {
            write!(out, "base64:type{sql_type}:")?;
            for (index, line) in bytes.chunks(BASE64_LINE_BYTES).enumerate() {
                out.push_str(if index > 0 { "\\n" } else { "" });
                BASE64_STANDARD.encode_string(line, out);
            }
        }
    }
    out.push('"');
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `{"a": [1, "x"]}`
    const DOCUMENT: &[u8] =
        &[0, 1, 0, 24, 0, 11, 0, 1, 0, 2, 12, 0, b'a', 2, 0, 12, 0, 5, 1, 0, 12, 10, 0, 1, b'x'];

    #[test]
    fn applies_edits_in_order() {
        let edits = b"\x01\x07$.\"b c\"\x02\x04\x01\x02\x06$.a[0]\x00\x09$.a[last]\x03\x05\x07\x00";
        let mut text = String::new();
        write_edited(DOCUMENT, edits, &mut text).unwrap();
        assert_eq!(text, r#"{"a": [7], "b c": true}"#);
    }
}
