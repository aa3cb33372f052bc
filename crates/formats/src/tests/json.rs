use serde_json::json;

use super::{check, decode};

/// The type that one field gets from these values, when each list is a delivery of its own.
fn types(deliveries: &[&[&str]]) -> Vec<String> {
    let text = |values: &&[&str]| values.iter().map(|it| format!("{{\"v\":{it}}}\n")).collect();
    let texts: Vec<String> = deliveries.iter().map(text).collect();
    decode(json!({}), &texts.iter().map(String::as_str).collect::<Vec<_>>())
}

#[test]
fn numbers_keep_their_digits() {
    let huge = "123456789012345678901234567890123456789012";
    for (values, expected) in [
        (&["1", "9223372036854775807"][..], &["v bigint", "1", "9223372036854775807"][..]),
        (&["1", "2.5", "0.125"], &["v decimal(18,3)", "1.000", "2.500", "0.125"]),
        (&["18446744073709551615"], &["v decimal(38,0)", "18446744073709551615"]),
        (&["12345678901234567.89"], &["v decimal(38,2)", "12345678901234567.89"]),
        (&["1e-5", "2E2"], &["v decimal(18,5)", "0.00001", "200.00000"]),
        (
            &["2", "0.30000000000000004", "1e300"],
            &["v double", "2.0", "0.30000000000000004", "1e300"],
        ),
        (
            &["0.30000000000000004", "1.000000000000000001"],
            &["v decimal(38,18)", "0.300000000000000040", "1.000000000000000001"],
        ),
        (&["7", huge], &["v varchar", "7", huge]),
    ] {
        assert_eq!(types(&[values]), expected);
    }
}

#[test]
fn a_stored_column_widens_only_as_far_as_its_values_allow() {
    let found = types(&[&["100"], &["1.5"], &["0.1234567890123456"], &["9007199254740993"]]);
    let expected = [
        "v bigint",
        "100",
        "retype v decimal(18,1)",
        "v decimal(18,1)",
        "1.5",
        "retype v double",
        "v double",
        "0.1234567890123456",
        "#0 field `v`: expected double, found the number `9007199254740993`...",
    ];
    super::assert_lines(&found, &expected);
    let found = types(&[&["9007199254740993"], &["0.1234567890123456"]]);
    assert_eq!(found[2..], ["v decimal(38,16)", "0.1234567890123456"]);
}

#[test]
fn iso_texts_become_times_unless_one_is_not() {
    for (values, expected) in [
        (&[r#""2024-02-29""#][..], &["v date", "2024-02-29"][..]),
        (
            &[r#""2024-01-01""#, r#""2024-01-02 03:04:05.5""#],
            &["v timestamp", "2024-01-01T00:00:00", "2024-01-02T03:04:05.500"],
        ),
        (&[r#""2024-01-01T08:00:00+08:00""#], &["v timestamptz", "2024-01-01T00:00:00Z"]),
        (&[r#""2024-01-01""#, r#""soon""#], &["v varchar", "2024-01-01", "soon"]),
        (
            &[r#""2024-01-01T00:00:00.123456789Z""#],
            &["v varchar", "2024-01-01T00:00:00.123456789Z"],
        ),
        (&[r#""007""#], &["v varchar", "007"]),
    ] {
        assert_eq!(types(&[values]), expected);
    }
}

#[test]
fn a_value_of_another_type_is_rejected_and_teaches_nothing() {
    check(
        json!({}),
        &[r#"{"price":9.5}"#, "{\"new\":1,\"price\":\"9.5\"}\n{\"price\":2}"],
        &[
            "price decimal(18,1)",
            "9.5",
            "price decimal(18,1)",
            "2.0",
            "#0 field `price`: expected decimal(18,1), found the string `9.5`...",
        ],
    );
}

#[test]
fn a_bad_first_value_does_not_decide_the_type() {
    let found = types(&[&[r#""oops""#, "1", "2"]]);
    super::assert_lines(&found, &["v bigint", "1", "2", "#0 field `v`: expected bigint..."]);
}

#[test]
fn nulls_leave_a_field_untyped_and_empty_lists_stay_lists() {
    check(
        json!({}),
        &[
            r#"{"id":1,"a":null,"b":[]}"#,
            r#"{"b":[{"X y":null}]}"#,
            r#"{"id":2,"a":[1],"b":[{"X y":true},null]}"#,
        ],
        &[
            "id bigint, b varchar[]",
            "1|[]",
            "id bigint, b varchar[]",
            "NULL|[NULL]",
            "retype b struct(x_y boolean)[]",
            "id bigint, a bigint[], b struct(x_y boolean)[]",
            "2|[1]|[{x_y: true}, NULL]",
        ],
    );
}

#[test]
fn colliding_names_keep_their_columns_after_a_restart() {
    check(
        json!({}),
        &[r#"{"a b":1,"a_b":2}"#, r#"{"a_b":4,"A-B":5,"_ingested_at":6}"#],
        &[
            "a_b bigint, a_b_2 bigint",
            "1|2",
            "a_b bigint, a_b_2 bigint, a_b_3 bigint, _ingested_at_2 bigint",
            "NULL|4|5|6",
        ],
    );
}

#[test]
fn declared_types_convert_only_what_json_carries_as_text() {
    let columns = json!({
        "n": "int", "price": "decimal(5,2)", "at": "timestamp", "seen": "timestamptz",
        "raw": "json", "tags": "map(varchar, bigint)", "blob": "binary",
    });
    let lines = [
        r#"{"N":1.0,"price":"12.5","at":"2024-01-01T00:00:00Z","seen":1500,"raw":{"a": [1]},"tags":{"x":1},"blob":"AP8="}"#,
        r#"{"N":"1"}"#,
        r#"{"N":2147483648}"#,
        r#"{"price":1.005}"#,
        r#"{"price":1000}"#,
        r#"{"at":1700000000}"#,
        r#"{"tags":{"x":1,"x":2}}"#,
    ];
    check(
        json!({"columns": columns, "epochs": {"seen": "ms"}, "timezone": "Asia/Shanghai"}),
        &[&lines.join("\n")],
        &[
            "n int, price decimal(5,2), at timestamp, seen timestamptz, raw varchar, tags map(varchar, bigint), blob binary",
            r#"1|12.50|2024-01-01T08:00:00|1970-01-01T00:00:01.500Z|{"a": [1]}|{x: 1}|00ff"#,
            "#1 field `n`: expected int, found the string `1`",
            "#2 field `n`: expected int, found the number `2147483648`",
            "#3 field `price`: expected decimal(5,2), found the number `1.005`",
            "#4 field `price`: expected decimal(5,2), found the number `1000`",
            "#5 field `at`: expected timestamp, found the number `1700000000`; say under `epochs`...",
            "#6 field `tags`: a key appears twice",
        ],
    );
}

#[test]
fn arrays_and_pretty_printing_give_the_same_rows() {
    for text in [
        "{\"a\":\"]}\\\"\"}\r\n\r\n{\"a\":\"é\"}",
        "\u{feff}[{\"a\":\"]}\\\"\"}, {\"a\":\"\\u00e9\"}]",
        "[\n {\n  \"a\" : \"]}\\\"\"\n },\n {\"a\": \"é\"}\n]\n",
        "{\n \"a\": \"]}\\\"\"\n}\n{\n \"a\": \"é\"\n}\n",
        "{\"a\":\"]}\\\"\"}{\"a\":\"é\"}",
    ] {
        check(json!({}), &[text], &["a varchar", "]}\"", "é"]);
    }
}

#[test]
fn a_broken_line_costs_only_itself() {
    check(
        json!({}),
        &[
            "{\"a\":[\"cut\n{\"a\":[\"x\"]}\n{\"a\":[\"y\",}\n42\n{\"a\":[],\"a\":[]}\n{\"a\":[\"z\"]}",
        ],
        &[
            "a varchar[]",
            "[x]",
            "[z]",
            "#0 field `a`: invalid JSON...",
            "#2 field `a`: invalid JSON...",
            "#3 invalid JSON: expected an object at byte 0, found `42`",
            "#4 field `a`: the key appears twice",
        ],
    );
}

#[test]
fn a_bad_start_does_not_hide_the_layout() {
    for text in ["{bad\nworse\n{\"a\":1}", "// made\n// today\n[\n {\n\"a\": 1}\n]"] {
        check(json!({}), &[text], &["a bigint", "1", "#0 invalid JSON...", "#1 invalid JSON..."]);
    }
}

#[test]
fn nesting_and_width_are_limited() {
    let deep = format!("{{\"a\":{}1{}}}", "[".repeat(100_000), "]".repeat(100_000));
    check(json!({}), &[&deep], &["#0 field `a`: nested over 32 deep..."]);
    let members: Vec<_> = (0..3000).map(|number| format!("\"k{number}\":1")).collect();
    let wide = format!("{{{}}}", members.join(","));
    check(json!({}), &[&wide], &["#0 the table would have over 2000 fields..."]);
    check(json!({}), &[&format!("{{\"counts\":{wide}}}")], &["counts varchar", &wide]);
}

#[test]
fn chunks_agree_on_a_shape_that_changes_late() {
    let padding = "x".repeat(1000);
    let mut lines: Vec<_> =
        (0..6000).map(|id| format!(r#"{{"id":{id},"p":"{padding}"}}"#)).collect();
    lines[2500] = r#"{"id":2500,"late":true}"#.into();
    lines[2600] = r#"{"id":2600,"late":true}"#.into();
    lines[4500] = r#"{"id":4500,"late":"yes"}"#.into();
    lines[5999] = r#"{"id":0.5}"#.into();
    let found = decode(json!({}), &[&lines.join("\n")]);
    let headers: Vec<_> = found.iter().filter(|line| line.starts_with("id ")).collect();
    assert_eq!(headers, ["id decimal(18,1), p varchar, late boolean"; 3]);
    assert_eq!(found.len(), 6000 + headers.len());
    assert!(found[found.len() - 1].starts_with("#4500 field `late`: expected boolean"));
}
