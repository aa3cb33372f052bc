"""The changes on which hand-written incremental pipelines go wrong."""

import itertools

import pytest

from harness.changes import delete, insert, update

COLUMNS = {
    "orders": {"id": "int", "user_id": "int", "units": "int", "weight": "double", "placed_at": "timestamp"},
    "users": {"id": "int", "city": "varchar"},
}


@pytest.fixture
def change(project):
    """Gives changes to the orders and users, and runs once."""
    source = {"type": "files", "format": "debezium", "key": "id"}
    project.settings(
        sources={
            table: source | {"path": f"data/{table}-*.jsonl", "columns": columns}
            for table, columns in COLUMNS.items()
        }
    )
    numbers = itertools.count()

    def change(status=0, **tables):
        for table, changes in tables.items():
            project.write_jsonl(f"data/{table}-{next(numbers):03}.jsonl", changes)
        return project.run_once(status)

    return change


def described(project, column, table):
    return project.value(f"select {column} from system.tables where name = '{table}'")


def test_a_late_row_corrects_its_own_day(project, change):
    project.model(
        "dws.days", "select cast(placed_at as date) as dt, sum(units) as n from ods.orders group by 1"
    )
    change(orders=[insert(id=1, units=1, placed_at="2026-03-01T10:00:00")])
    change(orders=[insert(id=2, units=2, placed_at="2026-03-09T10:00:00")])
    change(orders=[insert(id=3, units=4, placed_at="2026-03-01T09:00:00")])
    assert project.rows("select * from dws.days order by 1") == [("2026-03-01", 5), ("2026-03-09", 2)]
    assert described(project, "refresh", "dws.days") == "incremental"


def test_a_null_group_stays_one_row(project, change):
    project.model("dws.cities", "select city, count(*) as n from ods.users group by 1")
    for id in range(3):
        change(users=[insert(id=id, city=None)])
    assert project.rows("select * from dws.cities") == [(None, 3)]
    change(users=[update(id=0, city=""), delete(id=1)])
    assert project.rows("select * from dws.cities order by 1") == [("", 1), (None, 1)]
    change(users=[delete(id=2)])
    assert project.rows("select * from dws.cities") == [("", 1)]


def test_both_sides_of_a_join_drive_it(project, change):
    def joined():
        rows = project.rows("select * from dwd.left_join order by 1, 2")
        assert project.rows("select * from dwd.inner_join order by 1, 2") == [row for row in rows if row[1]]
        return rows

    for kind in ["left", "inner"]:
        query = f"select u.city, o.id from ods.users u {kind} join ods.orders o on o.user_id = u.id"
        project.model(f"dwd.{kind}_join", query)
    change(users=[insert(id=1, city="Oslo"), insert(id=2, city="Rome")], orders=[insert(id=10, user_id=9)])
    assert joined() == [("Oslo", None), ("Rome", None)]
    change(orders=[update(id=10, user_id=1), insert(id=11, user_id=1)])
    assert joined() == [("Oslo", 10), ("Oslo", 11), ("Rome", None)]
    change(users=[update(id=1, city="Lima")], orders=[update(id=11, user_id=2)])
    assert joined() == [("Lima", 10), ("Rome", 11)]
    change(orders=[delete(id=10), update(id=11, user_id=None)])
    assert joined() == [("Lima", None), ("Rome", None)]


def test_aggregates_forget_deleted_rows(project, change):
    measures = "count(*) as n, sum(units) as total, min(units) as low, max(units) as high"
    project.model(
        "dws.users", f"select user_id, {measures}, count(distinct units) as kinds from ods.orders group by 1"
    )
    project.model("dws.everyone", f"select {measures} from ods.orders")
    change(orders=[insert(id=id, user_id=7, units=units) for id, units in enumerate([1, 5, 5, 9, None])])
    assert project.rows("select * from dws.users") == [(7, 5, 20, 1, 9, 3)]
    change(orders=[delete(id=0), delete(id=1), delete(id=3)])
    assert project.rows("select * from dws.users") == [(7, 2, 5, 5, 5, 1)]
    change(orders=[delete(id=2)])
    assert project.rows("select * from dws.users") == [(7, 1, None, None, None, 0)]
    change(orders=[delete(id=4)])
    assert project.rows("select * from dws.users") == []
    assert project.rows("select * from dws.everyone") == [(0, None, None, None)]


def test_a_float_sum_does_not_drift(project, change):
    project.model("dws.weight", "select sum(weight) as total, avg(weight) as mean from ods.orders")
    change(orders=[insert(id=id, weight=0.25) for id in range(1000)])
    change(orders=[insert(id=-1, weight=1e30)])
    change(orders=[delete(id=-1)])
    assert project.rows("select * from dws.weight") == [(250, 0.25)]


def test_a_live_model_cannot_read_the_clock(project, change):
    change(orders=[insert(id=1)])
    project.model("dwd.recent", "select id from ods.orders where placed_at > now() - interval '1 hour'")
    message = project.run("check", status=2).stderr
    assert "recent" in message
    assert "now()" in message
    assert "schedule" in message


def test_a_random_model_runs_in_full_and_says_why(project, change):
    project.model("dwd.draws", "select id, random() as draw from ods.orders")
    change(orders=[insert(id=1)])
    first = project.value("select draw from dwd.draws")
    change(orders=[insert(id=2)])
    assert project.value("select draw from dwd.draws where id = 1") != first
    assert described(project, "refresh", "dwd.draws") == "full"
    assert "random()" in project.run("explain", "dwd.draws").stdout


def test_an_edit_applies_to_old_rows_and_to_dependants(project, change):
    project.model("dwd.orders", "select id, units from ods.orders")
    project.model("dws.units", "select sum(units) as units from dwd.orders")
    change(orders=[insert(id=1, units=1), insert(id=2, units=2)])
    project.model("dwd.orders", "select id, units * 10 as units, 'box' as unit from ods.orders where id > 1")
    change(orders=[insert(id=3, units=3)])
    assert project.rows("select * from dwd.orders order by 1") == [(2, 20, "box"), (3, 30, "box")]
    assert project.value("select units from dws.units") == 50

    change(orders=[delete(id=2)])
    assert project.value("select units from dws.units") == 30


def test_a_failing_row_holds_the_model_until_it_is_mended(project, change):
    project.model("dwd.shares", "select id, 100 / units as share from ods.orders")
    project.model("dws.shares", "select sum(share) as total from dwd.shares")
    project.model("dws.unrelated", "select count(*) as n from ods.orders")
    change(orders=[insert(id=1, units=4)])

    held = change(orders=[insert(id=2, units=0), insert(id=3, units=10)], status=1)
    assert "dwd.shares" in held.stderr
    assert "zero" in held.stderr
    assert "zero" in project.run("sql", "select 100 / units from ods.orders", status=1).stderr
    assert project.rows("select * from dwd.shares") == [(1, 25)]
    assert project.value("select total from dws.shares") == 25
    assert project.value("select n from dws.unrelated") == 3
    assert [described(project, "state", table) for table in ["dwd.shares", "dws.shares"]] == ["held", "held"]

    change(orders=[update(id=2, units=2)])
    assert project.value("select total from dws.shares") == 85
    assert described(project, "state", "dws.shares") == "current"
