"""Models that run by the clock. The engine's own tests play a week of them on a fake one."""

from datetime import UTC, datetime, time, timedelta

import pytest

from harness import wait_for
from harness.changes import delete, insert
from shop import Shop, expect, states, with_header

IN_INTERVAL = "from ods.orders where placed_at >= $start and placed_at < $end"
DAILY = f"select cast(placed_at as date) as day, sum(amount) as total {IN_INTERVAL} group by 1"
TOTALS = "select total from dws.daily order by day"


@pytest.fixture
def day(project):
    """The date so many days ago, in a zone where midnight is hours away."""
    offset = 12 - datetime.now(UTC).hour
    project.settings(timezone=f"Etc/GMT{-offset:+}")
    today = (datetime.now(UTC) + timedelta(hours=offset)).date()
    return lambda ago: today - timedelta(days=ago)


def order(id, day, amount, at=time(12)):
    return insert(id=id, amount=amount, placed_at=f"{day} {at}")


def daily(project, start, *header, sql=DAILY):
    project.model("dws.daily", with_header(sql, "interval: day", f"start: {start}", *header))


def test_a_backfill_replaces_its_intervals_and_flows_downstream(project, day):
    shop = Shop(project)
    daily(project, day(3))
    project.model("dws.all", "select sum(total) as total from dws.daily")
    doubled = "select day, total * 2 as total from dws.daily where day = cast($start as date)"
    project.model("ads.doubled", with_header(doubled, "interval: day", f"start: {day(3)}"))
    edges = [order(1, day(3), 1, time.max), order(2, day(2), 10, time.min), order(3, day(1), 100)]
    shop.change(orders=[*edges, order(4, day(0), 1000)])
    assert project.rows(TOTALS) == [(1,), (10,), (100,)]

    shop.change(orders=[delete(id=2), order(5, day(3), 2), order(6, day(1), 200)])
    assert project.rows(TOTALS) == [(1,), (10,), (100,)]
    backfill = ["backfill", "dws.daily", "--from", day(3), "--to", day(1)]
    assert "2 intervals" in project.run(*backfill, status=2).stderr
    for _ in range(2):
        project.run(*backfill, "--yes")
        assert project.rows(TOTALS) == [(3,), (100,)]
        assert project.value("select total from dws.all") == 103
        assert project.rows("select total from ads.doubled order by day") == [(6,), (200,)]
    runs = "select kind, count(*) from system.runs where model = 'ads.doubled' group by 1 order by 1"
    assert project.rows(runs) == [("interval", 3), ("redo", 2)]


def test_an_edit_leaves_past_intervals_until_a_backfill(project, day):
    shop = Shop(project)
    daily(project, day(2))
    shop.change(orders=[order(1, day(2), 1), order(2, day(1), 2)])
    daily(
        project, day(2), sql=DAILY.replace("sum(amount) as total", "sum(amount) * 10 as total, count(*) as n")
    )
    shop.change()
    assert project.rows("select total, n from dws.daily order by day") == [(1, None), (2, None)]
    project.run("backfill", "dws.daily", "--from", day(1), "--to", day(-5), "--yes")
    assert project.rows("select total, n from dws.daily order by day") == [(1, None), (20, 1)]


def test_intervals_of_another_length_need_a_rebuild(project, day):
    shop = Shop(project)
    daily(project, day(1))
    shop.change(orders=[order(1, day(1), 1, time(3)), order(2, day(1), 2, time(4))])
    project.model("dws.daily", with_header(DAILY, "interval: hour", f"start: {day(1)}"))
    assert "lakefeed rebuild dws.daily" in shop.change(status=2).stderr
    project.run("backfill", "dws.daily", "--from", day(1), "--to", day(0), "--yes", status=2)
    assert project.rows(TOTALS) == [(3,)]
    project.run("rebuild", "dws.daily", "--yes")
    assert sorted(project.rows(TOTALS)) == [(1,), (2,)]


def test_a_killed_backfill_goes_on_where_it_stopped(project, day):
    shop = Shop(project)
    daily(project, day(1))
    shop.change(orders=[order(ago, day(ago), 1) for ago in range(1, 41)])
    logged = len(list((project.path / "lake/log").iterdir()))
    backfill = project.start("backfill", "dws.daily", "--from", day(40), "--to", day(1), "--yes", wait=False)
    wait_for(
        lambda: len(list((project.path / "lake/log").iterdir())) > logged + 4, "some intervals", interval=0.01
    )
    backfill.kill()
    shop.change()
    assert project.rows("select count(*), sum(total) from dws.daily") == [(40, 40)]
    assert project.rows("select count(*), count(distinct interval_start) from system.runs") == [(40, 40)]


def test_wait_for_holds_an_interval_until_its_data_is_there_and_lookback_takes_late_rows(project, day):
    shop = Shop(project)
    daily(project, day(3), "wait_for: ods.orders.placed_at", "lookback: 1")
    waits = shop.change(orders=[order(1, day(3), 1), order(2, day(2), 10), order(3, day(1), 100)])
    assert "waits for ods.orders.placed_at" in waits.stderr
    assert (project.rows(TOTALS), states(project)["dws.daily"]) == ([(1,), (10,)], "waiting")
    shop.change(orders=[order(4, day(0), 0), order(5, day(2), 20), order(6, day(3), 2)])
    assert project.rows(TOTALS) == [(1,), (30,), (100,)]


def test_a_failing_interval_is_retried_and_then_held(project, day):
    shop = Shop(project)
    daily(project, day(1), "retries: 1", sql=DAILY.replace("sum(amount)", "sum(10 / amount)"))
    assert "zero" in shop.change(status=1, orders=[order(1, day(1), 0)]).stderr
    assert project.rows("select attempt, state from system.runs order by 1") == [(1, "failed"), (2, "failed")]
    shop.change(orders=[order(1, day(1), 5)])
    assert project.rows(TOTALS) == [(2,)]


def test_an_interval_that_outlasts_its_timeout_is_ended(project, day):
    endless = (
        "select count(*) as n, $start as starts from generate_series(1, 1000000000000000) where value % 7 = 8"
    )
    daily(project, day(1), "timeout: 200ms", "retries: 0", sql=endless)
    project.settings()
    assert "timeout of 200ms" in project.run_once(status=1).stderr


def test_as_of_refuses_a_time_before_the_lake(project, day):
    daily(project, day(1), "as_of: ods.orders", "retries: 0")
    assert "no history of ods.orders" in Shop(project).change(status=1, orders=[order(1, day(1), 1)]).stderr


def test_a_scheduled_model_moves_only_at_its_times(project):
    Shop(project, posted=True)
    count = "select count(*) as n from ods.orders"
    project.model("dws.often", with_header(count, "schedule: '* * * * * *'"))
    project.model("dws.seldom", with_header(count, "schedule: '0 0 29 2 *'"))
    project.model("ads.both", "select (select n from dws.often) as often, n as seldom from dws.seldom")
    process = project.start()
    expect(process, "select * from ads.both", [(0, 0)])
    process.post("orders", [insert(id=1)])
    expect(process, "select * from ads.both", [(1, 0)])
    process.stop()

    project.run("verify")
    project.run("rebuild", "dws.seldom", "--yes")
    assert project.rows("select * from ads.both") == [(1, 1)]
