"""examples/snapshots, as its README goes through it."""

import json

from harness import REPOSITORY

TABLES = ["ods.payments", "dws.revenue", "books.closed", "books.balances"]
FIRST_DAY = "select revenue from dws.revenue where day = '2026-03-01'"


def test_every_step_can_be_repeated_and_every_state_restored(project):
    project.copy_from(REPOSITORY / "examples/snapshots")

    def run_and_close():
        project.run_once()
        project.run("sql", stdin=(project.path / "close.sql").read_text())
        return [project.rows(f"select * from {table} order by 1, 2") for table in TABLES]

    tables = run_and_close()
    assert tables[-1] == [("ada", 139.5), ("grace", 80.5)]
    assert run_and_close() == tables
    project.run("tag", "closed")

    project.write("data/late.csv", "payment_id,day,account,amount\n5,2026-03-01,grace,10.00\n")
    project.run_once()
    [record] = project.sql("select * from system.snapshots where source_range like '%late.csv%'")
    assert set(json.loads(record["table_version"])) == {"ods.payments", "dws.revenue"}
    assert record["pipeline_run_id"]
    assert record["checksum"]
    for when, revenue in [("closed", 220), (record["snapshot_id"], 230), (record["created_at"], 230)]:
        assert project.value(FIRST_DAY, "--at", when) == revenue
    changes = [(row["_change"], row["revenue"]) for row in project.report("diff", "dws.revenue", "closed")]
    assert changes == [("changed_from", 220), ("changed_to", 230)]

    [size] = project.report("rollback", "closed", status=2)
    assert (size["table"], size["rows_now"], project.value(FIRST_DAY)) == ("dws.revenue", 2, 230)
    project.run("rollback", "closed", "--yes")
    assert (project.value(FIRST_DAY), project.value("select count(*) from ods.payments")) == (220, 5)
    project.run("resume")
    assert project.value(FIRST_DAY) == 230
    project.run("verify")
