"""Checks hold, warn or set rows aside, and bad rows are never published."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import requests

from harness import wait_for
from harness.changes import delete, insert, update
from harness.readers import duckdb_connection
from shop import Shop, expect, states, with_header

ORDERS = "select id, user_id, amount from ods.orders"
TOTAL = "select total from ads.total"
USERS = [insert(id=1, city="Oslo"), insert(id=2, city="Rome")]
GOOD = insert(id=1, user_id=1, amount=10)

# Each with a row that fails it.
ROW_CHECKS = {
    "not_null: user_id": {"user_id": None},
    "unique: user_id": {"user_id": 1},
    "accepted_values: amount, values: [5, 10]": {"amount": 6},
    "relationships: user_id, to: ods.users, field: id": {"user_id": 9},
    "expect: amount >= 0": {"amount": -1},
}
TABLE_CHECKS = {
    "null_rate: user_id, max: 10%": {"user_id": None},
    "sql: 'select 1 as one from dwd.orders having sum(amount) > 100'": {"amount": 1000},
}


def checked(project, *checks):
    project.model("dwd.orders", with_header(ORDERS, "checks:", *(f"- {{{check}}}" for check in checks)))
    project.model("ads.total", "select sum(amount) as total from dwd.orders")
    project.model("ads.raw", "select count(*) as n from ods.orders")


def second(**values):
    return update(**{"id": 2, "user_id": 2, "amount": 5} | values)


@pytest.mark.parametrize(("check", "bad"), (ROW_CHECKS | TABLE_CHECKS).items())
def test_a_blocking_check_holds_the_model_until_the_data_is_mended(project, check, bad):
    Shop(project, posted=True)
    checked(project, check)
    process = project.start()
    process.post("users", USERS)
    process.post("orders", [GOOD])
    expect(process, TOTAL, [(10,)])

    process.post("orders", [second(**bad)])
    expect(
        process,
        "select name from system.tables where state = 'held' order by 1",
        [("ads.total",), ("dwd.orders",)],
    )
    expect(process, "select n from ads.raw", [(2,)])
    assert process.rows(TOTAL) == [(10,)]
    assert process.rows("select table_name, passed from system.checks") == [("dwd.orders", False)]

    process.post("orders", [second()])
    expect(process, TOTAL, [(15,)])
    expect(process, "select passed from system.checks", [(True,)])


def test_accept_lets_the_present_rows_through_and_no_later_ones(project):
    shop = Shop(project)
    checked(project, "expect: amount >= 0")
    shop.change(orders=[GOOD])
    held = shop.change(status=3, orders=[second(amount=-1)]).stderr
    assert '{"id":2,"user_id":2,"amount":-1}' in held
    assert "lakefeed accept dwd.orders" in held
    assert "dwd.orders is held" in project.run("accept", "ads.total", status=2).stderr

    project.run("accept", "dwd.orders", "--by", "ada")
    assert project.value(TOTAL) == 9
    assert project.rows("select asked_by from system.snapshots where operation = 'accept'") == [("ada",)]
    shop.change(orders=[insert(id=3, amount=1)])
    shop.change(status=3, orders=[insert(id=4, amount=-5)])
    assert project.value(TOTAL) == 10


def test_a_new_check_judges_old_rows_and_a_warning_holds_nothing(project):
    shop = Shop(project)
    checked(project, "expect: amount >= 0, on_fail: warn")
    assert "warning: dwd.orders fails" in shop.change(orders=[GOOD, second(amount=-1)]).stderr
    shop.change(orders=[insert(id=3, amount=1)])
    [(count, sample)] = project.rows("select failing_rows, sample from system.checks")
    assert (project.value(TOTAL), count, json.loads(sample)[0]["id"]) == (10, 1, 2)
    checked(project, "expect: amount >= 0")
    shop.change(status=3)


def test_a_removed_parent_and_a_repeated_key_are_caught(project):
    shop = Shop(project)
    checked(project, "relationships: user_id, to: ods.users, field: id")
    project.model("dwd.by_user", with_header(ORDERS, "key: user_id"))
    shop.change(users=USERS, orders=[GOOD])
    errors = shop.change(status=3, users=[delete(id=1)], orders=[second(), insert(id=3, user_id=2)]).stderr
    assert "relationships(user_id, ods.users) fails" in errors
    assert "key(user_id) fails" in errors


def test_quarantined_rows_leave_when_they_are_corrected(project):
    shop = Shop(project)
    checked(project, *(f"{check}, on_fail: quarantine" for check in ROW_CHECKS))
    users = [insert(id=id) for id in range(1, 6)]
    bad = [insert(id=3, amount=5), insert(id=4, user_id=3, amount=-1), insert(id=5, user_id=9, amount=5)]
    shop.change(users=users, orders=[GOOD, second(), *bad, insert(id=6, user_id=2, amount=5)])
    assert project.rows("select id from dwd.orders") == [(1,)]
    aside = {json.loads(row)["id"] for (row,) in project.rows("select row from system.quarantine")}
    assert aside == {2, 3, 4, 5, 6}

    shop.change(users=[insert(id=9)], orders=[delete(id=3), delete(id=6), update(id=4, user_id=3, amount=5)])
    assert (project.value(TOTAL), project.rows("select * from system.quarantine")) == (25, [])
    project.run("verify")


@pytest.mark.parametrize(("on_fail", "status", "total"), [("block", 3, 10), ("quarantine", 0, 11)])
def test_a_check_on_a_source_guards_its_dependants_and_raw_data_lands(project, on_fail, status, total):
    shop = Shop(project, orders={"checks": [{"expect": "amount >= 0", "on_fail": on_fail}]})
    project.model("ads.total", "select sum(amount) as total from ods.orders")
    project.model("ads.view", with_header("select sum(amount) as total from ods.orders", "view: true"))
    shop.change(orders=[GOOD])
    shop.change(status=status, orders=[second(amount=-1), insert(id=3, amount=1)])
    assert (project.value(TOTAL), project.value("select count(*) from ods.orders")) == (total, 3)
    assert project.value("select total from ads.view") == total
    shop.change(orders=[second()])
    assert project.value(TOTAL) == project.value("select total from ads.view") == 16
    project.run("verify")


def test_freshness_fires_when_a_source_goes_silent(project):
    Shop(project, posted=True, orders={"checks": [{"freshness": "1s"}]})
    project.model("ads.total", "select sum(amount) as total from ods.orders")
    process = project.start()
    expect(process, "select state from system.tables where name = 'ads.total'", [("held",)])
    ids = itertools.count()

    def arrives():
        process.post("orders", [insert(id=next(ids), amount=1)])
        return process.rows("select rows from system.tables where name = 'ads.total'") == [
            (1,)
        ] and process.rows(TOTAL) != [(None,)]

    wait_for(arrives, "the model to go on")
    expect(process, "select passed from system.checks", [(False,)])


def test_an_hour_that_is_far_off_yesterdays_holds_the_dependants(project):
    check = {"row_count_change": "30%", "time": "placed_at", "window": "1h", "versus": "1d"}
    shop = Shop(project, orders={"checks": [check, {"freshness": "1h", "time": "placed_at"}]})
    project.model("ads.total", "select count(*) as total from ods.orders")

    def orders(ids, **ago):
        time = datetime.now(UTC).replace(tzinfo=None) - timedelta(minutes=10, **ago)
        return [insert(id=id, placed_at=str(time)) for id in ids]

    errors = shop.change(status=3, orders=orders(range(10), days=1)).stderr
    assert "0 rows in the last 1h, against 10" in errors
    assert "the newest data is from" in errors
    shop.change(status=3, orders=orders(range(10, 16)))
    shop.change(orders=orders([16]))
    assert (project.value(TOTAL), states(project)["ads.total"]) == (17, "current")


def test_no_reader_ever_sees_a_bad_row_between_kills(project):
    Shop(project, posted=True)
    project.settings(flush="50ms")
    checked(project, "expect: amount >= 0")
    project.model("ads.lowest", "select min(amount) as amount from dwd.orders")
    process = project.start()
    process.post("orders", [GOOD])
    expect(process, TOTAL, [(10,)])
    expect(process, "select * from ads.lowest", [(10,)])
    expect(process, "select n from ads.raw", [(1,)])
    project.run("flush")
    done, seen = threading.Event(), {"lakefeed": [], "duckdb": []}

    def lowest(table):
        return f"select min(amount) from {table}"

    def read_lakefeed():
        while not done.is_set():
            try:
                seen["lakefeed"] += process.rows(f"{lowest('dwd.orders')} union all {lowest('ads.lowest')}")
            except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
                done.wait(0.05)

    def read_duckdb():
        scans = [f"iceberg_scan('{project.table_path(table)}')" for table in ["dwd.orders", "ads.lowest"]]
        with duckdb_connection("avro", "iceberg") as duckdb:
            while not done.is_set():
                seen["duckdb"] += duckdb.sql(" union all ".join(map(lowest, scans))).fetchall()

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read_lakefeed), pool.submit(read_duckdb)]
        try:
            for id in range(2, 11):
                process.post("orders", [insert(id=id, amount=-id)])
                if id % 3 == 0:
                    process.kill()
                    process = project.start()
                expect(process, "select n from ads.raw", [(id,)])
                marks = {name: len(rows) for name, rows in seen.items()}
                wait_for(
                    lambda marks=marks: all(len(seen[name]) > marks[name] for name in seen), "both readers"
                )
                process.post("orders", [update(id=id, amount=id)])
            expect(process, TOTAL, [(64,)])
        finally:
            done.set()
        for reader in readers:
            reader.result()
    assert all(amount > 0 for rows in seen.values() for (amount,) in rows)
