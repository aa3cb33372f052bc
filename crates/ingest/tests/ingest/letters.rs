//! Dead letters and their replay.

use lakefeed_ingest::stored_letters;
use lakefeed_sources::{DeadLetter, Scope};

use super::*;

/// A record `id,v` that could not be read.
pub fn letter(id: i64, v: i64, rows_before: usize) -> DeadLetter {
    let raw = format!("{id},{v}");
    let (reason, field) = ("it is text".into(), Some("v".into()));
    DeadLetter {
        position: raw.clone(),
        raw: raw.into(),
        reason,
        field,
        rows_before,
        ..DeadLetter::default()
    }
}

impl Pipeline {
    pub fn send_with(&mut self, good: &[(i64, i64)], dead_letters: Vec<DeadLetter>) {
        self.ingest.push(0, Delivery { dead_letters, ..delivery([rows(pairs(good))]) });
        self.ticks();
    }

    /// Replays as a source would that can now read the values which `is_mended`.
    pub fn replay(&mut self, is_mended: impl Fn(i64) -> bool) {
        for group in stored_letters(&self.writer.head(), "events").unwrap() {
            let (mut good, mut dead_letters) = (Vec::new(), Vec::new());
            for old in &group.letters {
                let (id, v) = str::from_utf8(&old.raw).unwrap().split_once(',').unwrap();
                let (id, v) = (id.parse().unwrap(), v.parse().unwrap());
                match is_mended(v) {
                    true => good.push((id, v)),
                    false => dead_letters.push(letter(id, v, good.len())),
                }
            }
            self.ingest
                .push_replay(group, Delivery { dead_letters, ..delivery([rows(pairs(&good))]) });
        }
        self.ticks();
    }

    fn letters(&self) -> Vec<String> {
        self.select("system.dead_letters", &["raw"])
    }
}

#[test]
fn replays_in_any_order_give_what_a_clean_run_gives() {
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut clean, mut mended) =
            (Pipeline::new(json!({"key": "id"})), Pipeline::new(json!({"key": "id"})));
        let mut values = 0..;
        for _ in 0..8 {
            let all: Vec<_> = (0..8).map(|_| (random.i64(0..20), values.next().unwrap())).collect();
            let (mut good, mut bad) = (Vec::new(), Vec::new());
            for (id, v) in all.iter().copied() {
                if random.bool() { good.push((id, v)) } else { bad.push(letter(id, v, good.len())) }
            }
            clean.send([rows(pairs(&all))]);
            mended.send_with(&good, bad);
            let deleted = pairs(&[(random.i64(0..20), 0)]);
            clean.send([deletes(deleted.clone())]);
            mended.send([deletes(deleted)]);
        }
        mended.replay(|v| v % 3 == 1);
        mended.replay(|_| true);
        mended.replay(|_| true);
        assert_eq!(mended.pairs(), clean.pairs(), "seed {seed}");
        assert!(mended.letters().is_empty());
    }
}

#[test]
fn a_row_without_its_key_is_a_dead_letter() {
    let mut pipeline = Pipeline::new(json!({"key": "id"}));
    pipeline.send([rows(records([("id", integers([Some(1), None])), ("v", integers([5, 6]))]))]);
    assert_eq!(pipeline.pairs(), ["1|5"]);
    let letters = pipeline.select("system.dead_letters", &["source", "reason", "raw"]);
    assert_eq!(letters, [r#"events|the key `id` is missing or NULL|{"v":6}"#]);
}

#[test]
fn replacing_an_origin_voids_its_letters_alone() {
    let mut pipeline = Pipeline::new(json!({}));
    let from = |origin: &str, id| DeadLetter { origin: Some(origin.into()), ..letter(id, 0, 0) };
    pipeline.send_with(&[(1, 1)], vec![from("a", 2), from("b", 3)]);
    pipeline.send([Action::BeginReplace(Scope::Origin("a".into())), Action::EndReplace]);
    assert_eq!(pipeline.letters(), ["3,0"]);
}

#[test]
fn bytes_that_are_no_text_come_back_as_they_were() {
    let mut pipeline = Pipeline::new(json!({}));
    pipeline.send_with(&[], vec![DeadLetter { raw: vec![0, 0xff, 7].into(), ..letter(0, 0, 0) }]);
    let mut groups = stored_letters(&pipeline.writer.head(), "events").unwrap();
    assert_eq!(groups[0].letters[0].raw[..], [0, 0xff, 7]);
    pipeline.ingest.discard_letters(groups.remove(0));
    pipeline.ticks();
    assert!(pipeline.letters().is_empty());
}
