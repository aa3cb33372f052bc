"""examples/orders, step by step as its README has it."""

from harness import REPOSITORY, wait_until_equal
from harness.agreement import assert_second_run_changes_no_rows

EXAMPLE = REPOSITORY / "examples/orders"
WALL = "select cast(dt as varchar), orders, cast(revenue as varchar), buyers from ads.daily order by 1"
WALL_IN_CLICKHOUSE = "select dt, orders, toDecimalString(revenue, 2), buyers from wall.daily final order by 1"
WALL_IN_MYSQL = """
    set time_zone = '+08:00';
    select cast(date(created_at) as char), count(*), cast(sum(amount) as char), count(distinct user_id)
    from orders where status <> 'cancelled' group by 1 order by 1"""


def test_the_wall_equals_the_database(project, mysql_server, clickhouse):
    def wall_follows():
        wait_until_equal(lambda: process.rows(WALL), shop.execute(WALL_IN_MYSQL))
        wait_until_equal(lambda: clickhouse.rows(WALL_IN_CLICKHOUSE), shop.execute(WALL_IN_MYSQL))

    def state_of(table):
        return process.rows(f"select state from system.tables where name = '{table}'")[0][0]

    shop = mysql_server.create_database()
    shop.execute((EXAMPLE / "shop.sql").read_text())
    # Either side of midnight in the project's zone, and on one day in UTC.
    shop.execute("""
        call place_orders(500);
        set time_zone = '+00:00';
        update orders set created_at = '2026-03-01 15:59:59' + interval id % 2 second where id <= 150""")
    project.copy_from(EXAMPLE)
    project.env |= {"SHOP_URL": shop.url, "CLICKHOUSE_URL": clickhouse.url, "LAKEFEED_ENV": "wall"}
    project.run("check")
    process = project.start()
    wall_follows()
    assert [row[:2] for row in process.rows(WALL)[:2]] == [("2026-03-01", 75), ("2026-03-02", 75)]
    assert list(project.sql("select * from ods.users limit 1")[0]) == ["id", "region", "_ingested_at"]
    assert process.rows("select distinct refresh from system.tables where name not like 'ods.%'") == [
        ("incremental",)
    ]

    shop.execute("""
        update products set category = 'toys' where category = 'games';
        update orders set status = 'cancelled' where id <= 100""")
    wall_follows()
    categories = process.rows("select distinct category from dws.sales_by_minute order by 1")
    assert categories == [("books",), ("food",), ("garden",), ("tools",), ("toys",)]

    last_good = process.rows(WALL)
    shop.execute("update orders set amount = -1 where id = 200")
    wait_until_equal(lambda: state_of("dwd.orders"), "held")
    assert process.rows(WALL) == last_good
    shop.execute("update orders set amount = 1 where id = 200")
    wall_follows()

    process.kill()
    shop.execute("call place_orders(300)")
    process = project.start()
    wall_follows()
    project.run("verify", "--source")
    assert_second_run_changes_no_rows(project)
