//! What compiling a model reveals, and the cases in which a refresh is easy to get wrong.

use anyhow::Result;
use chrono::TimeDelta;
use lakefeed_sql::{Clock, Place, SqlError, fingerprint, references};

use crate::world::{World, lines};

fn mistake(world: &World, sql: &str) -> SqlError {
    world.compile(sql, &[]).err().and_then(|error| error.downcast().ok()).expect(sql)
}

#[test]
fn references_have_places_and_skip_ctes() -> Result<()> {
    let sql =
        "with x as (select * from ODS.Orders)\nselect * from x, range(3)\n  join \"Dim\".u on true";
    let found: Vec<_> = references(sql)?.into_iter().map(|r| (r.name, r.line, r.column)).collect();
    assert_eq!(found, [("ods.orders".into(), 1, 26), ("Dim.u".into(), 3, 8)]);
    Ok(())
}

#[test]
fn fingerprints_ignore_comments_and_layout() -> Result<()> {
    let plain = fingerprint("select a from t.x where b = 'y'")?;
    assert_eq!(plain, fingerprint("/* note */ SELECT a\n  FROM t.x -- why\n WHERE b='y';")?);
    assert_ne!(plain, fingerprint("select a from t.x where b = 'Y'")?);
    Ok(())
}

#[test]
fn mistakes_name_their_place_and_cause() -> Result<()> {
    let world = World::new(0)?;
    for (sql, place, cause) in [
        ("select id\nfrom t.a where )", Some((2, 16)), "Expected"),
        ("select id,\n  missing from t.a", Some((2, 3)), "missing"),
        ("select *\nfrom t.aa", Some((2, 6)), "did you mean t.a?"),
        ("select $1 from t.a", Some((1, 8)), "$start and $end"),
        ("select a.id, b.id from t.a a, t.b b", None, "two columns are named id"),
        ("delete from t.a", None, "one SELECT"),
    ] {
        let error = mistake(&world, sql);
        assert!(error.message.contains(cause), "{error}");
        assert_eq!(error.place, place.map(|(line, column)| Place { line, column }), "{error}");
    }
    Ok(())
}

#[test]
fn a_model_knows_its_key_and_the_columns_it_reads() -> Result<()> {
    let world = World::new(0)?;
    let joined =
        world.compile("select a.id, b.g from v.positive a left join t.b b on a.k = b.id", &[])?;
    assert_eq!(joined.key(), Some(&["id".to_owned()][..]));
    assert!(joined.state_schemas().is_empty());
    assert_eq!(
        format!("{:?}", joined.inputs()),
        r#"{"t.a": {"id", "k", "v"}, "t.b": {"g", "id"}}"#
    );
    let grouped = world.compile("select count(*) as n, g as name from t.c group by g", &[])?;
    assert_eq!(grouped.key(), Some(&["name".to_owned()][..]));
    assert_eq!(world.compile("select g from t.a", &[])?.key(), None);
    Ok(())
}

#[test]
fn the_clock_and_chance_are_noticed() -> Result<()> {
    let mut world = World::new(0)?;
    let dated = "select id, current_date as today from t.a";
    let evening = world.compile(dated, &[])?;
    assert!(evening.clock() == Clock::Date && evening.is_incremental());
    world.now += TimeDelta::hours(19);
    assert_eq!(world.compile(dated, &[])?.plan_hash(), evening.plan_hash());
    world.now += TimeDelta::hours(1);
    assert_ne!(world.compile(dated, &[])?.plan_hash(), evening.plan_hash(), "midnight in Shanghai");

    let timed = world
        .compile("select id from t.a where id in (select id from t.b where ts < now())", &[])?;
    assert!(timed.clock() == Clock::Instant && !timed.is_incremental());
    let sampled = world.compile("select id from t.a where random() < 0.5", &[])?;
    assert!(!sampled.is_repeatable() && sampled.explain().contains("random()"));
    Ok(())
}

#[test]
fn an_interval_is_bound_in_the_project_zone() -> Result<()> {
    let world = World::new(0)?;
    let sql =
        "select cast($start as date) as day, date '2026-03-02' >= $start as within, $end as until";
    let model = world.compile(sql, &[])?;
    assert!(model.uses_interval());
    let day = "2026-03-01T16:00:00Z".parse()?.."2026-03-02T16:00:00Z".parse()?;
    let rows = lines(model.run(&world.catalog(), world.now, Some(day))?.blocking())?;
    assert_eq!(rows, ["2026-03-02|true|2026-03-02T16:00:00Z"]);
    Ok(())
}

#[test]
fn a_failing_row_fails_the_refresh_until_it_is_mended() -> Result<()> {
    let mut world = World::new(0)?;
    let mut live = world.add_model("select id, 10 / v as share from t.a", &[])?;
    world.set("t.a", "(1, 0, 'a', 2)")?;
    live.check(&world)?;
    world.set("t.a", "(1, 0, 'a', 2), (2, 0, 'a', 0)")?;
    assert!(format!("{:#}", live.refresh(&world).unwrap_err()).contains("Divide by zero"));
    assert_eq!(live.rows(&world)?, ["1|5"]);
    world.set("t.a", "(1, 0, 'a', 2), (2, 0, 'a', 5)")?;
    live.check(&world)
}

#[test]
fn an_old_row_never_meets_a_new_one() -> Result<()> {
    let mut world = World::new(0)?;
    let sql = "select a.id, 10 / (a.v - b.v) as share from t.a a join t.b b on a.id = b.id";
    let mut live = world.add_model(sql, &[])?;
    for (a, b) in [(1, 2), (2, 1)] {
        world.set("t.a", &format!("(1, 0, 'a', {a})"))?;
        world.set("t.b", &format!("(1, 0, 'a', {b})"))?;
        live.check(&world)?;
    }
    Ok(())
}

#[test]
fn float_sums_do_not_drift() -> Result<()> {
    let mut world = World::new(0)?;
    let mut live = world.add_model("select sum(cast(g as double)) as total from t.a", &[])?;
    for (passing, total) in [
        ("'1e17'", "1e17"),
        ("'1e308'), (3, 0, 0, '1e308'", "inf"),
        ("'NaN'", "NaN"),
        ("'-inf'", "-inf"),
        ("'1e100'), (3, 0, 0, '1e50'), (4, 0, 0, '-1e100'", "1e50"),
        ("null", "0.1"),
    ] {
        let rows = format!("(values (1, 0, 0, '0.1'), (2, 0, 0, {passing})) as r(id, k, v, g)");
        world.set_from("t.a", &format!("select * from {rows}"))?;
        live.check(&world)?;
        assert_eq!(live.rows(&world)?, [total]);
    }
    Ok(())
}

#[test]
fn a_lookup_keeps_the_first_match() -> Result<()> {
    for (kind, waiting) in [("left", &["2|NULL"][..]), ("inner", &[])] {
        let mut world = World::new(0)?;
        let sql = format!("select c.id, b.g from t.c c {kind} join t.b b on c.k = b.k");
        let mut live = world.add_model(&sql, &["t.b"])?;
        let mut step = |facts: &str, dimension: &str| {
            world.set("t.c", facts)?;
            world.set("t.b", dimension)?;
            live.refresh(&world)?;
            live.rows(&world)
        };
        let (one, two, three) = ("(1, 1, '', 0)", "(2, 2, '', 0)", "(3, 1, '', 0)");
        let rows = step(&format!("{one}, {one}, {two}"), "(1, 1, 'old', 0), (9, 1, 'twin', 0)")?;
        assert_eq!(rows, [&["1|old", "1|old", "1|twin", "1|twin"], waiting].concat());
        let rows = step(&format!("{one}, {two}, {three}"), "(1, 1, 'new', 0), (2, 2, 'late', 0)")?;
        assert_eq!(rows, ["1|old", "1|twin", "2|late", "3|new"]);
        assert_eq!(step(&format!("{two}, {three}"), "(7, 7, 'other', 0)")?, ["2|late", "3|new"]);
    }
    let error = World::new(0)?.compile("select id from t.a", &["t.b".to_owned()]).err();
    assert!(error.is_some_and(|error| error.to_string().contains("t.b is not")));
    Ok(())
}

#[test]
fn a_change_of_most_rows_runs_in_full() -> Result<()> {
    let mut world = World::new(0)?;
    let mut live = world.add_model("select g, max(v) as hi from t.a group by g", &[])?;
    world.change("t.a", 30_000, 0.0)?;
    live.check(&world)?;
    world.change("t.a", 30_000, 1.0)?;
    assert!(live.refresh(&world)?.full);
    world.change("t.a", 10, 0.001)?;
    live.check(&world)
}

#[test]
fn lineage_follows_values_through_views_joins_and_unions() -> Result<()> {
    let sql = "with both_tables as (select k, v from v.positive union all select k, id from t.c)
        select b.g, sum(x.v * b.d) as total, count(*) as n, (select max(f) from t.c) as top,
            rank() over (order by b.g) as place
        from both_tables x join t.b b on x.k = b.id group by rollup (b.g)";
    let model = World::new(0)?.compile(sql, &[])?;
    let origins = |column: &str| {
        model.lineage()[column]
            .iter()
            .map(|(table, column)| format!("{table}.{column}"))
            .collect::<Vec<_>>()
    };
    assert_eq!(origins("total"), ["t.a.v", "t.b.d", "t.c.id"]);
    assert_eq!([origins("g"), origins("place"), origins("top")], [["t.b.g"], ["t.b.g"], ["t.c.f"]]);
    assert!(origins("n").is_empty());
    Ok(())
}

#[test]
fn distinct_on_takes_all_columns_from_one_of_the_tied_rows() -> Result<()> {
    let mut world = World::new(0)?;
    let mut live =
        world.add_model("select distinct on (k) id, g from t.a order by k, v desc", &[])?;
    world.set("t.a", "(1, 0, 'z', 5), (2, 0, 'a', 5), (0, 0, 'a', 4)")?;
    live.check(&world)?;
    assert_eq!(live.rows(&world)?, ["1|z"]);
    Ok(())
}
