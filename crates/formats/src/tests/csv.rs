use serde_json::json;

use super::check;

#[test]
fn spellings_of_one_table_agree() {
    let expected = ["id bigint, name varchar, price decimal(18,2)", "1|a b|1.50", "2|c|20.25"];
    for text in [
        "id,name,price\n1,a b,1.5\n2,c,20.25\n",
        "\u{feff}ID,Name,Price\r\n1,a b,1.5\r\n2,c,20.25",
        "id,name,price\r1,a b,1.5\r2,c,20.25\r",
        "id;name;price\n1;a b;1,5\n2;c;20,25\n",
        "sep=;\nid;name;price\n1;a b;1.5\n2;c;20.25\n",
        "id\tname\tprice\n1\ta b\t1.5\n2\tc\t20.25\n",
        "\"id\",\"name\",\"price\"\n\"1\",\"a b\",\"1.5\"\n\"2\",\"c\",\"20.25\"\n",
        "id, name, price\n1, \"a b\", 1.5\n2, c, 20.25\n",
        "Sales, 2024\n\nid,name,price\n1,a b,1.5\n,,\n\n2,c,20.25\n",
        "Sales,,,\n,,,\nid,name,price,\n1,a b,1.5,\n2,c,20.25,\n",
        "id,name,price\n1,a b,1.5\nid,name,price\n2,c,20.25\n\x1a",
    ] {
        check(json!({"format": "csv"}), &[text], &expected);
    }
}

#[test]
fn codes_and_markers_stay_text() {
    let text = "zip,phone,part,country,note,n\n10115,+49,12E3,NA,\"\",N/A\n01067,+1,1E5,DE,,2\n";
    check(
        json!({"format": "csv", "nulls": ["N/A"]}),
        &[text],
        &[
            "zip varchar, phone varchar, part varchar, country varchar, note varchar, n bigint",
            "10115|+49|12E3|NA||NULL",
            "01067|+1|1E5|DE|NULL|2",
        ],
    );
}

#[test]
fn each_file_is_mapped_by_its_own_header() {
    check(
        json!({"format": "csv"}),
        &["a,b,zip,later\n1,x,10115,\n", "later,zip,b,a\n2.5,01067,y,2\n3,1,z,oops\n"],
        &[
            "a bigint, b varchar, zip bigint, later varchar",
            "1|x|10115|NULL",
            "retype zip varchar",
            "retype later decimal(18,1)",
            "a bigint, b varchar, zip varchar, later decimal(18,1)",
            "2|y|01067|2.5",
            "#1 field `a`: expected bigint, found `oops`...",
        ],
    );
}

#[test]
fn a_stray_quote_or_delimiter_costs_only_its_row() {
    check(
        json!({"format": "csv"}),
        &[
            "a,b\n1,\"open\n2,\"two\nlines, \"\"quoted\"\"\"\n3,5\" disk\n4,x,y\n5\n6,\"never\n7,z\n",
        ],
        &[
            "a bigint, b varchar",
            "2|two\nlines, \"quoted\"",
            "3|5\" disk",
            "7|z",
            "#0 a field's opening quote is never closed",
            "#3 the row has 3 fields separated by ',', but the header has 2",
            "#4 the row has 1 fields...",
            "#5 a field's opening quote is never closed",
        ],
    );
}

#[test]
fn ambiguous_values_need_a_setting() {
    let text = "day,sum\n01/02/2024,\"1,234.50\"\n2024/2/1,\"1,234\"\n";
    let mut settings = json!({"format": "csv", "columns": {"day": "date", "sum": "decimal(9,2)"}});
    check(
        settings.clone(),
        &[text],
        &[
            "#0 field `day`: expected date, found `01/02/2024`; this date can be read in two ways...",
            "#1 field `sum`: expected decimal(9,2), found `1,234`; to read it as a number...",
        ],
    );
    (settings["date_format"], settings["decimal_comma"]) = (json!("%d/%m/%Y"), json!(false));
    check(
        settings,
        &[text],
        &["day date, sum decimal(9,2)", "2024-02-01|1234.50", "2024-02-01|1234.00"],
    );
}

#[test]
fn headers_may_be_missing_empty_or_repeated() {
    let settings = json!({"format": "csv", "header": false, "columns": {"id": "int"}});
    check(settings, &["1,x\n"], &["id int, column_2 varchar", "1|x"]);
    let grouped = ["a bigint, b bigint, c bigint, d bigint", "1|2|3|4"];
    check(json!({"format": "csv"}), &["left,,,right\na,b,c,d\n1,2,3,4\n"], &grouped);
    let expected = ["column_1 bigint, a bigint, a_2 bigint", "0|1|2"];
    check(json!({"format": "csv"}), &[",a,a\n0,1,2\n"], &expected);
}

#[test]
fn a_declared_date_takes_a_spreadsheets_serial_number() {
    let columns = json!({"day": "date", "at": "timestamp"});
    let text = "day,at\n45322,45322.4166666667\n20240131,45322\n19753,45322\n45322.5,45322\n";
    check(
        json!({"format": "csv", "columns": columns}),
        &[text],
        &[
            "day date, at timestamp",
            "2024-01-31|2024-01-31T10:00:00",
            "2024-01-31|2024-01-31T00:00:00",
            "#2 field `day`: expected date, found `19753`; say under `epochs`...",
            "#3 field `day`: expected date, found `45322.5`...",
        ],
    );
    check(
        json!({"format": "csv", "columns": columns, "epochs": {"day": "days", "at": "excel"}}),
        &["day;at\n19753;19753,5\n0;60\n"],
        &["day date, at timestamp", "2024-01-31|1954-01-29T12:00:00", "#1 field `at`..."],
    );
    check(json!({"columns": {"day": "date"}}), &[r#"{"day": 45322}"#], &["#0 field `day`..."]);
}
