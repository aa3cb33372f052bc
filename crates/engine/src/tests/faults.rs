use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use lakefeed_lake::{Clock, Location, ManualClock, SystemClock};
use lakefeed_testing::Faulty;

use super::Fixture;
use super::script::{MODELS, SETTINGS, Script};
use super::snapshots::assert_whole;
use crate::{Engine, Outcome, Report, Run, Setup};

async fn run_once(setup: Setup) -> Report {
    match Engine::start(setup, Run { once: true, ..Run::default() }).await {
        Ok(engine) => engine.wait().await,
        Err(error) => error.into(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failure_of_any_write_loses_nothing_and_doubles_nothing() {
    const LENGTH: usize = 4;
    let mut random = fastrand::Rng::with_seed(7);
    let mut failed_runs = 0;
    for from in 0.. {
        let (fixture, script) =
            (Fixture::new(SETTINGS, &MODELS[..2]), Script::new(random.u64(..), LENGTH));
        let failing = Faulty::over(fixture.location.store.clone());
        failing.writes_left.store(from, Ordering::SeqCst);
        failing.last_write_lands.store(random.bool(), Ordering::SeqCst);
        let location = Some(Location { store: failing.clone(), ..fixture.location.clone() });
        let report = run_once(Setup { location, ..fixture.setup(Some(script.clone())) }).await;
        let has_failed = failing.writes_left.load(Ordering::SeqCst) < 0;
        assert!(has_failed || report.outcome == Outcome::Done, "write {from}: {report:?}");
        failed_runs += usize::from(report.outcome == Outcome::Failed);

        let acknowledged = script.acknowledged.load(Ordering::SeqCst);
        if acknowledged > 0 {
            let engine = Engine::open(fixture.setup(None)).await.unwrap();
            assert!(Script::position(&engine.snapshot()) >= acknowledged, "write {from}");
            assert_whole(&engine, &script, engine.snapshot().number()).await;
        }

        // By then the failed writer's lease has run out.
        let clock = Arc::new(ManualClock::new(SystemClock.now() + Duration::from_secs(60)));
        let report = run_once(Setup { clock, ..fixture.setup(Some(script.clone())) }).await;
        assert_eq!(report.outcome, Outcome::Done, "after write {from}: {report:?}");
        let engine = Engine::open(fixture.setup(None)).await.unwrap();
        let head = engine.snapshot();
        assert_eq!((Script::position(&head), head.tail_bytes()), (LENGTH, 0));
        assert!(head.table(MODELS[1].0).is_some());
        assert_eq!(assert_whole(&engine, &script, head.number()).await, 0);
        engine.lake().verify_files(&[]).unwrap();
        if !has_failed {
            assert!(failed_runs > 3 * LENGTH, "the flush's writes are among those that were tried");
            break;
        }
    }
}
