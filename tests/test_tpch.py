"""The 22 TPC-H queries as models equal DuckDB's answers while every table changes."""

import tpch_workload as tpch
from against_duckdb import assert_same_answer, debezium_sources, send_changes, wait_until_current
from harness.readers import duckdb_connection


def test_tpch_models_equal_duckdb_after_each_round(project):
    db = duckdb_connection("tpch")
    db.execute("call dbgen(sf = 0.01)")
    queries = tpch.queries(db)
    project.settings(sources=debezium_sources(db, tpch.KEYS))
    tpch.write_models(project, db)

    # A tenth of the orders arrive in later rounds.
    for table in ["orders", "lineitem"]:
        db.execute(f"create table late_{table} as from {table} where {tpch.KEYS[table][0]} % 10 = 3")
        db.execute(f"delete from {table} where {tpch.KEYS[table][0]} % 10 = 3")
    process = project.start()
    for table in tpch.KEYS:
        send_changes(process, db, table, "c", f"from {table}")

    answered = set()
    for number in range(4):
        if number > 0:
            change(process, db, number)
        wait_until_current(process, len(queries))
        for model, query in queries.items():
            expected = db.sql(query).fetchall()
            assert_same_answer(process, model, expected)
            if any(row[0] is not None for row in expected):
                answered.add(model)
        if number == 1:
            process.stop()
            process = project.start()

    assert len(answered) >= 21
    assert process.rows("select count(*) from system.tables where refresh = 'incremental'") == [(22,)]


def change(process, db, number):
    """Updates 4% and deletes 1% of the larger tables, and adds a third of the late orders."""
    for table in ["supplier", "part", "partsupp", "customer", "orders", "lineitem"]:
        share = f"hash({', '.join(tpch.KEYS[table])}, {number}) % 100"
        db.execute(f"create or replace table changed as {tpch.changed_rows(db, table, f'{share} < 4')}")
        if table in ["orders", "lineitem"]:
            db.execute(
                f"insert into changed from late_{table} where {tpch.KEYS[table][0]} % 3 + 1 = {number}"
            )
        send_changes(process, db, table, "u", "from changed")
        tpch.upsert(db, table, "changed")
        send_changes(process, db, table, "d", f"from {table} where {share} = 99")
        db.execute(f"delete from {table} where {share} = 99")
