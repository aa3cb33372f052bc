"""Seeded changes go through a running process, with kills, and each model must equal DuckDB's answer."""

import random

from harness import wait_until_equal
from harness.agreement import assert_readers_agree, assert_same_rows
from harness.changes import delete, update
from harness.readers import duckdb_connection

COLUMNS = {
    "orders": {"id": "bigint", "user_id": "bigint", "units": "bigint", "item": "varchar"},
    "users": {"id": "bigint", "city": "varchar", "age": "bigint"},
}
MODELS = {
    "dwd.orders": """
        select o.id, o.item, o.units, u.city from ods.orders o left join ods.users u on o.user_id = u.id""",
    "dwd.repeats": "select item as word from ods.orders union all select city from ods.users",
    "dwd.pairs": """
        select o.id as order_id, u.id as user_id
        from ods.orders o full join ods.users u on o.user_id = u.id and o.units < u.age""",
    "dwd.idle_users": """
        select id, age from ods.users u where not exists (select 1 from ods.orders where user_id = u.id)""",
    "dwd.large_orders": "select id from ods.orders where units > (select avg(units) from ods.orders)",
    "dwd.neighbours": """
        select a.id, b.id as other from ods.users a join ods.users b on a.city = b.city and a.id < b.id""",
    "dws.cities": """
        select city, count(*) as n, sum(units) as total, avg(units) as mean, min(item) as low,
            max(units) as high, count(distinct item) as items, count(*) filter (where units > 4) as large
        from dwd.orders group by city having count(*) > 1""",
    "dws.sizes": "select n, count(*) as cities, max(total) as total from dws.cities group by n",
    "dws.rollup": "select city, item, sum(units) as units from dwd.orders group by rollup (city, item)",
    "dws.words": "select distinct word from dwd.repeats",
    "dws.running": "select id, sum(units) over (partition by city order by id) as so_far from dwd.orders",
    "dws.top": "select id, units from dwd.orders order by units desc nulls last, id limit 3",
}


def random_change(choose, table):
    id = choose(range(40 if table == "orders" else 8))
    if choose(range(4)) == 0:
        return delete(id=id)
    values = {"bigint": [None, *range(8)], "varchar": [None, "", "a", "b", "é"]}
    return update(**{name: choose(values[kind]) for name, kind in COLUMNS[table].items()} | {"id": id})


def test_models_equal_duckdbs_answers_through_changes_flushes_and_kills(project):
    choose = random.Random(7).choice
    source = {"type": "http", "format": "debezium", "key": "id"}
    project.settings(sources={table: source | {"columns": columns} for table, columns in COLUMNS.items()})
    db = duckdb_connection()
    db.execute("create schema ods; create schema dwd; create schema dws")
    for table, columns in COLUMNS.items():
        fields = ", ".join(f"{name} {kind}" for name, kind in columns.items())
        db.execute(f"create table ods.{table} ({fields}, primary key (id))")
    for name, query in MODELS.items():
        project.model(name, query)
        db.execute(f"create view {name} as {query}")

    process = project.start()
    for step in range(30):
        table = choose(list(COLUMNS))
        changes = [random_change(choose, table) for _ in range(choose([1, 3, 30]))]
        process.post(table, changes)
        for change in changes:
            db.execute(f"delete from ods.{table} where id = ?", [(change["after"] or change["before"])["id"]])
            if change["after"]:
                db.table(f"ods.{table}").insert(list(change["after"].values()))

        if step % 4 == 3:
            project.run("flush")
        if step % 7 == 6:
            process.kill()
            process = project.start()
        assert_models_equal(process, db, f"step {step}")

    process.stop()
    assert assert_readers_agree(project, "dws.cities") > 0


def assert_models_equal(process, db, when):
    wait_until_equal(lambda: process.rows("select name from system.tables where state <> 'current'"), [])
    for name in MODELS:
        expected = db.sql(f"from {name}").to_arrow_table()
        rows = process.rows(f"select * from {name}")
        got = [dict(zip(expected.column_names, row, strict=True)) for row in rows]
        assert_same_rows(got, expected.to_pylist(), expected.schema, f"{name} at {when}")
