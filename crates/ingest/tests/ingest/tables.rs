//! Lanes, keys and changes of columns.

use arrow::array::{Float64Array, Int32Array, StringArray};
use arrow::datatypes::DataType;
use lakefeed_sources::Scope;

use super::*;

fn staged(actions: impl IntoIterator<Item = Action>) -> Delivery {
    Delivery { checkpoint: None, ..delivery(actions) }
}

#[test]
fn staged_rows_appear_with_their_checkpoint_or_never() {
    let mut pipeline = Pipeline::new(json!({"key": "id"}));
    pipeline.ingest.push(0, delivery([rows(pairs(&[(1, 1)]))]));
    let first = pipeline.ingest.push(0, staged([rows(pairs(&[(1, 2), (2, 2)]))]));
    pipeline.ticks();
    assert_eq!(pipeline.pairs(), ["1|1"]);

    let second = pipeline.ingest.push(0, delivery([rows(pairs(&[(2, 3)]))]));
    assert_eq!(pipeline.ticks().finished, [first, second]);
    assert_eq!(pipeline.pairs(), ["1|2", "2|3"]);

    let void = pipeline.ingest.push(1, staged([Action::Truncate(Scope::Table)]));
    pipeline.send([rows(pairs(&[(3, 4)]))]);
    assert_eq!(pipeline.pairs(), ["1|2", "2|3"], "a staged table takes no other lane's rows");
    pipeline.ingest.close(1);
    assert_eq!(pipeline.ticks().abandoned, [void]);
    assert_eq!(pipeline.pairs(), ["1|2", "2|3", "3|4"]);
}

#[test]
fn nothing_new_commits_nothing() {
    let mut pipeline = Pipeline::new(json!({"key": "id"}));
    pipeline.send([rows(pairs(&[(1, 1)]))]);
    let before = pipeline.writer.head().number();
    pipeline.restart(json!({"key": "id"}));
    assert_eq!(pipeline.send([]).finished.len(), 1);
    assert_eq!(pipeline.writer.head().number(), before);
}

#[test]
fn a_changed_key_takes_its_unchanged_values_from_the_deleted_row() {
    let mut pipeline = Pipeline::new(json!({"key": "id"}));
    pipeline.send([rows(pairs(&[(1, 77)]))]);
    pipeline.send([rows(Records {
        deleted: Some(vec![true, false].into()),
        unchanged: vec![("v".into(), vec![false, true].into())],
        ..records([("id", integers([1, 2])), ("v", integers([None, None]))])
    })]);
    assert_eq!(pipeline.pairs(), ["2|77"]);
}

#[test]
fn a_new_key_setting_applies_to_the_stored_rows_and_keeps_their_origins() {
    let mut pipeline = Pipeline::new(json!({}));
    let file =
        |name: &str, content| Action::Rows { records: pairs(content), origin: Some(name.into()) };
    pipeline.send([file("a", &[(1, 1), (2, 1)]), file("b", &[(1, 2), (3, 2)])]);
    pipeline.restart(json!({"key": "id"}));
    pipeline.ticks();
    assert_eq!(pipeline.pairs(), ["1|2", "2|1", "3|2"]);
    pipeline.send([Action::Truncate(Scope::Origin("a".into()))]);
    assert_eq!(pipeline.pairs(), ["1|2", "3|2"]);
}

#[test]
fn a_key_is_forgotten_after_the_dedupe_window() {
    let mut pipeline = Pipeline::new(json!({"key": "id", "keep": "first", "dedupe_window": "1h"}));
    pipeline.send([rows(pairs(&[(1, 1)]))]);
    pipeline.now += TimeDelta::minutes(50);
    assert_eq!(pipeline.send([rows(pairs(&[(1, 2), (2, 2)]))]).counts[TABLE].repeats, 1);
    pipeline.now += TimeDelta::minutes(20);
    pipeline.send([rows(pairs(&[(1, 3), (2, 3)]))]);
    assert_eq!(pipeline.pairs(), ["1|1", "1|3", "2|2"]);
}

#[test]
fn each_change_of_columns_is_a_version() {
    let mut pipeline = Pipeline::new(json!({}));
    pipeline.send([rows(records([("id", Arc::new(Int32Array::from(vec![1])))]))]);
    let ids = pipeline.ids();
    pipeline.send([rows(pairs(&[(1 << 40, 5)]))]);
    assert!(ids.minus(&pipeline.ids()).is_empty(), "widening rewrites no row");
    pipeline.send([Action::RenameColumn { from: "v".into(), to: "w".into() }]);
    pipeline.send([Action::RetypeColumn { name: "w".into(), to: DataType::Decimal128(9, 1) }]);
    pipeline.send([Action::AddColumnWithValue { name: "c".into(), value: integers([9]) }]);
    assert_eq!(pipeline.select(TABLE, &["id", "w", "c"]), ["1099511627776|5.0|9", "1||9"]);
    pipeline.send([Action::DropColumn { name: "w".into() }]);
    let columns = ["version", "column_name", "change", "before", "after"];
    let expected = [
        "1|id|added||int",
        "2|id|widened|int|bigint",
        "2|v|added||bigint",
        "3|w|renamed|v|w",
        "4|w|retyped|bigint|decimal(9,1)",
        "5|c|added||bigint",
        "6|w|dropped|decimal(9,1)|",
    ];
    assert_eq!(pipeline.select("system.schema_changes", &columns), expected);
}

#[test]
fn a_declared_type_converts_the_stored_values_unless_one_would_change() {
    let mut pipeline = Pipeline::new(json!({}));
    pipeline.send([rows(records([("price", Arc::new(Float64Array::from(vec![1.25])))]))]);
    pipeline.restart(json!({"columns": {"price": "decimal(9,1)"}}));
    let error = format!("{:#}", pipeline.try_ticks().unwrap_err());
    assert!(error.contains("price is declared decimal(9,1)"), "{error}");
    pipeline.restart(json!({"columns": {"price": "decimal(9,3)"}}));
    pipeline.ticks();
    assert_eq!(pipeline.select(TABLE, &["price"]), ["1.250"]);
}

#[test]
fn a_scope_by_value_leaves_the_other_rows() {
    let mut pipeline = Pipeline::new(json!({}));
    let shards = Arc::new(StringArray::from(vec!["a", "b", "a"]));
    pipeline.send([rows(records([("id", integers([1, 2, 3])), ("shard", shards)]))]);
    pipeline.send([Action::Truncate(Scope::Where { column: "shard".into(), value: "a".into() })]);
    assert_eq!(pipeline.select(TABLE, &["id"]), ["2"]);
}

#[test]
fn ignored_deletes_leave_the_rows() {
    for key in [json!(["id"]), json!([])] {
        let mut pipeline = Pipeline::new(json!({"key": key, "ignore_deletes": true}));
        pipeline.send([rows(pairs(&[(1, 1)])), deletes(pairs(&[(1, 1)]))]);
        assert_eq!(pipeline.pairs(), ["1|1"]);
    }
}
