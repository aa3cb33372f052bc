//! Read-only queries.

use anyhow::Result;
use lakefeed_sql::ScalarValue;

use crate::world::{World, lines};

#[test]
fn queries_give_their_listed_results() -> Result<()> {
    let world = World::new(0)?;
    let mut failures = Vec::new();
    for case in include_str!("queries.txt").lines().filter(|line| !line.starts_with('#')) {
        let (sql, expected) = case.rsplit_once(" => ").or(case.rsplit_once(" =! ")).expect(case);
        match world.query(sql) {
            Ok(rows) if case.contains(" => ") && rows == [expected] => {}
            Err(error)
                if case.contains(" =! ")
                    && error.to_string().to_lowercase().contains(&expected.to_lowercase()) => {}
            other => failures.push(format!("{case}\n  gave {other:?}")),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

#[test]
fn parameters_stay_values() -> Result<()> {
    let world = World::new(0)?;
    world.set("t.a", "(1, 0, 'a', 0), (2, 0, 'x'' or true --', 0)")?;
    let params = vec![ScalarValue::from("x' or true --"), ScalarValue::from(10i64)];
    let sql = "select id + $2 from t.a where g = $1";
    assert_eq!(
        lines(world.session.query_blocking(&world.catalog(), sql, params)?.blocking())?,
        ["12"]
    );
    Ok(())
}

#[test]
fn pruning_skips_files_but_no_rows() -> Result<()> {
    let mut world = World::new(4)?;
    for _ in 0..4 {
        world.change("t.a", 10, 0.0)?;
        world.flush()?;
    }
    world.change("t.a", 10, 0.2)?;
    let plan = world.query("explain select g from t.a where id > 131")?.concat();
    assert!(plan.contains("parts=2 of 5") || plan.contains("parts=3 of 6"), "{plan}");
    for test in
        ["id between 112 and 125", "g > 'a'", "v is null", "f > 1", "ts < '2026-03-02'", "d = 1.33"]
    {
        let pruned = world.query(&format!("select count(*) from t.a where {test}"))?;
        assert_eq!(
            pruned,
            world.query(&format!("select count(*) filter (where {test}) from t.a"))?
        );
    }
    Ok(())
}

#[test]
fn a_join_larger_than_memory_spills() -> Result<()> {
    let world = World::with(0, chrono_tz::UTC, 12 << 20)?;
    let numbers = "(select value * 7 as n from generate_series(1, 400000))";
    let sql = format!("select count(*) from {numbers} x join {numbers} y on x.n = y.n");
    assert_eq!(world.query(&sql)?, ["400000"]);
    Ok(())
}

#[test]
fn one_query_joins_two_times() -> Result<()> {
    let world = World::new(0)?;
    world.set("t.a", "(1, 0, 'old', 0)")?;
    let past = world.table("t.a");
    world.set("t.a", "(1, 0, 'new', 0)")?;
    let mut catalog = world.catalog();
    catalog.set_history(move |_, when| {
        anyhow::ensure!(["7", "2026-03-01 10:00:00.5"].contains(&when), "no snapshot is {when}");
        Ok(past.clone())
    });
    let query = |sql| lines(world.session.query_blocking(&catalog, sql, Vec::new())?.blocking());
    let joined = "select a.g, was.g from t.a join t.a for system_time as of 7 as was using (id)";
    assert_eq!(query(joined)?, ["new|old"]);
    assert_eq!(
        query("select a.g from t.a FOR TIMESTAMP AS OF timestamp '2026-03-01 10:00:00.5'")?,
        ["old"]
    );
    let error = query("select * from t.a for version as of 'gone'").unwrap_err();
    assert_eq!(error.to_string(), "line 1, column 37: no snapshot is gone");
    assert!(world.compile("select * from t.a for system_time as of 7", &[]).is_err());
    Ok(())
}

#[test]
fn a_repeated_query_follows_the_catalog() -> Result<()> {
    let world = World::new(0)?;
    let sql = "select v + (select count(*) from t.a) from v.positive";
    for value in [1, 2] {
        world.set("t.a", &format!("(1, 0, 'a', {value})"))?;
        assert_eq!(world.query(sql)?, [(value + 1).to_string()]);
    }
    let mut catalog = world.catalog();
    catalog.add_view("v.positive", "select 40 as v");
    assert_eq!(lines(world.session.query_blocking(&catalog, sql, Vec::new())?.blocking())?, ["41"]);
    assert!(world.session.query_blocking(&Default::default(), sql, Vec::new()).is_err());
    assert_ne!(world.query("select now()")?, world.query("select now()")?);
    Ok(())
}
