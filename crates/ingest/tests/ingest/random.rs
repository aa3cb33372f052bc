//! Random changes, cut into deliveries and ticks at random, against a plain model.

use std::collections::HashMap;

use lakefeed_sources::Scope;

use super::*;

#[derive(Clone, Copy, Debug)]
struct Event {
    id: Option<i64>,
    version: Option<i64>,
    value: i64,
    deletes: bool,
    unchanged: bool,
}

#[derive(Default)]
struct Model {
    rows: HashMap<i64, (Option<i64>, i64)>,
    deleted_at: HashMap<i64, Option<i64>>,
    rejected: usize,
}

impl Model {
    fn apply(&mut self, keep: &str, event: Event) {
        let Some(id) = event.id else { return self.rejected += 1 };
        let stored = self.rows.get(&id).copied();
        let bar = stored.map(|(version, _)| version).or(self.deleted_at.get(&id).copied());
        let wins = match keep {
            "last" => true,
            "first" => event.deletes || stored.is_none(),
            _ => event.version >= bar.flatten() || event.deletes && event.version.is_none(),
        };
        match stored {
            _ if !wins => {}
            _ if event.deletes => {
                self.rows.remove(&id);
                self.deleted_at.insert(id, event.version.or(bar.flatten()));
            }
            None if event.unchanged => self.rejected += 1,
            _ => {
                let value = stored.filter(|_| event.unchanged).map_or(event.value, |(_, old)| old);
                self.rows.insert(id, (event.version, value));
            }
        }
    }

    fn sorted(&self) -> Vec<String> {
        let text = |(id, (version, value)): (&i64, &(Option<i64>, i64))| {
            format!("{id}|{}|{value}", version.map(|v| v.to_string()).unwrap_or_default())
        };
        let mut rows: Vec<_> = self.rows.iter().map(text).collect();
        rows.sort();
        rows
    }
}

fn as_rows(events: &[Event]) -> Action {
    let columns = [
        ("id", integers(events.iter().map(|event| event.id))),
        ("version", integers(events.iter().map(|event| event.version))),
        ("v", integers(events.iter().map(|event| (!event.unchanged).then_some(event.value)))),
    ];
    rows(Records {
        deleted: Some(events.iter().map(|event| event.deletes).collect()),
        unchanged: vec![("v".into(), events.iter().map(|event| event.unchanged).collect())],
        ..records(columns)
    })
}

#[test]
fn keyed_tables_follow_their_rule() {
    for seed in 0..45 {
        let mut random = fastrand::Rng::with_seed(seed);
        let keep = ["last", "first", "latest"][seed as usize % 3];
        let rule = if keep == "latest" { json!({"latest_by": "version"}) } else { json!(keep) };
        let options = json!({"key": "id", "keep": rule});
        let (mut pipeline, mut model) = (Pipeline::new(options.clone()), Model::default());
        let mut after_delete = false;
        for tick in 0..12 {
            for _ in 0..random.usize(1..5) {
                let count = if random.u8(..40) == 0 { 2500 } else { random.usize(1..25) };
                let events = (0..count).map(|_| {
                    let deletes = random.u8(..5) == 0;
                    // Right after a delete it would mean a change of key.
                    let unchanged = !deletes && !after_delete && random.u8(..6) == 0;
                    after_delete = deletes;
                    let id = (random.u8(..30) > 0).then(|| random.i64(0..30));
                    let version = (random.u8(..8) > 0).then(|| tick + random.i64(0..6));
                    Event { id, version, value: random.i64(0..1000), deletes, unchanged }
                });
                let events: Vec<_> = events.collect();
                events.iter().for_each(|event| model.apply(keep, *event));
                pipeline.ingest.push(0, delivery([as_rows(&events)]));
            }
            pipeline.ticks();
            let found = pipeline.select(TABLE, &["id", "version", "v"]);
            assert_eq!(found, model.sorted(), "seed {seed}, tick {tick}");
            match random.u8(..6) {
                0 => drop(pipeline.writer.flush().unwrap()),
                1 => pipeline.restart(options.clone()),
                _ => {}
            }
        }
        assert_eq!(pipeline.select("system.dead_letters", &["source"]).len(), model.rejected);
    }
}

#[test]
fn a_delete_without_a_key_removes_one_equal_row() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pipeline = Pipeline::new(json!({}));
        let mut model: Vec<String> = Vec::new();
        for _ in 0..10 {
            let count = random.usize(1..30);
            let values: Vec<_> =
                (0..count).map(|_| Some(random.i64(0..4)).filter(|v| *v > 0)).collect();
            let deleted: Vec<_> = (0..count).map(|_| random.u8(..5) < 2).collect();
            for (value, deletes) in values.iter().zip(&deleted) {
                let text = value.map(|value| value.to_string()).unwrap_or_default();
                match model.iter().position(|row| *row == text) {
                    _ if !deletes => model.push(text),
                    Some(equal) => drop(model.remove(equal)),
                    None => {}
                }
            }
            let records = records([("v", integers(values))]);
            pipeline.send([rows(Records { deleted: Some(deleted.into()), ..records })]);
            model.sort();
            assert_eq!(pipeline.select(TABLE, &["v"]), model, "seed {seed}");
        }
    }
}

#[test]
fn a_replaced_origin_changes_only_the_rows_that_differ() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let is_keyed = seed % 2 == 0;
        let mut pipeline = Pipeline::new(if is_keyed { json!({"key": "id"}) } else { json!({}) });
        let mut files = HashMap::<i64, Vec<(i64, i64)>>::new();
        for _ in 0..15 {
            let file = random.i64(0..3);
            let mut content: Vec<_> = (0..random.usize(1..20))
                .map(|_| (file * 100 + random.i64(0..9), random.i64(0..2)))
                .collect();
            if is_keyed {
                content.sort();
                content.dedup_by_key(|(id, _)| *id);
            }
            let origin = format!("{file}.csv");
            let parts = content
                .chunks(4)
                .map(|part| Action::Rows { records: pairs(part), origin: Some(origin.clone()) });
            let begin = Action::BeginReplace(Scope::Origin(origin.clone()));
            let tick = pipeline.send([begin].into_iter().chain(parts).chain([Action::EndReplace]));

            let mut gone = files.insert(file, content.clone()).unwrap_or_default();
            content.retain(|row| {
                gone.iter().position(|old| old == row).map(|at| gone.remove(at)).is_none()
            });
            let counts = tick.counts[TABLE];
            assert_eq!((counts.added, counts.removed), (content.len() as u64, gone.len() as u64));
            let mut expected: Vec<_> =
                files.values().flatten().map(|(id, v)| format!("{id}|{v}")).collect();
            expected.sort();
            assert_eq!(pipeline.pairs(), expected, "seed {seed}");
        }
    }
}
