use serde_json::{Value, json};

use super::{assert_lines, check, describe, options};
use crate::{Message, decoder};

fn lines(messages: &[Value]) -> String {
    messages.iter().map(|message| format!("{message}\n")).collect()
}

fn change(table: &str, op: &str, before: Value, after: Value) -> Value {
    let source = json!({"query": "{\"table\":\"no\"}", "table": table});
    json!({"before": before, "after": after, "source": source, "op": op})
}

fn with_schema(fields: Value, after: Value) -> Value {
    let schema = json!({"fields": [{"field": "after", "type": "struct", "fields": fields}]});
    json!({"schema": schema, "payload": change("t", "c", json!(null), after)})
}

#[test]
fn debezium_updates_delete_the_old_row_only_if_the_key_moves() {
    let text = lines(&[
        change("t", "r", json!(null), json!({"ID": 1, "v": "a"})),
        change("t", "u", json!({"ID": 1}), json!({"ID": 1, "v": "__debezium_unavailable_value"})),
        change("t", "u", json!({"ID": 1}), json!({"ID": 2, "v": "b"})),
        json!({"ts_ms": 1}),
        change("t", "u", json!({"ID": 2}), json!({"ID": 3, "v": 7})),
        change("t", "d", json!({"ID": 2}), json!(null)),
        json!(null),
        change("other", "c", json!(null), json!({"ID": 9})),
        json!({"ID": 9}),
        change("t", "t", json!(null), json!(null)),
    ]);
    check(
        json!({"format": "debezium", "key": "id"}),
        &[&text],
        &[
            "id bigint, v varchar",
            "1|a",
            "1|UNCHANGED",
            "delete 1|NULL",
            "2|b",
            "delete 2|NULL",
            "truncate",
            "#4 field `v`: expected varchar, found the number `7`...",
            "#7 the change is for table `other`, but this source holds `t`...",
            "#8 it is no Debezium change, since it has no `op`",
        ],
    );
}

#[test]
fn debezium_logical_types_follow_the_schema() {
    let decimal = json!({"scale": "2", "connect.decimal.precision": "9"});
    let named = |field: &str, name: &str| json!({"field": field, "name": name});
    let fields = json!([
        {"field": "price", "name": "org.apache.kafka.connect.data.Decimal", "parameters": decimal},
        named("ratio", "io.debezium.data.VariableScaleDecimal"),
        named("day", "io.debezium.time.Date"),
        named("ms", "io.debezium.time.Timestamp"),
        named("us", "io.debezium.time.MicroTimestamp"),
        named("ns", "io.debezium.time.NanoTimestamp"),
        named("clock", "io.debezium.time.MicroTime"),
        named("at", "io.debezium.time.ZonedTimestamp"),
        {"field": "text", "type": "string"},
        {"field": "list", "type": "array", "items": {"type": "int16"}},
    ]);
    let after = json!({
        "price": "+x4=", "ratio": {"scale": 3, "value": "BQ=="}, "day": 19723, "ms": 1000,
        "us": 1000, "ns": 1000, "clock": 3_600_000_000u64, "at": "2024-01-01T01:00:00+01:00",
        "text": "2024-01-01", "list": [1],
    });
    check(
        json!({"format": "debezium", "timezone": "Asia/Tokyo"}),
        &[&lines(&[with_schema(fields, after)])],
        &[
            "price decimal(9,2), ratio decimal(18,3), day date, ms timestamp, us timestamp, ns timestamp, clock time, at timestamptz, text varchar, list int[]",
            "-12.50|0.005|2024-01-01|1970-01-01T00:00:01|1970-01-01T00:00:00.001|1970-01-01T00:00:00.000001|01:00:00|2024-01-01T00:00:00Z|2024-01-01|[1]",
        ],
    );
}

#[test]
fn a_schema_may_widen_a_column_but_not_change_its_kind() {
    let message =
        |kind: &str, value| with_schema(json!([{"field": "n", "type": kind}]), json!({"n": value}));
    let messages =
        [message("int32", json!(1)), message("int64", json!(2)), message("string", json!("3"))];
    check(
        json!({"format": "debezium"}),
        &[&lines(&messages)],
        &[
            "n int",
            "1",
            "n bigint",
            "2",
            "#2 field `n`: its type changed from bigint to varchar...",
        ],
    );
}

#[test]
fn without_a_schema_the_declared_types_say_how_to_read() {
    let columns =
        json!({"a": "decimal(9,2)", "b": "decimal(9,2)", "ms": "timestamp", "us": "timestamp"});
    let insert = |after| change("t", "c", json!(null), after);
    let text = lines(&[
        insert(json!({"a": "BOI=", "b": "1234", "ms": 1000, "us": 1000, "plain": 1000})),
        insert(json!({"a": "1234", "b": "0.5"})),
        insert(json!({"b": "oops"})),
        insert(json!({"ms": 1_700_000_000_000_000u64})),
    ]);
    check(
        json!({"format": "debezium", "columns": columns, "epochs": {"us": "us"}}),
        &[&text],
        &[
            "a decimal(9,2), b decimal(9,2), ms timestamp, us timestamp, plain bigint",
            "12.50|1234.00|1970-01-01T00:00:01|1970-01-01T00:00:00.001|1000",
            "-26588.24|0.50|NULL|NULL|NULL",
            "#2 field `b`: expected decimal(9,2), found the string `oops`",
            "#3 field `ms`: expected timestamp, found the number...",
        ],
    );
}

#[test]
fn one_stream_feeds_the_listed_tables() {
    let insert = |table, id| change(table, "c", json!(null), json!({"id": id}));
    let text =
        lines(&[insert("Users", 1), insert("log", 2), insert("shop_a", 3), insert("Users", 4)]);
    check(
        json!({"format": "debezium", "tables": {"users": {"columns": {"id": "int"}}, "shop_*": null}}),
        &[&text],
        &["ods.users:", "id int", "1", "4", "ods.shop_a:", "id bigint", "3"],
    );
}

fn decode_keyed(settings: Value, messages: &[(&str, Option<&str>)]) -> Vec<String> {
    let messages: Vec<_> = (messages.iter())
        .map(|(key, value)| Message { key: Some(key.as_bytes()), value: value.map(str::as_bytes) })
        .collect();
    describe(&decoder(&options(settings), None).unwrap().decode(&messages).unwrap())
}

#[test]
fn tombstones_delete_by_the_message_key() {
    let (insert, delete) = (r#"{"after":{"id":1},"op":"c"}"#, r#"{"before":{"id":1},"op":"d"}"#);
    let (key, wrapped) = (r#"{"id":1}"#, r#"{"schema":{},"payload":{"id":2}}"#);
    let messages = [(key, Some(insert)), (key, Some(delete)), (key, None), (wrapped, None)];
    let found = decode_keyed(json!({"format": "debezium"}), &messages);
    assert_lines(&found, &["key id", "id bigint", "1", "delete 1", "delete 2"]);

    let messages =
        [("a", Some(r#"{"id":"a"}"#)), ("a", None), (r#"{"id":"b"}"#, None), ("{}", None)];
    let found = decode_keyed(json!({"key": "id"}), &messages);
    assert_lines(
        &found,
        &["id varchar", "a", "delete a", "delete b", "#3 the message's key lacks `id`"],
    );
}

#[test]
fn canal_tells_a_null_old_value_from_an_absent_one() {
    let types = json!({"id": "bigint(20) unsigned", "v": "decimal(5,2)", "at": "datetime"});
    let message = |kind: &str, data, old, key: Value| json!({"data": data, "old": old, "type": kind, "table": "t", "mysqlType": types, "pkNames": key});
    let row = |id: &str, v: &str| json!({"id": id, "v": v, "at": "0000-00-00 00:00:00"});
    let messages = |key: Value| {
        lines(&[
            message(
                "UPDATE",
                json!([row("1", "1.5"), row("3", "2")]),
                json!([{"v": null}, {"id": "2"}]),
                key.clone(),
            ),
            message("INSERT", json!([row("4", "1"), row("5", "x")]), json!(null), key.clone()),
            json!({"isDdl": true, "type": "ALTER", "table": "t"}),
            message("DELETE", json!([row("3", "2")]), json!(null), key),
        ])
    };
    let header = "id decimal(20,0), v decimal(5,2), at timestamp";
    let rest = [
        "1|1.50|NULL",
        "delete 2|2.00|NULL",
        "3|2.00|NULL",
        "delete 3|2.00|NULL",
        "#1 field `v`: expected decimal(5,2), found `x`",
    ];
    let settings = json!({"format": "canal"});
    check(
        settings.clone(),
        &[&messages(json!(["id"]))],
        &[&["key id", header], &rest[..]].concat(),
    );
    check(
        settings,
        &[&messages(json!(null))],
        &[&[header, "delete 1|NULL|NULL"], &rest[..]].concat(),
    );
}
