//! Mutated binlog events and statements.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use lakefeed_testing::{Case, fuzz};

use super::alter;
use super::charset::Charsets;
use super::event::{Event, Opening, QueryEvent, RowsEvent, Verb, kind};
use super::gtid::GtidSet;
use super::images::{Alignment, ImageDecoder};
use super::nested::Nested;
use super::reader::Reader;
use super::statement::{self, Effect, Statement};
use super::table_map::{read_columns, read_name, shape_of};
use super::tokens::tokenize;
use super::types::{Kind, code};
use crate::rows::Rows;
use crate::table::Shape;

const INSERT: u8 = 30;
const UPDATE: u8 = 31;
const PARTIAL_UPDATE: u8 = 39;
/// `{"a": [1, "x"]}`, after its length.
const DOCUMENT: &[u8] =
    b"\x19\0\x01\0\x18\0\x0b\0\x01\0\x02\x0c\0a\x02\0\x0c\0\x05\x01\0\x0c\x0a\0\x01x";
const EDITS: &[u8] =
    b"\x23\x01\x07$.\"b c\"\x02\x04\x01\x02\x06$.a[0]\0\x09$.a[last]\x03\x05\x07\0";

/// Each type's code, its details in a table map, and a value.
const COLUMNS: [(u8, &[u8], &[u8]); 21] = [
    (code::TINYINT, b"", b"\xff"),
    (code::BIGINT, b"", b"\x01\0\0\0\0\0\0\x80"),
    (code::DOUBLE, b"\x08", b"\0\0\0\0\0\0\xf8\x3f"),
    (code::DECIMAL, b"\x0e\x04", b"\x7e\xf2\x04\xc7\x2d\xfb\x2d"),
    (code::DECIMAL, b"\x26\x02", b"\x80\0\0\x01\0\0\0\x02\0\0\0\x03\0\0\0\x04\x05"),
    (code::DECIMAL, b"\x28\x04", b"\x80\0\0\x01\0\0\0\x02\0\0\0\x03\0\0\0\x04\0\x05"),
    (code::YEAR, b"", b"\x7c"),
    (code::DATE, b"", b"\x3f\xd0\x0f"),
    (code::BIT, b"\x02\x01", b"\x02\x01"),
    (code::TIME, b"\x03", b"\x80\xa0\x01\x04\xce"),
    (code::TIMESTAMP, b"\x06", b"\x65\xba\x1a\x20\x01\xe2\x40"),
    (code::DATETIME, b"\x02", b"\x99\xb2\x7e\xa0\0\x32"),
    (code::VARCHAR, b"\x28\0", b"\x03h\xc3\xa9"),
    (code::CHAR, b"\xfe\x10", b"\x02ab"),
    (code::CHAR, b"\xf7\x01", b"\x02"),
    (code::CHAR, b"\xf8\x01", b"\x03"),
    (code::COMPRESSED_BLOB, b"\x01", b"\x05\x89\x01\x4b\x04\0"),
    (code::JSON, b"\x01", DOCUMENT),
    (code::JSON, b"\x01", b"\x07\x0f\xf6\x04\x04\x02\x8c\x32"),
    (code::JSON, b"\x01", b"\x0b\x0f\x0c\x08\0\0\0\0\xa0\x7e\xb2\x19"),
    (code::JSON, b"\x01", b"\x09\x0b\0\0\0\0\0\0\xf8\x3f"),
];

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8], bytes].concat()
}

fn event(kind: u8, body: &[u8]) -> Vec<u8> {
    let size = (19 + body.len() as u32).to_le_bytes();
    [&[0, 0, 0, 0, kind, 1, 0, 0, 0][..], &size, &[0; 6], body].concat()
}

/// A table of an integer key and one more column, and one change to it.
fn change(kind: u8, (code, details, value): (u8, &[u8], &[u8]), collation: u8) -> Case<2> {
    let table_map = [
        &b"\0\0\0\0\0\0\0\0\x01d\0\x01t\0"[..],
        &sized(&[code::INT, code]),
        &sized(details),
        b"\x02\x01\x01\x40\x04\x05\x02id\x01v\x05\x05\x02\x01a\x01b\x06\x05\x02\x01a\x01b\x08\x01\0",
        &[2, 1, collation, 10, 1, 45],
    ];
    let image = |value: &[u8]| [b"\0\x07\0\0\0", value].concat();
    let images = match kind {
        INSERT => image(value),
        UPDATE => [&[3][..], &image(value), &image(value)].concat(),
        _ => [&[3][..], &image(value), &[1, 1], &image(EDITS)].concat(),
    };
    [table_map.concat(), event(kind, &[&b"\0\0\0\0\0\0\0\0\x02\0\x02\x03"[..], &images].concat())]
}

fn read_rows([table_map, event]: &Case<2>) -> Result<()> {
    let collations = [(28, "gbk"), (45, "utf8mb4"), (54, "utf16"), (60, "utf32"), (63, "binary")];
    let charsets = Charsets::of(collations.map(|(id, name)| (id, name.into())));
    let mut columns = read_columns(read_name(table_map)?.1, &charsets, false)?;
    let shape = Arc::new(shape_of(&mut columns, &Shape::default()));
    let (alignment, mut rows) = (Alignment::new(shape.clone(), &columns)?, Rows::new(shape));
    let event = Event::parse(event)?;
    let Some(verb) = Verb::of(event.kind) else { bail!("it has no rows") };
    let event = RowsEvent::parse(&event, verb)?;
    ensure!(ImageDecoder::default().decode(&event, &columns, &alignment, &mut rows)?, "in part");
    rows.finish_checked()
}

#[test]
fn fuzz_binlog_rows() {
    let changes = COLUMNS
        .into_iter()
        .flat_map(|column| [change(INSERT, column, 45), change(UPDATE, column, 63)]);
    let edit = change(PARTIAL_UPDATE, (code::JSON, b"\x01", DOCUMENT), 45);
    fuzz(&Vec::from_iter(changes.chain(vec![edit; 4])), read_rows);
}

fn read_statement(event: &Event) -> Result<()> {
    let query = QueryEvent::parse(event)?;
    let tokens = tokenize(&String::from_utf8_lossy(&query.text), query.sql_mode);
    let Statement::Effects(effects) = statement::parse(&tokens, "d") else { return Ok(()) };
    let columns = vec![Kind::Year.column("id"), Kind::Text.column("v")];
    let table = Shape { columns, key: vec!["id".into()] };
    for (_, effect) in effects {
        let Effect::Alter(clauses) = effect else { continue };
        for (shape, _) in alter::steps(&table, &clauses, true).into_iter().flatten() {
            let names: HashSet<_> = shape.columns.iter().map(|column| &column.name).collect();
            assert!(shape.key.iter().all(|name| names.contains(name)), "the key is lost");
        }
    }
    Ok(())
}

fn read_event(event: &Event) -> Result<()> {
    match event.kind {
        kind::GTID | kind::TAGGED_GTID | kind::MARIADB_GTID => {
            let mut gtids = GtidSet::default();
            gtids.add(Opening::parse(event)?.gtid);
            assert_eq!(gtids.to_string().parse::<GtidSet>().unwrap(), gtids);
            gtids.sids().map(drop)
        }
        kind::QUERY | kind::COMPRESSED_QUERY | kind::LOAD_QUERY => read_statement(event),
        kind::PAYLOAD => {
            let (mut nested, mut buffer) = (Nested::from_payload(event.body)?, Vec::new());
            while !nested.is_finished()? {
                let outcome = nested.next(&mut buffer).and_then(|event| read_event(&event));
                assert!(buffer.capacity() < 64 << 20, "memory is taken on an event's word");
                outcome?;
            }
            Ok(())
        }
        _ => Reader(event.body).at(8).map(drop),
    }
}

#[test]
fn fuzz_binlog_transactions() {
    let query = |text: &str| {
        let head = b"\0\0\0\0\0\0\0\0\x01\0\0\x0c\0\x01\0\0\x20\0\0\0\0\0\x04\x2d\0d\0";
        event(kind::QUERY, &[head, text.as_bytes()].concat())
    };
    let begin = query("BEGIN");
    let packed = [b"\x02\x01\0\0", &zstd::encode_all(&begin[..], 1).unwrap()[..]].concat();
    let events = [
        event(kind::GTID, &[&[1; 17][..], &[9, 0, 0, 0, 0, 0, 0, 0], &[2; 24]].concat()),
        event(kind::MARIADB_GTID, b"\x09\0\0\0\0\0\0\0\x01\0\0\0\x02\0\0\0\0\0\0\0\0\x02"),
        event(kind::PAYLOAD, &packed),
        event(kind::PAYLOAD, &[b"\x02\x03\xfc\xff\0\0", &begin[..]].concat()),
        query("ALTER TABLE t ADD n decimal(9,2) NOT NULL DEFAULT '1.50', CHANGE v `w` text"),
        query("alter table d.t add e enum('a','b') not null, add b bit(3) default 1, drop v"),
        query(
            "alter table t add s datetime(3) default '2024-01-31 10:00:00', add u int default -1",
        ),
        query("rename /* x */ table t to _t, `u` to t; -- y"),
        query("XA COMMIT X'61',X'',1"),
    ];
    fuzz(&events.map(|event| [event]), |[event]| read_event(&Event::parse(event)?));
}

#[test]
fn an_event_that_claims_gigabytes_takes_no_memory() {
    let mut inner = event(kind::COMMIT, b"");
    inner[9..13].fill(0xff);
    let payload = event(kind::PAYLOAD, &[b"\0", &inner[..]].concat());
    let error = read_event(&Event::parse(&payload).unwrap()).unwrap_err();
    assert!(error.to_string().contains("cut short"));
}
