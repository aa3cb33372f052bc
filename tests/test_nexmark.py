"""The Nexmark queries as models equal DuckDB's answers, with late events and withdrawn bids."""

import nexmark_workload as nexmark
from against_duckdb import assert_same_answer, columns, send_changes, wait_until_current
from harness.readers import duckdb_connection

KEYS = {"side": "id", "person": "id", "auction": "id", "bid": "date_time"}
ROUNDS = 3


def test_nexmark_models_equal_duckdb_after_each_round(project):
    db = duckdb_connection()
    nexmark.generate(db, 15_000)
    queries = nexmark.queries()
    sources = {}
    for table, key in KEYS.items():
        db.execute(f"create table all_{table} as from ods.{table}; truncate ods.{table}")
        sources[table] = {
            "type": "http",
            "format": "debezium",
            "key": key,
            "columns": columns(db, f"ods.{table}"),
        }
    project.settings(sources=sources)
    for name, query in queries.items():
        project.model(f"nexmark.{name}", query.sql)
    process = project.start()

    for number in range(ROUNDS):
        # Each round brings rows from all times, so most are late for a window that exists.
        for table, key in KEYS.items():
            arriving = f"from all_{table} where hash({key}) % {ROUNDS} = {number}"
            send_changes(process, db, table, "c", arriving)
            db.execute(f"insert into ods.{table} {arriving}")
        withdrawn = f"from ods.bid where hash(date_time, {number}) % 20 = 0"
        send_changes(process, db, "bid", "d", withdrawn)
        db.execute(f"delete {withdrawn}")
        wait_until_current(process, len(queries))
        for name, query in queries.items():
            expected = db.sql(query.sql).fetchall()
            assert expected or number < ROUNDS - 1, f"{name} has no rows to compare"
            assert_same_answer(process, f"nexmark.{name}", expected)

    assert process.rows("select count(*) from system.tables where refresh = 'incremental'") == [(22,)]
