use std::fs;
use std::time::Duration;

use lakefeed_project::{Keep, Model, Project, ProjectError, Rule, SourceSettings};

fn load(files: &[(&str, &str)], env: Option<&str>) -> Result<Project, ProjectError> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let project = Project::load(folder.path(), env)?;
    project.tests()?;
    Ok(project)
}

fn refusal(settings: &str) -> String {
    load(&[("lakefeed.yaml", settings)], None).unwrap_err().to_string()
}

const SHOP: &str = r#"
name: shop
upkeep: {file_size: 256MB, heavy_work: "01:00-06:00"}
sources:
  events:
    type: files
    path: data/*.jsonl
    key: [Event ID]
    keep: {latest_by: Updated At}
    columns: {price: "decimal(12,2)"}
    nulls: [NA, -999]
    partition_by: [day(event_time), "bucket(16, user_id)"]
    checks: [{not_null: price, on_fail: warn}]
  clicks: {type: http, key: id, keep: first}
  payments: {type: kafka, brokers: "localhost:9092", topic: payments, format: avro}
  shop:
    type: mysql
    url: ${SHOP_URL_FOR_TEST}
    tables:
      orders: {key: [id]}
      users:
"#;
const DOTENV: (&str, &str) = (".env", "SHOP_URL_FOR_TEST=mysql://root:hunter2@db/shop\n");

#[test]
fn settings_load_with_names_normalized_and_secrets_hidden() {
    let settings = load(&[("lakefeed.yaml", SHOP), DOTENV], None).unwrap().settings;
    let events = settings.table_options("events", "ods.events");
    assert_eq!(events.key, ["event_id"]);
    assert_eq!(events.keep, Keep::LatestBy("updated_at".into()));
    assert_eq!(settings.table_options("shop", "ods.orders").key, ["id"]);
    let SourceSettings::Mysql(shop) = &settings.sources["shop"] else { panic!("not mysql") };
    assert_eq!(shop.url.expose(), "mysql://root:hunter2@db/shop");
    assert!(!format!("{settings:?}").contains("hunter2"));
}

#[test]
fn an_overlay_merges_replaces_and_removes() {
    let prod = "flush: 5s\nsources:\n  events: {path: /data}\n  shop: null\n";
    let files = [("lakefeed.yaml", SHOP), ("lakefeed.prod.yaml", prod)];
    let settings = load(&files, Some("prod")).unwrap().settings;
    assert_eq!(settings.flush.0, Duration::from_secs(5));
    assert_eq!(Vec::from_iter(settings.sources.keys()), ["events", "clicks", "payments"]);
    let SourceSettings::Files(events) = &settings.sources["events"] else { panic!("not files") };
    assert_eq!((events.path.as_str(), events.table.key.len()), ("/data", 1));

    let files = [("lakefeed.yaml", SHOP), DOTENV, ("lakefeed.prod.yaml", "\nflsh: 5s")];
    let error = load(&files, Some("prod")).unwrap_err().to_string();
    assert!(error.starts_with("lakefeed.prod.yaml:2: "), "{error}");
}

#[test]
fn mistakes_name_their_line_and_cause() {
    let source = |rest: &str| format!("sources:\n  a:\n    type: http\n    {rest}\n");
    for (settings, line, cause) in [
        ("name: a\nsourcse: {}".to_owned(), 2, "nearest valid key is `sources`"),
        ("name: a\nflush: 60".to_owned(), 2, "not a length of time"),
        ("timezone: Mars/Base".to_owned(), 1, "not a time zone"),
        ("name: a\nlake: ${NOT_SET_ANYWHERE}".to_owned(), 2, "NOT_SET_ANYWHERE is not set"),
        ("sources:\n  a:\n    type: file".to_owned(), 3, "one of files, http, kafka"),
        ("sources:\n  a: {type: files}".to_owned(), 2, "`path` is missing"),
        (source("partiton_by: [a]"), 4, "nearest valid key is `partition_by`"),
        (source("keep: frist"), 4, "one of last, first"),
        (source("keep: first"), 4, "needs a `key`"),
        (source("schema: system"), 4, "reserved"),
        (source("nulls: [NULL]"), 4, "put it in quotes"),
        (source("columns:\n      a: int\n      b: varchr"), 6, "`varchr` is not a type"),
        (source("checks:\n      - unique: a\n      - null_rate: a"), 6, "needs `max`"),
        (source("checks: [{unique: a, not_null: b}]"), 4, "one rule an item"),
    ] {
        let error = refusal(&settings);
        assert!(error.starts_with(&format!("lakefeed.yaml:{line}: ")), "{error}");
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn errors_do_not_repeat_variables() {
    for files in [
        [("lakefeed.yaml", "flush: ${SHOP_URL_FOR_TEST}"), DOTENV],
        [("lakefeed.yaml", ""), (".env", "PASSWORD=hunter2 and more\n")],
    ] {
        let error = load(&files, None).unwrap_err().to_string();
        assert!(!error.contains("hunter2") && error.contains(":1: "), "{error}");
    }
}

#[test]
fn a_broken_model_leaves_the_others() {
    let good = "-- note\n/*---\nchecks:\n  - unique: [a, b]\n---*/\nselect 1";
    let files = [
        ("lakefeed.yaml", ""),
        ("models/dws/good.sql", good),
        ("models/dws/typo.sql", "\n/*---\ndescription: x\nchekcs: []\n---*/\nselect 1"),
        ("models/loose.sql", "select 1"),
    ];
    let project = load(&files, None).unwrap();
    let [model] = &project.models[..] else { panic!("expected one model") };
    assert_eq!(
        (model.name.as_str(), model.sql.as_str(), model.sql_line),
        ("dws.good", "select 1", 6)
    );
    assert_eq!(model.header.checks[0].rule, Rule::Unique(vec!["a".into(), "b".into()]));
    let places: Vec<_> = project.broken_models.iter().map(|m| m.error.place.to_string()).collect();
    assert_eq!(places, ["models/dws/typo.sql:4", "models/loose.sql"]);
}

#[test]
fn a_model_survives_being_stored() {
    let text = r#"/*---
interval: day
schedule: "0 2 * * *"
timeout: 90m
partition_by: ["bucket(4, a)"]
checks:
  - {accepted_values: a, values: [1, x], on_fail: quarantine}
  - {relationships: a, to: ods.b}
  - {null_rate: a, max: 0.5%}
  - {freshness: 10m}
  - {row_count_change: 30%, time: t, window: 1h, versus: 1d}
---*/ select 1"#;
    let model = Model::parse("a.b", "models/a/b.sql".as_ref(), text).unwrap();
    let stored = serde_json::to_string(&model).unwrap();
    assert_eq!(serde_json::from_str::<Model>(&stored).unwrap(), model);
}

#[test]
fn a_mistake_in_a_test_file_names_its_line() {
    let cases = "- model: a.b\n  expect: [{x: null}]\n- model: a.b\n  expected: []\n";
    let error = load(&[("lakefeed.yaml", ""), ("tests/b.yaml", cases)], None).unwrap_err();
    assert_eq!(error.place.to_string(), "tests/b.yaml:4");
}
