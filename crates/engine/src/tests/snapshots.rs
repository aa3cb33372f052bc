use std::time::Duration;

use super::script::{MODELS, SETTINGS, Script, TABLES};
use super::{Fixture, lines};
use crate::stored::{STANDINGS, State};
use crate::{Command, Engine, Outcome, Run, Setup};

/// Requires that the tables are those of a whole transaction, and that each model equals its
/// query: here if it is current, and otherwise on the inputs that it records. Gives the number of
/// models that are behind.
pub async fn assert_whole(engine: &Engine, script: &Script, number: u64) -> usize {
    let snapshot = engine.lake().at(number).unwrap();
    let position = Script::position(&snapshot);
    for (index, table) in TABLES.iter().enumerate().filter(|_| position > 0) {
        let stored = lines(engine, &format!("select id, value from {table}"), Some(number)).await;
        assert_eq!(stored, script.lines(index, position), "{table} at {number}");
    }
    let mut behind = Vec::new();
    for (name, sql) in MODELS.iter().filter(|(name, _)| snapshot.table(name).is_some()) {
        if STANDINGS.get(&snapshot, name).unwrap().unwrap().state == State::Current {
            let stored = lines(engine, &format!("select * from {name}"), Some(number)).await;
            assert_eq!(stored, lines(engine, sql, Some(number)).await, "{name} at {number}");
        } else {
            behind.push((*name).to_owned());
        }
    }
    if !behind.is_empty() {
        for (name, verdict) in
            tokio::task::block_in_place(|| engine.verify_models(&behind, &snapshot)).unwrap()
        {
            assert_eq!(verdict.0, "equal", "{name} at {number}: {}", verdict.1);
        }
    }
    behind.len()
}

/// Plays a script in three processes, and gives how often a model was behind at a snapshot.
async fn play(seed: u64, patience: Duration) -> usize {
    let fixture = Fixture::new(SETTINGS, &MODELS);
    for (length, settles) in [(6, true), (16, false), (24, true)] {
        let script = Script::new(seed, length);
        let engine = Engine::start(
            Setup { patience, ..fixture.setup(Some(script.clone())) },
            Run::default(),
        )
        .await
        .unwrap();
        let control = engine.control().unwrap().clone();
        let has_all = move |pipeline: &mut crate::pipeline::Pipeline| {
            Ok((Script::position(&pipeline.world.head) == length).then_some(()))
        };
        engine
            .snapshots()
            .wait_for(|_| Script::position(&engine.snapshot()) + 3 >= length)
            .await
            .unwrap();
        assert_eq!(engine.execute(Command::Flush).await.outcome, Outcome::Done);
        tokio::task::block_in_place(|| {
            control
                .until(has_all)
                .and_then(|()| if settles { control.settle_all() } else { Ok(()) })
        })
        .unwrap();
        engine.stop();
        assert_eq!(engine.wait().await.outcome, Outcome::Done);
    }

    let (engine, script) =
        (Engine::open(fixture.setup(None)).await.unwrap(), Script::new(seed, 24));
    let (newest, mut behind) = (engine.snapshot(), 0);
    assert!(MODELS.iter().all(|(name, _)| newest.table(name).is_some()));
    for number in 0..newest.number() {
        behind += assert_whole(&engine, &script, number).await;
    }
    assert_eq!(assert_whole(&engine, &script, newest.number()).await, 0);
    behind
}

#[tokio::test(flavor = "multi_thread")]
async fn each_model_equals_its_query_at_every_snapshot() {
    assert_eq!(play(1, Duration::from_secs(3600)).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_model_that_is_left_behind_equals_its_query_where_it_stands() {
    assert!(play(2, Duration::ZERO).await > 0);
}
