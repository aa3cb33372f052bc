//! What holds a table's dependants, and what releases them.

use super::letters::letter;
use super::*;

fn good(count: i64) -> Vec<(i64, i64)> {
    (0..count).map(|id| (id, id)).collect()
}

fn healthy(options: Value) -> Pipeline {
    let mut pipeline = Pipeline::new(options);
    pipeline.read_by_a_model(&["v"]);
    pipeline.send([rows(pairs(&good(500)))]);
    pipeline
}

fn renamed(count: i64) -> Action {
    rows(records([("id", integers(0..count)), ("value", integers(0..count))]))
}

#[test]
fn a_jump_in_rejects_holds_until_they_are_replayed() {
    let mut pipeline = healthy(json!({}));
    pipeline.send_with(&good(3), (0..8).map(|id| letter(id, 1000 + id, 3)).collect());
    let hold = pipeline.hold().unwrap();
    assert!(hold.contains("the first is at 0,1000, in the field `v`: it is text"), "{hold}");
    pipeline.replay(|_| false);
    assert!(pipeline.hold().is_some());
    pipeline.replay(|_| true);
    assert_eq!(pipeline.hold(), None);
}

#[test]
fn strays_and_a_steady_share_of_rejects_hold_nothing() {
    for every in [5, 20, 100] {
        let mut pipeline = Pipeline::new(json!({}));
        for _ in 0..10 {
            pipeline
                .send_with(&good(500), (1..500 / every).map(|n| letter(0, 0, n * every)).collect());
        }
        assert_eq!(pipeline.hold(), None, "one in {every}");
    }
}

#[test]
fn a_rename_holds_until_the_models_read_both_names() {
    let mut pipeline = healthy(json!({}));
    pipeline.send([renamed(1)]);
    pipeline.send([rows(pairs(&good(200)))]);
    assert_eq!(pipeline.hold(), None, "one record is a stray");
    for _ in 0..5 {
        pipeline.send([renamed(1)]);
    }
    let hold = pipeline.hold().unwrap();
    assert!(hold.contains("`v` of ods.events") && hold.contains("renamed to `value`"), "{hold}");
    pipeline.read_by_a_model(&["v", "value"]);
    assert_eq!(pipeline.ticks().holds[TABLE], None);
    pipeline.send([renamed(50)]);
    assert_eq!(pipeline.hold(), None);
}

#[test]
fn a_missing_column_matters_only_if_a_model_reads_it() {
    let without_v = || rows(records([("id", integers(0..50))]));
    let mut pipeline = healthy(json!({}));
    pipeline.send([without_v()]);
    assert!(pipeline.hold().unwrap().contains("has gone missing"));
    pipeline.ingest.accept(TABLE);
    pipeline.send([without_v()]);
    assert_eq!(pipeline.hold(), None);

    let mut unread = healthy(json!({}));
    unread.read_by_a_model(&["id"]);
    unread.send([without_v()]);
    let mut unguarded = healthy(json!({"drift_guard": false}));
    unguarded.send([without_v()]);
    assert_eq!((unread.hold(), unguarded.hold()), (None, None));
}

#[test]
fn on_schema_change_hold_waits_for_accept_while_rows_land() {
    let mut pipeline = healthy(json!({"on_schema_change": "hold"}));
    assert_eq!(pipeline.hold(), None);
    pipeline.send([rows(records([
        ("id", integers([1])),
        ("v", integers([1])),
        ("w", integers([1])),
    ]))]);
    assert!(pipeline.hold().unwrap().contains("w added"));
    assert_eq!(pipeline.pairs().len(), 501);
    pipeline.ingest.accept(TABLE);
    pipeline.ticks();
    assert_eq!(pipeline.hold(), None);
}
