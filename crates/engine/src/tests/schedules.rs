use std::sync::Arc;
use std::time::Duration;

use lakefeed_lake::ManualClock;

use super::{Fixture, lines};
use crate::{Command, Engine, Outcome, Run, Setup};

const HOUR: Duration = Duration::from_secs(3600);

const MODELS: [(&str, &str); 3] = [
    (
        "dws.hours",
        "/*---\ninterval: hour\nstart: 2026-10-22\n---*/\nselect $start as starts, $end as ends",
    ),
    (
        "dws.days",
        "/*---\ninterval: day\nstart: 2026-10-22\nschedule: '30 2 * * *'\n---*/\n\
         select cast($start as date) as day, count(*) as hours from dws.hours where starts >= $start and starts < $end",
    ),
    ("ads.total", "select sum(hours) as hours from dws.days"),
];

/// Runs a process while the clock moves on by `steps` of three hours.
async fn run(fixture: &Fixture, clock: &Arc<ManualClock>, steps: u32) {
    let engine =
        Engine::start(Setup { clock: clock.clone(), ..fixture.setup(None) }, Run::default())
            .await
            .unwrap();
    for step in 0..=steps {
        clock.advance(3 * HOUR * step.min(1));
        tokio::task::block_in_place(|| engine.control()?.settle_all()).unwrap();
    }
    engine.stop();
    assert_eq!(engine.wait().await.outcome, Outcome::Done);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_week_with_a_clock_change_and_a_day_of_downtime_covers_each_interval_once() {
    let fixture = Fixture::new("timezone: Europe/Berlin", &MODELS);
    let clock = Arc::new(ManualClock::new("2026-10-22T00:10:00+02:00".parse().unwrap()));
    // Clocks go back on the 25th, while it runs. It is down from the 26th to the 27th.
    run(&fixture, &clock, 34).await;
    clock.advance(24 * HOUR);
    run(&fixture, &clock, 16).await;

    let engine = Engine::open(fixture.setup(None)).await.unwrap();
    let days = (22..=28).map(|day| format!("2026-10-{day}|{}", if day == 25 { 25 } else { 24 }));
    assert_eq!(lines(&engine, "select * from dws.days", None).await, days.collect::<Vec<_>>());
    assert_eq!(lines(&engine, "select * from ads.total", None).await, ["169"]);
    let runs = "select model, state, count(*), count(distinct interval_start) from system.runs group by 1, 2";
    assert_eq!(lines(&engine, runs, None).await, ["dws.days|done|7|7", "dws.hours|done|174|174"]);
    let gaps = "select starts from dws.hours qualify ends <> lead(starts) over (order by starts)";
    assert_eq!(lines(&engine, gaps, None).await, [""; 0]);
    let early = "select * from system.runs where model = 'dws.days' and started_at < interval_end + interval '150 minutes'";
    assert_eq!(lines(&engine, early, None).await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn as_of_reads_a_table_as_it_was_at_the_end_of_each_interval() {
    let model = "/*---\ninterval: hour\nstart: 2026-01-01\nas_of: ref.price\n---*/\n\
                 select date_part('hour', $start) as hour, price from ref.price";
    let fixture = Fixture::new("name: prices", &[("dws.prices", model)]);
    let clock = Arc::new(ManualClock::new("2026-01-01T00:30:00Z".parse().unwrap()));
    let setup = || Setup { clock: clock.clone(), ..fixture.setup(None) };
    for query in [
        "create table ref.price as select 1 as price",
        "update ref.price set price = 2",
        "update ref.price set price = 3",
    ] {
        let report = crate::execute(setup(), Command::Sql { query: query.into(), at: None }).await;
        assert_eq!(report.outcome, Outcome::Done, "{report:?}");
        clock.advance(HOUR);
    }
    run(&fixture, &clock, 0).await;
    let engine = Engine::open(setup()).await.unwrap();
    assert_eq!(lines(&engine, "select * from dws.prices", None).await, ["0|1", "1|2", "2|3"]);
}
