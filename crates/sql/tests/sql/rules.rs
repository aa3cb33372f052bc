//! Models against fresh runs of their queries, under random changes.

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::generator::Generator;
use crate::world::{Live, TABLES, World};

/// Changes the inputs `rounds` times, with flushes and restarts, and checks each model each time.
fn follow(
    world: &mut World,
    models: &mut Vec<Live>,
    rounds: usize,
    mut check: impl FnMut(&mut Live, &World) -> Result<()>,
) -> Vec<String> {
    let mut failures = Vec::new();
    for round in 0..rounds {
        world.change_some().unwrap();
        models.retain_mut(|model| {
            let checked = check(model, world);
            checked.map_err(|error| failures.push(format!("round {round}: {error:#}"))).is_ok()
        });
        match world.rng.u8(..8) {
            0 => world.flush().unwrap(),
            1 => {
                world.reopen().unwrap();
                models.iter_mut().for_each(|model| model.restart(world).unwrap());
            }
            _ => {}
        }
    }
    failures
}

#[test]
fn every_rule_equals_a_fresh_run() -> Result<()> {
    let mut world = World::new(1)?;
    TABLES.iter().try_for_each(|name| world.change(name, 8, 0.0))?;
    let queries = include_str!("rules.sql").lines().filter(|line| !line.starts_with("--"));
    let (mut models, mut failures): (Vec<_>, Vec<_>) = queries
        .map(|sql| {
            let live = world.add_model(sql, &[])?;
            ensure!(live.model.is_incremental(), "{sql}\n{}", live.model.explain());
            Ok(live)
        })
        .map(|added| added.map_err(|error| format!("{error:#}")))
        .partition_result();
    failures.extend(follow(&mut world, &mut models, 14, Live::check));
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

/// Models compute these themselves, and a fresh run leaves them to DataFusion.
#[test]
fn window_functions_equal_a_fresh_run_in_every_frame() -> Result<()> {
    let mut world = World::new(5)?;
    TABLES.iter().try_for_each(|name| world.change(name, 12, 0.0))?;
    let aggregates = ["count(*)", "count(v)", "sum(v)", "sum(f)", "avg(d)", "min(g)", "max(v)"];
    let by_position =
        ["row_number()", "lag(v)", "lead(g, 2, 'none')", "first_value(v)", "last_value(g)"];
    let frames = [
        "rows unbounded preceding",
        "rows between 2 preceding and 1 following",
        "rows between 3 preceding and 2 preceding",
        "rows between 1 following and unbounded following",
    ];
    let by_rows = frames.map(|frame| {
        (
            format!("partition by g order by k desc {frame}"),
            [&aggregates[..], &by_position].concat(),
        )
    });
    let by_peers = [
        "partition by g order by k nulls first, v desc",
        "order by g range between current row and unbounded following",
        "partition by k, g",
    ];
    let by_peers =
        by_peers.map(|over| (over.into(), [&aggregates[..], &["rank()", "dense_rank()"]].concat()));
    let mut models = Vec::new();
    for (over, calls) in by_rows.into_iter().chain(by_peers) {
        let mut calls =
            calls.iter().enumerate().map(|(n, call)| format!("{call} over ({over}) as c{n}"));
        models.push(world.add_model(&format!("select id, {} from t.c", calls.join(", ")), &[])?);
    }
    let failures = follow(&mut world, &mut models, 8, Live::check);
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

#[test]
fn queries_without_a_rule_run_in_full() -> Result<()> {
    let mut world = World::new(2)?;
    let queries = [
        ("select id, (select v from t.b where id = 1) as other from t.a", "subqueries"),
        ("select make_interval(0, k) as span, count(*) as n from t.a group by 1", "values of type"),
        (
            "with recursive up as (select v from t.a union all select v + 1 from up where v < 4) \
             select v from up",
            "recursive",
        ),
    ];
    let mut models = Vec::new();
    for (sql, reason) in queries {
        let live = world.add_model(sql, &[])?;
        let explained = live.model.explain();
        assert!(!live.model.is_incremental() && explained.contains(reason), "{explained}");
        models.push(live);
    }
    let failures = follow(&mut world, &mut models, 6, Live::check);
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

/// With this little memory no side of a join is hashed, and groups and rows are written in pieces.
#[test]
fn large_changes_in_little_memory() -> Result<()> {
    let mut world = World::with(3, chrono_tz::UTC, 1 << 20)?;
    world.spread = 20_000;
    let mut roomy = World::new(3)?;
    roomy.spread = world.spread;
    let queries = [
        "select a.id, b.g from t.a a left join t.b b on a.k = b.v",
        "select k, count(distinct g) as n, max(v) as hi, sum(f) as s from t.a group by k",
        "select id, sum(v) over (partition by k order by id) as running from t.b",
    ];
    let mut models: Vec<_> = queries.iter().map(|sql| world.add_model(sql, &[])).try_collect()?;
    // Both worlds draw the same rows, and the one with more memory gives the expected results.
    queries.iter().try_for_each(|sql| roomy.add_model(sql, &[]).map(drop))?;
    for (added, churn) in [(100_000, 0.0), (40_000, 0.1)] {
        for world in [&mut world, &mut roomy] {
            world.change("t.b", added / 10, churn)?;
            world.change("t.a", added, churn)?;
        }
        for live in &mut models {
            live.refresh(&world)?;
            assert!(live.rows(&world)? == roomy.query(&live.sql)?, "{}", live.sql);
        }
    }
    Ok(())
}

/// A case is one query checked after one round of changes. `CASES` and `SEED` widen the search.
#[test]
fn random_queries_equal_a_fresh_run() -> Result<()> {
    const QUERIES: usize = 10;
    const ROUNDS: usize = 10;
    let setting = |name, default| std::env::var(name).map_or(Ok(default), |text| text.parse());
    let (cases, first_seed): (u64, u64) = (setting("CASES", 400)?, setting("SEED", 0)?);
    let (mut checked, mut incremental, mut failures) = (0, 0, Vec::new());
    for seed in first_seed.. {
        let mut world = World::new(seed)?;
        let mut generator = Generator::new(seed);
        let mut models = Vec::new();
        for _ in 0..QUERIES {
            match world.add_model(&generator.query(), &[]) {
                Ok(live) => models.push(live),
                Err(error) => failures.push(format!("seed {seed}: {error:#}")),
            }
        }
        let found = follow(&mut world, &mut models, ROUNDS, |live, world| {
            checked += 1;
            incremental += u64::from(live.model.is_incremental());
            live.check(world)
        });
        failures.extend(found.iter().map(|failure| format!("seed {seed}, {failure}")));
        if checked >= cases || failures.len() > 20 {
            break;
        }
    }
    println!("{checked} cases, {incremental} of them incremental");
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    assert!(incremental * 10 >= checked * 9);
    Ok(())
}
