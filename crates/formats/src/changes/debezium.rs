//! Debezium's envelope, and the Kafka Connect schema that may come with it.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use lakefeed_project::{EpochUnit, normalize_name};
use memchr::memmem::Finder;
use serde_json::Value;

use super::stream_table::value_of;
use super::{Envelope, Operation, unless_null, unquoted};
use crate::Message;
use crate::infer::{Fit, MOST_FIELDS, Misfit, quoted};
use crate::json::scan::{self, member, peek, skip_space, skip_value};
use crate::number::{MOST_DIGITS, Number};
use crate::shape::{Kind, Node, Spelling};

/// So many values settle how a column's decimals are spelled.
const SPELLING_SAMPLE: usize = 16;

/// Inside a string its quotes would be escaped, so this can only be a key.
static TABLE_KEY: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"table\":"));

#[derive(Default)]
struct Parts<'a> {
    envelope: Envelope<'a>,
    op: &'a [u8],
    /// It has the members of a message that carries no change.
    is_notice: bool,
    has_null_payload: bool,
}

/// `known` are schemas seen before, which can be passed over without being read.
pub(super) fn envelope<'a>(message: &Message<'a>, known: &[&[u8]]) -> Fit<Envelope<'a>> {
    let key = message.key.map(without_schema).unwrap_or_default();
    let tombstone =
        || Ok(Envelope { operation: Operation::Tombstone, before: key, key, ..Default::default() });
    let Some(value) = message.value.filter(|value| value.trim_ascii() != b"null") else {
        return tombstone();
    };
    let mut parts = Parts::default();
    scan::finish(value, read_parts(value, skip_space(value, 0), known, true, &mut parts)?)?;
    let operation = match parts.op {
        b"c" | b"r" => Operation::Insert,
        b"u" => Operation::Update,
        b"d" => Operation::Delete,
        b"t" => Operation::Truncate,
        b"m" => Operation::None,
        b"" if parts.has_null_payload => return tombstone(),
        b"" if parts.is_notice => Operation::None,
        b"" => return Err(Misfit::malformed("it is no Debezium change, since it has no `op`")),
        other => return Err(Misfit::malformed(format!("{} is not a known `op`", quoted(other)))),
    };
    let needs_row = matches!(operation, Operation::Insert | Operation::Update);
    if needs_row && parts.envelope.after.is_empty() {
        return Err(Misfit::malformed("the change has no `after`"));
    }
    Ok(Envelope { operation, key, ..parts.envelope })
}

fn read_parts<'a>(
    input: &'a [u8],
    start: usize,
    known: &[&[u8]],
    is_outer: bool,
    parts: &mut Parts<'a>,
) -> Fit<usize> {
    if let Some(end) = read_usual(input, start, parts) {
        return Ok(end);
    }
    let (mut count, mut has_time) = (0, false);
    let end = scan::members(input, start, |name, start| {
        count += 1;
        let end = match name {
            b"payload" if is_outer && peek(input, start) == b'{' => {
                return read_parts(input, start, known, false, parts);
            }
            b"schema" => {
                let seen = known.iter().find(|it| !it.is_empty() && input[start..].starts_with(it));
                seen.map_or_else(|| skip_value(input, start), |schema| Ok(start + schema.len()))?
            }
            _ => skip_value(input, start)?,
        };
        let value = unless_null(&input[start..end]);
        match name {
            b"before" => parts.envelope.before = value,
            b"after" => parts.envelope.after = value,
            b"op" => parts.op = unquoted(value),
            b"source" => parts.envelope.table = table_name(value),
            b"schema" if is_outer && peek(value, 0) == b'{' => parts.envelope.schema = value,
            b"payload" => parts.has_null_payload = value.is_empty(),
            b"ts_ms" => has_time = true,
            b"ddl" | b"tableChanges" | b"data_collections" => parts.is_notice = true,
            _ => {}
        }
        Ok(end)
    })?;
    parts.is_notice |= has_time && count == 1;
    Ok(end)
}

/// The quick way through the members in Debezium's own order and spacing.
#[inline(always)]
fn read_usual<'a>(input: &'a [u8], start: usize, parts: &mut Parts<'a>) -> Option<usize> {
    #[inline(always)]
    fn object<'a>(input: &'a [u8], lead: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
        let value = input.strip_prefix(lead)?;
        match value.first()? {
            b'{' => Some(value.split_at(scan::nested_end(value, 0)?)),
            _ => Some((&[], value.strip_prefix(b"null")?)),
        }
    }
    let (before, rest) = object(&input[start..], b"{\"before\":")?;
    let (after, rest) = object(rest, b",\"after\":")?;
    let (source, rest) = object(rest, b",\"source\":")?;
    let rest = object(rest, b",\"transaction\":").map_or(rest, |(_, rest)| rest);
    let (op, rest) = rest.strip_prefix(b",\"op\":\"")?.split_at_checked(1)?;
    // Only times are left. They are passed over as if the quote after `op` had opened an object.
    let times =
        rest.strip_prefix(b"\"").filter(|it| it.starts_with(b",\"ts_") || it.starts_with(b"}"))?;
    let end = scan::nested_end(input, input.len() - times.len() - 1)?;
    (parts.envelope.before, parts.envelope.after) = (before, after);
    (parts.envelope.table, parts.op) = (table_name(source), op);
    Some(end)
}

fn table_name(source: &[u8]) -> &[u8] {
    let value = match TABLE_KEY.find(source) {
        Some(at) => {
            let start = skip_space(source, at + TABLE_KEY.needle().len());
            skip_value(source, start).ok().map(|end| &source[start..end])
        }
        // A pretty printer may put a space before the colon.
        None if source.contains(&b' ') => member(source, |name| name == b"table"),
        None => None,
    };
    value.map(unquoted).unwrap_or_default()
}

fn without_schema(key: &[u8]) -> &[u8] {
    let part = |wanted: &[u8]| member(key, |name| name == wanted);
    unless_null(part(b"payload").filter(|_| part(b"schema").is_some()).unwrap_or(key))
}

pub(super) fn key_names(key: &[u8]) -> Vec<String> {
    let members: serde_json::Map<_, _> = serde_json::from_slice(key).unwrap_or_default();
    members.into_iter().map(|(name, _)| name).filter(|name| !name.starts_with("__dbz__")).collect()
}

/// The row's fields, each with whether its type is a logical one.
pub(super) fn fields(schema: &[u8]) -> Fit<Vec<(Node, bool)>> {
    let invalid = |why: String| Misfit::malformed(format!("the embedded schema {why}"));
    let schema: Value =
        serde_json::from_slice(schema).map_err(|error| invalid(format!("is invalid: {error}")))?;
    let part = |name: &str| children(&schema).find(|part| part["field"] == name);
    let row = part("after").or(part("before")).ok_or_else(|| invalid("lacks `after`".into()))?;
    let fields: Vec<_> = children(row).map(|it| (named(it), logical(it).is_some())).collect();
    if fields.iter().map(|(node, _)| 1 + node.size()).sum::<usize>() > MOST_FIELDS {
        return Err(invalid(format!("has over {MOST_FIELDS} fields")));
    }
    Ok(fields)
}

fn children(schema: &Value) -> impl Iterator<Item = &Value> {
    schema["fields"].as_array().into_iter().flatten()
}

fn named(field: &Value) -> Node {
    let source = field["field"].as_str().unwrap_or_default();
    Node { name: normalize_name(source), source: Some(source.into()), ..node(field) }
}

fn node(schema: &Value) -> Node {
    let parent = |kind, children| Node { children, ..Node::fixed(kind) };
    let as_json = || Node { spelling: Spelling::AnyJson, ..Node::fixed(Kind::Text) };
    let inner = |name: &str, node: Node| {
        let typed = if node.data_type().is_some() { node } else { as_json() };
        Node { name: name.into(), ..typed }
    };
    logical(schema).unwrap_or_else(|| match schema["type"].as_str().unwrap_or_default() {
        "boolean" => Node::fixed(Kind::Boolean),
        "int8" | "int16" | "int32" => Node::fixed(Kind::Int32),
        "int64" => Node::fixed(Kind::Int64),
        "float" | "float32" => Node::fixed(Kind::Float32),
        "double" | "float64" => Node::fixed(Kind::Float64),
        "string" => Node::fixed(Kind::Text),
        "bytes" => Node::fixed(Kind::Binary),
        "array" => parent(Kind::List, vec![inner("element", node(&schema["items"]))]),
        "struct" => parent(Kind::Struct, children(schema).map(named).collect()),
        "map" if schema["keys"]["type"] == "string" => {
            let key = inner("key", Node::fixed(Kind::Text));
            let pair = parent(Kind::Struct, vec![key, inner("value", node(&schema["values"]))]);
            parent(Kind::Map, vec![inner("key_value", pair)])
        }
        _ => as_json(),
    })
}

fn logical(schema: &Value) -> Option<Node> {
    let name = schema["name"].as_str()?;
    let prefixes = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."];
    let counted = |kind, unit| Node { unit: Some(unit), ..Node::fixed(kind) };
    Some(match prefixes.iter().find_map(|prefix| name.strip_prefix(prefix))? {
        "Decimal" => {
            let parameter = |name: &str| {
                let value = &schema["parameters"][name];
                value.as_str().map_or_else(|| value.as_u64(), |text| text.parse().ok())
            };
            let most = u64::from(MOST_DIGITS);
            let scale = parameter("scale").filter(|scale| *scale <= most)?;
            let digits = parameter("connect.decimal.precision").unwrap_or(most);
            let kind = Kind::Decimal(digits.clamp(scale.max(1), most) as u8, scale as u8);
            Node { spelling: Spelling::Base64, ..Node::fixed(kind) }
        }
        "VariableScaleDecimal" => Node { spelling: Spelling::ScaleAndValue, ..Node::default() },
        "Date" | "IsoDate" => Node::fixed(Kind::Date),
        "Time" | "IsoTime" | "ZonedTime" => counted(Kind::Time, EpochUnit::Ms),
        "MicroTime" => counted(Kind::Time, EpochUnit::Us),
        "NanoTime" => counted(Kind::Time, EpochUnit::Ns),
        "Timestamp" | "IsoTimestamp" => counted(Kind::Timestamp, EpochUnit::Ms),
        "MicroTimestamp" => counted(Kind::Timestamp, EpochUnit::Us),
        "NanoTimestamp" => counted(Kind::Timestamp, EpochUnit::Ns),
        "ZonedTimestamp" => Node::fixed(Kind::Instant),
        _ => return None,
    })
}

/// Without its schema a decimal may come as digits or as base64, and `1234` could be either.
/// The first values of each declared column decide, once and for all.
pub(super) fn learn_decimal_spellings(root: &mut Node, rows: &[&[u8]]) {
    let is_new = |column: &&mut Node| {
        column.fixed && matches!(column.kind, Kind::Decimal(..)) && column.settled != column.kind
    };
    for column in root.children.iter_mut().filter(is_new) {
        let values =
            rows.iter().filter_map(|it| value_of(it, column.source.as_deref(), &column.name));
        let values = values.filter(|value| *value != b"null");
        let sample: Vec<_> = values.map(unquoted).take(SPELLING_SAMPLE).collect();
        if sample.iter().all(|text| !text.is_empty() && BASE64_STANDARD.decode(text).is_ok())
            && sample.iter().any(|text| Number::parse(text).is_none())
        {
            column.spelling = Spelling::Base64;
        }
    }
}
