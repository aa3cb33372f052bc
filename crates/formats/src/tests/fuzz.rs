//! Mutated records. Each becomes a valid row or is rejected, and leaves its neighbours alone.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use anyhow::{Result, bail};
use apache_avro::types::Value as Avro;
use arrow::array::StructArray;
use fastrand::Rng;
use lakefeed_project::Format;
use lakefeed_testing::fuzz;
use serde_json::{Map, Value, json};

use super::random::{agrees, object, stored};
use super::{describe, options};
use crate::{
    BinaryDecoder, Decoded, Decoder, Framing, Message, Output, RecordFile, TableDecoder, decoder,
};

const AVRO_SCHEMA: &str = r#"{"type": "record", "name": "R", "fields": [
    {"name": "id", "type": "long"},
    {"name": "note", "type": ["null", "string", "int"]},
    {"name": "price", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}},
    {"name": "day", "type": {"type": "int", "logicalType": "date"}},
    {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    {"name": "kind", "type": {"type": "enum", "name": "K", "symbols": ["A", "B"]}},
    {"name": "tags", "type": {"type": "map", "values": {"type": "array", "items": "boolean"}}},
    {"name": "next", "type": ["null", "R"]}]}"#;
const AVRO_RECORD: &[u8] =
    b"\x0e\x02\x04hi\x04\x04\xe2\x80\x01\x80\x80\x01\x02\x02\x02k\x04\x01\0\0\0\
    \x02\x02\0\x02\x01\0\0\0\0\0";

const PROTO_SCHEMA: &str = r#"syntax = "proto3";
    import "google/protobuf/struct.proto"; import "google/protobuf/timestamp.proto";
    import "google/protobuf/wrappers.proto"; import "google/type/date.proto";
    message Order {
        enum Kind { A = 0; B = 1; }
        message Line { sint32 count = 1; double price = 2; }
        int64 id = 1; string note = 2; Kind kind = 3; repeated sint32 sizes = 4;
        repeated Line lines = 5; map<string, int32> scores = 6;
        oneof contact { string mail = 7; Line phone = 8; }
        google.protobuf.Timestamp at = 9; google.protobuf.Int64Value wrapped = 10;
        google.protobuf.Struct extra = 11; google.type.Date day = 12; Order parent = 13;
    }"#;
const PROTO_RECORD: &[u8] = b"\x08\x07\x12\x02hi\x18\x01\x22\x02\x01\x02\
    \x2a\x0b\x08\x03\x11\0\0\0\0\0\0\xf8\x3f\x32\x05\x0a\x01k\x10\x09\x42\x02\x08\x01\
    \x4a\x04\x08\x01\x10\x02\x52\x02\x08\x05\x5a\x09\x0a\x07\x0a\x01a\x12\x02\x20\x01\
    \x62\x07\x08\xe8\x0f\x10\x02\x18\x1d\x6a\x02\x08\x01";

/// Checks that the rows are valid and can be shown, and fails with the first rejection.
fn outcome(decoded: &Decoded) -> Result<()> {
    describe(decoded);
    decoded.rejects.first().map_or(Ok(()), |reject| bail!("{}", reject.reason))
}

/// Reads a message between two good ones.
fn between(decoder: &mut dyn Decoder, good: &[u8], message: Message) -> Result<()> {
    let decoded = decoder.decode(&[good.into(), message, good.into()]).unwrap();
    assert!(decoded.rejects.iter().all(|it| it.message == 1), "{:?}", decoded.rejects);
    assert!(decoded.rows() >= 2);
    outcome(&decoded)
}

#[test]
fn fuzz_json_against_serde_json() {
    let mut random = Rng::with_seed(1);
    let samples = Vec::from_iter((0..20).map(|_| [object(&mut random, 1).to_string().into()]));
    let mut trained = TableDecoder::new("ods.t", &options(json!({})), None).unwrap();
    trained.json(&samples.iter().map(|[sample]: &[Vec<u8>; 1]| &sample[..]).collect::<Vec<_>>());
    fuzz(&samples, |[record]| {
        let decoded = trained.clone().json(&[record]);
        let expected = serde_json::from_slice::<Map<_, _>>(record).map(Value::Object);
        match (&decoded.outputs[..], decoded.rejects.first()) {
            ([.., (_, Output::Rows(records))], None) => {
                let found = stored(&StructArray::from(records.rows.clone()), 0);
                // It keeps as text the numbers that serde_json cannot hold.
                let expected = match expected {
                    Err(error) if error.to_string().contains("out of range") => return Ok(()),
                    other => other.unwrap(),
                };
                assert!(agrees(&found, &expected), "read as `{found}`");
            }
            (_, Some(reject)) => {
                assert!(expected.is_err() || !reject.reason.contains("invalid JSON"))
            }
            _ => assert_eq!(decoded.rows(), 0),
        }
        outcome(&decoded)
    });
}

#[test]
fn fuzz_json_and_csv_files() {
    let texts = [
        r#"[{"d": "2024-01-31T10:00:00.5+01:00", "n": -1.25e2, "m": {"k": [1]}}, {"x": [{"y": null}]}]"#,
        "{\"n\": \"12.50\", \"e\": 1700000000000, \"b\": \"AQI=\"}\r\n{\"t\": \"10:00:01\", \"x\": 0.1}\n",
        "sep=;\ntitle\nd;n;x;t\n31.01.2024;(1.234,50);\"é \"\"x\"\"\";10:00\n45322;1,5;007;\n",
        "\u{feff}d,n,e,x\n\"Jan 31, 2024\",17.00-,1,true\n2024/1/31 1:30 PM,1e3,2,\"a\nb\"\n",
    ];
    let columns = json!({"d": "timestamptz", "n": "decimal(12,2)", "e": "timestamp", "t": "time",
        "b": "binary", "m": "map(varchar, json)"});
    let settings = json!({"columns": columns, "epochs": {"e": "ms"}, "timezone": "Europe/Berlin"});
    let options = options(settings);
    fuzz(&texts.map(|text| [text.into()]), |[text]| {
        let is_json = matches!(text.first(), Some(b'[' | b'{'));
        let format = if is_json { Format::Json } else { Format::Csv };
        let (framing, header_bytes) = Framing::detect(format, text, &options);
        let body = &text[header_bytes..];
        framing.is_whole(&body[framing.split(body, false).consumed..]);
        let ranges = framing.split(body, true).records;
        let records: Vec<_> = ranges.into_iter().map(|range| &body[range]).collect();
        let mut table = TableDecoder::new("ods.t", &options, None).unwrap();
        let decoded = match &framing {
            Framing::Csv(dialect) => table.csv(dialect, &records),
            _ => table.json(&records),
        };
        assert!(decoded.rows() + decoded.rejects.len() <= records.len());
        outcome(&decoded)
    });
}

#[test]
fn fuzz_json_changes() {
    let debezium = r#"{"schema":{"fields":[{"field":"after","fields":[{"field":"id","type":"int32"},
        {"field":"p","name":"org.apache.kafka.connect.data.Decimal","parameters":{"scale":"2"}},
        {"field":"t","name":"io.debezium.time.MicroTimestamp"}]}]},"payload":{"before":{"id":1},
        "after":{"id":2,"p":"BOI=","t":1700000000000000},"source":{"table":"t"},"op":"u"}}"#;
    let canal = r#"{"data":[{"id":"1","v":"1.5","d":"2024-01-31 10:00:00"}],"old":[{"id":"2"}],
        "mysqlType":{"id":"int(11)","v":"decimal(5,2)","d":"datetime"},"pkNames":["id"],
        "table":"t","type":"UPDATE"}"#;
    let formats = ["debezium", "canal"].map(|format| options(json!({"format": format})));
    fuzz(&[[debezium.into(), canal.into(), br#"{"id":2}"#.into()]], |[debezium, canal, key]| {
        let read = |options, value: &[u8]| {
            let messages = [Some(value), None].map(|value| Message { key: Some(key), value });
            outcome(&decoder(options, None)?.decode(&messages)?)
        };
        read(&formats[0], debezium).and(read(&formats[1], canal))
    });
}

/// Serves a registry that knows one schema, with the id 1, and gives its URL.
fn registry(format: &str, schema: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let known = json!({"schemaType": format.to_uppercase(), "schema": schema}).to_string();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            for request in BufReader::new(&stream).lines().map_while(Result::ok) {
                let (status, body) = match request.strip_prefix("GET /schemas/ids/") {
                    Some("1 HTTP/1.1") => ("200 OK", known.as_str()),
                    Some(_) => ("404 Not Found", r#"{"error_code": 40403}"#),
                    None => continue,
                };
                let reply =
                    format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                (&stream).write_all(reply.as_bytes()).unwrap();
            }
        }
    });
    url
}

fn framed(format: &str, schema: &str, good: &[u8]) {
    let settings = json!({"format": format, "key": ["id"], "registry": registry(format, schema)});
    let options = options(settings);
    let mut decoder = BinaryDecoder::new(&options, None).unwrap();
    fuzz(&[[good.into()]], |[bytes]| {
        let tombstone = Message { key: Some(bytes), value: None };
        between(&mut decoder, good, tombstone).ok();
        between(&mut decoder, good, bytes[..].into())
    });
}

#[test]
fn fuzz_avro_messages() {
    framed("avro", AVRO_SCHEMA, &[b"\0\0\0\0\x01", AVRO_RECORD].concat());
}

#[test]
fn fuzz_protobuf_messages() {
    framed("protobuf", PROTO_SCHEMA, &[b"\0\0\0\0\x01\x02\0", PROTO_RECORD].concat());
}

#[test]
fn fuzz_avro_files() {
    let schema = apache_avro::Schema::parse_str(AVRO_SCHEMA).unwrap();
    let record: Avro = apache_avro::from_avro_datum(&schema, &mut &*AVRO_RECORD, None).unwrap();
    let samples = ["null", "deflate", "snappy"].map(|codec| {
        let writer = apache_avro::Writer::builder().schema(&schema).writer(Vec::new());
        let mut writer = writer.codec(codec.parse().unwrap()).marker([7; 16]).build();
        writer.extend([record.clone(), record.clone()]).unwrap();
        [writer.into_inner().unwrap()]
    });
    let options = options(json!({"format": "avro"}));
    fuzz(&samples, |[bytes]| {
        let mut file = RecordFile::open(&bytes[..], Format::Avro)?;
        let mut decoder = BinaryDecoder::new(&options, None)?;
        while let Some(block) = file.next_block()? {
            outcome(&decoder.decode_records(file.schema(), &block.records())?)?;
        }
        Ok(())
    });
}
