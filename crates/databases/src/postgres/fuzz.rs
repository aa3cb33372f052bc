//! Mutated messages of the log, of a copy and of a query.

use std::io::Cursor;
use std::sync::Arc;

use anyhow::{Result, bail};
use arrow::datatypes::DataType;
use futures::FutureExt;
use lakefeed_testing::{Case, fuzz};

use super::catalog::Types;
use super::pgoutput::{Plan, Relation};
use super::snapshot::read_row;
use super::types::{Binary, column};
use super::wire::{Connection, Fields};
use crate::column::ColumnBuilder;
use crate::rows::Rows;
use crate::table::Shape;

/// A type's OID and modifier, and a value as the log and as a copy carry it.
const COLUMNS: [(u32, i32, &str, &[u8]); 13] = [
    (16, -1, "t", b"\x01"),
    (21, -1, "-32768", b"\x80\0"),
    (20, -1, "9007199254740993", b"\0\x20\0\0\0\0\0\x01"),
    (700, -1, "1.5e-7", b"\x3f\xc0\0\0"),
    (1700, (12 << 16) + 6, "-12345.67", b"\0\x03\0\x01\x40\0\0\x02\0\x01\x09\x29\x1a\x2c"),
    (1700, (38 << 16) + 4, "10000", b"\0\x01\0\x01\0\0\0\0\0\x01"),
    (1082, -1, "0044-03-15 BC", b"\0\0\x22\x5c"),
    (1083, -1, "10:00:00.25", b"\0\0\0\x08\x61\xc4\x68\0"),
    (1184, -1, "2024-01-31 10:00:00.5+00", b"\0\x02\xb3\x39\xe1\x5f\xe8\0"),
    (17, -1, r"\x00ff", b"\0\xff"),
    (2950, -1, "61616161-6161-6161-6161-616161616161", b"aaaaaaaaaaaaaaaa"),
    (3802, -1, "{}", b"\x01{}"),
    (25, -1, "é", b"\xc3\xa9"),
];

fn sized(value: &[u8]) -> Vec<u8> {
    [&(value.len() as u32).to_be_bytes(), value].concat()
}

/// A table of an integer key and one more column, and each kind of change to it.
fn changes((oid, modifier, text, _): (u32, i32, &str, &[u8])) -> [Case<2>; 4] {
    let key = b"public\0t\0d\0\x02\x01id\0\0\0\0\x17\xff\xff\xff\xff\0v\0";
    let relation = [&key[..], &oid.to_be_bytes(), &modifier.to_be_bytes()].concat();
    let row = [&b"\0\x02t\0\0\0\x017t"[..], &sized(text.as_bytes())].concat();
    let changes = [
        [b"IN", &row[..]].concat(),
        [b"UO", &row[..], b"N\0\x02t\0\0\0\x018u"].concat(),
        [b"UK\0\x02t\0\0\0\x016nN", &row[..]].concat(),
        [b"DO", &row[..]].concat(),
    ];
    changes.map(|change| [relation.clone(), change])
}

fn read_change([relation, change]: &Case<2>) -> Result<()> {
    let relation = Relation::read(Fields(relation))?;
    let shape = Arc::new(relation.shape(&Types::default(), &Shape::default()));
    let (mut rows, mut change) = (Rows::new(shape.clone()), Fields(change));
    Plan::new(&relation, shape).apply(change.u8()?, change, &mut rows)?;
    rows.finish_checked()
}

#[test]
fn fuzz_pgoutput() {
    fuzz(COLUMNS.map(changes).as_flattened(), read_change);
}

fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

/// The answer to a query, and then a copy.
async fn read_session(bytes: Vec<u8>) -> Result<()> {
    let mut connection =
        Connection::over(Box::new(tokio::io::join(Cursor::new(bytes), tokio::io::sink())));
    connection.query("").await?;
    let columns = COLUMNS.map(|(oid, modifier, ..)| column(oid.to_string(), oid, modifier, None));
    let formats = columns.each_ref().map(Binary::of);
    let mut rows = Rows::new(Arc::new(Shape { columns: columns.into(), key: Vec::new() }));
    while let (b'd', row) = connection.incoming.message().await? {
        if read_row(row, &formats, &mut rows)? {
            rows.end_insert();
        }
    }
    rows.finish_checked()?;
    match connection.incoming.message().await {
        Err(error) if error.to_string() == "no. why" => Ok(()),
        other => other.and_then(|_| bail!("the error is missing")),
    }
}

#[test]
fn fuzz_postgres_client() {
    let values = COLUMNS.map(|(.., value)| sized(value)).concat();
    let session = [
        message(b'D', b"\0\x02\0\0\0\x01a\xff\xff\xff\xff"),
        message(b'Z', b"I"),
        message(b'd', &[&[0, COLUMNS.len() as u8], &values[..]].concat()),
        message(b'd', b"\xff\xff"),
        message(b'c', b""),
        message(b'E', b"C42501\0Mno\0Dwhy.\0\0"),
    ];
    fuzz(&[[session.concat()]], |[bytes]| read_session(bytes.clone()).now_or_never().unwrap());
}

#[test]
fn what_fuzzing_found_is_refused() {
    let refusal = |case: &Case<2>| format!("{:#}", read_change(case).unwrap_err());
    let [too_long, ..] = changes((1700, (3 << 16) + 4, "1000", b""));
    assert!(refusal(&too_long).contains("too large"));
    let mut twins = changes(COLUMNS[0])[0].clone();
    let name = twins[0].iter().position(|byte| *byte == b'v').unwrap();
    twins[0].splice(name..=name, *b"id");
    assert!(refusal(&twins).contains("two columns of one name"));

    let unbounded = column("v".into(), 1700, i32::MIN, None);
    assert_eq!(unbounded.data_type, DataType::Utf8);
    let mut decimals = ColumnBuilder::new(&DataType::Decimal128(38, 0));
    let huge = b"\0\x01\x7f\xff\0\0\0\0\x27\x0f";
    Binary::Numeric { scale: 0 }.read(huge, &mut decimals).unwrap();
    assert!(decimals.finish().is_err());
}
