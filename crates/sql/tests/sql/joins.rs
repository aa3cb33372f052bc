//! The order that a query's joins run in.

use anyhow::Result;

use crate::world::World;

/// The tables in the order that the plan shows them, which puts each hashed side first.
fn tables(world: &World, sql: &str) -> Result<String> {
    let plan = world.query(&format!("explain {sql}"))?.concat();
    Ok(plan.split("table=t.").skip(1).map(|rest| &rest[..1]).collect())
}

fn fill(world: &World, table: &str, rows: usize, keys: usize) -> Result<()> {
    let columns = format!("value as id, value % {keys} as k, 'g' || value as g, value as v");
    world.set_from(table, &format!("select {columns} from range({rows})"))
}

#[test]
fn the_most_selective_join_runs_first() -> Result<()> {
    let world = World::new(0)?;
    fill(&world, "t.a", 5000, 500)?;
    fill(&world, "t.b", 500, 50)?;
    fill(&world, "t.c", 50, 1)?;
    world.flush()?;
    let joined = "select count(*) from t.a join t.b on a.k = b.id join t.c on b.k = c.id";
    let (by_c, by_a) = (format!("{joined} where c.g = 'g7'"), format!("{joined} where a.g = 'g7'"));
    assert_eq!(
        (tables(&world, &by_c)?, world.query(&by_c)?.concat()),
        ("cba".into(), "100".into())
    );
    assert_eq!((tables(&world, &by_a)?, world.query(&by_a)?.concat()), ("abc".into(), "1".into()));
    Ok(())
}

#[test]
fn a_subquery_filters_its_table_before_the_joins() -> Result<()> {
    let world = World::new(0)?;
    fill(&world, "t.a", 5000, 500)?;
    fill(&world, "t.b", 500, 50)?;
    fill(&world, "t.c", 5, 1)?;
    let sql = "select count(*) from t.a join t.b on a.k = b.id where b.v in (select v from t.c)";
    assert_eq!((tables(&world, sql)?, world.query(sql)?.concat()), ("cba".into(), "50".into()));
    Ok(())
}

#[test]
fn the_smaller_side_of_an_outer_join_is_hashed() -> Result<()> {
    let world = World::new(0)?;
    let sql = "select count(b.id) from t.a left join t.b on a.id = b.id";
    for (a, b, order) in [(1000, 10, "ba"), (10, 1000, "ab")] {
        fill(&world, "t.a", a, 1)?;
        fill(&world, "t.b", b, 1)?;
        assert_eq!((tables(&world, sql)?, world.query(sql)?.concat()), (order.into(), "10".into()));
    }
    Ok(())
}

#[test]
fn only_the_groups_that_a_join_asks_for_are_made() -> Result<()> {
    let world = World::new(0)?;
    fill(&world, "t.a", 5000, 500)?;
    fill(&world, "t.b", 500, 50)?;
    for sql in [
        "select b.id from t.b where g in ('g7', 'g8') and v + 4500 = (select max(v) from t.a where k = b.id)",
        "select b.id from t.b join (select k, count(*) as n from t.a group by k) x on x.k = b.id \
         where g in ('g7', 'g8') and n = 10",
    ] {
        assert_eq!(tables(&world, sql)?, "bba");
        assert_eq!(world.query(sql)?, ["7", "8"]);
    }
    Ok(())
}
