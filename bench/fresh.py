"""From a commit in MySQL through examples/orders to ClickHouse, at 20,000 changes a second.

Each transaction inserts 60 orders, for users of whom a few are very busy, and updates 40 scattered
recent ones. Its delay runs from just before its COMMIT is sent until a read of `ads.daily` returns
that includes it. That read is also the dashboard's; it comes every 20 ms, which the delay includes.
A second reader does the same with ClickHouse's copy, every 50 ms. ClickHouse is its engine in chdb
behind the tests' HTTP front. It, MySQL, the writer and the readers share the machine with Lakefeed.
"""

import argparse
import http.client
import json
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from common import peak_memory
from harness import REPOSITORY, Process, Project, wait_until_equal
from servers.clickhouse import ClickHouse
from servers.mysql import MySqlDatabase, MySqlServer

EXAMPLE = REPOSITORY / "examples/orders"
INSERTS, UPDATES = 60, 40
USERS, PRODUCTS = 100_000, 1000
RECENT_ORDERS = 100_000
LAKE_READ_SECONDS, CLICKHOUSE_READ_SECONDS = 0.02, 0.05
WARM_UP_SECONDS = 5
WALL = "select orders, cast(revenue as varchar), buyers from ads.daily order by dt"
WALL_IN_CLICKHOUSE = "select orders, toDecimalString(revenue, 2), buyers from wall.daily final order by dt"
WALL_IN_MYSQL = """
    set time_zone = '+08:00';
    select count(*), cast(sum(amount) as char), count(distinct user_id)
    from orders group by date(created_at) order by date(created_at)"""


def load(shop: MySqlDatabase, orders: int) -> None:
    shop.execute((EXAMPLE / "shop.sql").read_text())
    shop.execute(f"""
        insert into orders (id, user_id, product_id, amount)
        select u.id * {PRODUCTS} + p.id + 1, floor({USERS} * pow(rand(1), 4)), p.id, p.price
        from users u straight_join products p where u.id < {orders // PRODUCTS}""")


def write(shop: MySqlDatabase, orders: int, rate: int, seconds: float) -> list[float]:
    """Returns when each transaction's COMMIT was sent."""
    rng, commits, interval = random.Random(1), [], (INSERTS + UPDATES) / rate
    with shop.connect() as connection, connection.cursor() as cursor:
        connection.autocommit(False)
        started = time.monotonic()
        for number in range(int(seconds / interval)):
            time.sleep(max(0, started + number * interval - time.monotonic()))
            recent = rng.sample(range(max(0, orders - RECENT_ORDERS) + 1, orders + 1), UPDATES)
            rows = (
                f"({orders + n + 1},{int(USERS * rng.random() ** 4)},{int(PRODUCTS * rng.random())},9.99)"
                for n in range(INSERTS)
            )
            cursor.execute(f"insert into orders (id, user_id, product_id, amount) values {','.join(rows)}")
            paid = "update orders set status = 'paid', amount = amount + 1"
            cursor.execute(f"{paid} where id in ({','.join(map(str, recent))})")
            commits.append(time.monotonic())
            connection.commit()
            orders += INSERTS
    return commits


def lake_reader(process: Process) -> Callable[[], int]:
    """Gives the orders that the wall shows."""
    connection = http.client.HTTPConnection(process.url.removeprefix("http://"))
    headers = {"Authorization": f"Bearer {process.token}", "Content-Type": "application/json"}

    def read() -> int:
        connection.request("POST", "/v1/sql", json.dumps({"query": WALL}).encode(), headers)
        return sum(row[0] for row in json.load(connection.getresponse())["rows"])

    return read


def watch(read: Callable[[], int], interval: float, writer: Future[list[float]], orders: int) -> np.ndarray:
    """Until the last transaction shows: when each read began and ended, and the orders in it."""
    reads = [(0.0, 0.0, 0)]
    while not writer.done() or reads[-1][2] < orders + INSERTS * len(writer.result()):
        time.sleep(max(0, reads[-1][0] + interval - time.monotonic()))
        began, shown = time.monotonic(), read()
        reads.append((began, time.monotonic(), shown))
    return np.array(reads).T


def measure(shop: MySqlDatabase, process: Process, wall: ClickHouse, options: argparse.Namespace) -> None:
    readers = {
        "the top model": (lake_reader(process), LAKE_READ_SECONDS),
        "ClickHouse": (lambda: sum(row[0] for row in wall.rows(WALL_IN_CLICKHOUSE)), CLICKHOUSE_READ_SECONDS),
    }
    with ThreadPoolExecutor(1 + len(readers)) as pool:
        writer = pool.submit(write, shop, options.orders, options.rate, WARM_UP_SECONDS + options.seconds)
        watchers = {name: pool.submit(watch, *how, writer, options.orders) for name, how in readers.items()}
    commits = np.array(writer.result())
    timed_from = commits[0] + WARM_UP_SECONDS
    timed = commits[commits >= timed_from]

    print("| | p50 | p95 | p99 | Worst |\n| --- | ---: | ---: | ---: | ---: |")
    for place, watcher in watchers.items():
        began, ended, shown = watcher.result()
        visible = ended[np.searchsorted(shown, options.orders + INSERTS * np.arange(1, len(commits) + 1))]
        for name, seconds in [
            (f"Commit to {place}", (visible - commits)[commits >= timed_from]),
            (f"Read of {place}", (ended - began)[began >= timed_from]),
        ]:
            figures = (f"{value * 1000:,.1f} ms" for value in np.percentile(seconds, [50, 95, 99, 100]))
            print(f"| {name} | {' | '.join(figures)} |")
    span = timed[-1] - timed[0]
    rate, peak_bytes = (len(timed) - 1) * (INSERTS + UPDATES) / span, peak_memory(process.popen.pid)
    print(f"\n{rate:,.0f} changes/s for {span:.0f} s. Peak memory {peak_bytes / 1e6:,.0f} MB.")


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    arguments.add_argument("--seconds", type=float, default=600, help="timed length (default 600)")
    arguments.add_argument("--rate", type=int, default=20_000, help="changes a second (default 20000)")
    arguments.add_argument(
        "--orders", type=int, default=1_000_000, help="orders at the start (default 1000000)"
    )
    options = arguments.parse_args()
    options.orders -= options.orders % PRODUCTS

    with (
        tempfile.TemporaryDirectory(prefix="lakefeed-bench-") as folder,
        MySqlServer(
            "mysql", Path(folder), ["--innodb-buffer-pool-size=2G", "--innodb-redo-log-capacity=2G"]
        ) as server,
        ClickHouse() as wall,
        Project(Path(folder) / "project") as project,
    ):
        shop = server.create_database()
        load(shop, options.orders)
        project.copy_from(EXAMPLE)
        project.env |= {"SHOP_URL": shop.url, "CLICKHOUSE_URL": wall.url, "LAKEFEED_ENV": "wall"}
        project.run_once()
        process = project.start()
        measure(shop, process, wall, options)
        wait_until_equal(lambda: process.rows(WALL), shop.execute(WALL_IN_MYSQL))
        wait_until_equal(lambda: wall.rows(WALL_IN_CLICKHOUSE), shop.execute(WALL_IN_MYSQL))
        print("The wall equals the database, in the lake and in ClickHouse.")


if __name__ == "__main__":
    main()
