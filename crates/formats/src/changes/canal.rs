//! Canal's flat messages. One holds several rows, and every value is text.

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::{Envelope, Operation, unless_null, unquoted};
use crate::infer::{Fit, MOST_FIELDS, Misfit, quoted};
use crate::json::scan::{self, expected, peek, skip_space, skip_value};
use crate::number::MOST_DIGITS;
use crate::shape::{Kind, Node};

pub(super) fn envelope(input: &[u8]) -> Fit<Envelope<'_>> {
    let (mut envelope, mut kind, mut is_ddl) = (Envelope::default(), &b""[..], false);
    let end = scan::members(input, skip_space(input, 0), |name, start| {
        let end = skip_value(input, start)?;
        let value = unless_null(&input[start..end]);
        match name {
            b"data" => envelope.after = value,
            b"old" => envelope.before = value,
            b"mysqlType" => envelope.schema = value,
            b"pkNames" => envelope.key = value,
            b"table" => envelope.table = unquoted(value),
            b"type" => kind = unquoted(value),
            b"isDdl" => is_ddl = value == b"true",
            _ => {}
        }
        Ok(end)
    })?;
    scan::finish(input, end)?;
    envelope.operation = match kind {
        b"TRUNCATE" => Operation::Truncate,
        _ if is_ddl => Operation::None,
        b"INSERT" | b"INIT" => Operation::Insert,
        b"UPDATE" => Operation::Update,
        b"DELETE" => Operation::Delete,
        b"QUERY" | b"GTID" | b"MHEARTBEAT" | b"TIDB_WATERMARK" => Operation::None,
        b"" => return Err(Misfit::malformed("it is no Canal message, since it has no `type`")),
        other => return Err(Misfit::malformed(format!("{} is not a known `type`", quoted(other)))),
    };
    Ok(envelope)
}

/// Each row of `data` with its entry in `old`, which lists only the fields that changed.
pub(super) fn rows<'a>(data: &'a [u8], old: &'a [u8]) -> Fit<Vec<(&'a [u8], &'a [u8])>> {
    let old = if old.is_empty() { Vec::new() } else { elements(old)? };
    let old = old.into_iter().chain(std::iter::repeat(&b""[..]));
    Ok(elements(data)?.into_iter().zip(old).collect())
}

fn elements(list: &[u8]) -> Fit<Vec<&[u8]>> {
    if peek(list, 0) != b'[' {
        return Err(expected("a list of rows in `data` and `old`", list, 0));
    }
    let mut elements = Vec::new();
    scan::items(list, 0, b']', |position| {
        let start = skip_space(list, position);
        skip_value(list, start).inspect(|end| elements.push(&list[start..*end]))
    })?;
    Ok(elements)
}

/// The row before an update. A field that `old` lists as null was NULL, and one that it leaves
/// out was the same as now.
pub(super) fn old_row(row: &[u8], old: &[u8]) -> Vec<u8> {
    let parse = |text| serde_json::from_slice::<IndexMap<String, &RawValue>>(text);
    let Ok(mut fields) = parse(row) else { return row.into() };
    fields.extend(parse(old).unwrap_or_default());
    serde_json::to_vec(&fields).unwrap_or_default()
}

pub(super) fn key_names(names: &[u8]) -> Vec<String> {
    serde_json::from_slice(names).unwrap_or_default()
}

/// The row's fields. None has a logical type, so declared types win.
pub(super) fn fields(types: &[u8]) -> Fit<Vec<(Node, bool)>> {
    let types: IndexMap<String, String> = serde_json::from_slice(types)
        .map_err(|error| Misfit::malformed(format!("`mysqlType` is invalid: {error}")))?;
    if types.len() > MOST_FIELDS {
        return Err(Misfit::malformed(format!("`mysqlType` has over {MOST_FIELDS} fields")));
    }
    let field = |(name, written): (String, String)| {
        let node = kind(&written.to_lowercase()).map(Node::fixed).unwrap_or_default();
        (Node { source: Some(name), ..node }, false)
    };
    Ok(types.into_iter().map(field).collect())
}

/// `None` leaves the type to the values.
fn kind(mysql_type: &str) -> Option<Kind> {
    let mut words = mysql_type.split(['(', ')', ',', ' ']).filter(|word| !word.is_empty());
    let is_unsigned = mysql_type.contains("unsigned");
    Some(match words.next()? {
        "int" | "integer" if is_unsigned => Kind::Int64,
        "tinyint" | "smallint" | "mediumint" | "int" | "integer" | "year" => Kind::Int32,
        "bigint" if is_unsigned => Kind::Decimal(20, 0),
        "bigint" => Kind::Int64,
        "float" => Kind::Float32,
        "double" | "real" => Kind::Float64,
        "decimal" | "numeric" => {
            let digits: u8 = words.next()?.parse().ok().filter(|digits| *digits > 0)?;
            let scale = words.next().and_then(|scale| scale.parse().ok()).unwrap_or(0);
            if digits > MOST_DIGITS { Kind::Text } else { Kind::Decimal(digits, digits.min(scale)) }
        }
        "date" => Kind::Date,
        "datetime" | "timestamp" => Kind::Timestamp,
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" => Kind::Binary,
        _ => Kind::Text,
    })
}
