"""3.1 million Debezium changes to orders and users, joined and summed for each user.

A few users have thousands of times the orders of the rest. Lakefeed is a running process that takes
50,000 changes at a time by HTTP, and brings the model up to date before it is sent more. It stores
all three tables, and its time includes the last flush. Flink reads the same changes from files,
stores nothing, and folds its output into one checksum row. Its time leaves out start-up and planning.
"""

import json
import re
import time
from functools import partial
from pathlib import Path

from common import Result, compare, parser, peak_memory
from common.flink import run_flink
from harness import Project, cached, wait_for
from harness.readers import duckdb_connection

ORDERS = 2_000_000
BATCH = 50_000
PARTITIONS = 2
COLUMNS = {
    "users": {"user_id": "bigint", "name": "varchar", "region": "varchar"},
    "orders": {
        "order_id": "bigint",
        "user_id": "bigint",
        "product_id": "bigint",
        "quantity": "int",
        "amount": "decimal(12,2)",
        "status": "varchar",
    },
}
KEYS = {"users": "user_id", "orders": "order_id"}
SPENDING = """
    select o.user_id, u.region, count(*) as order_count, sum(o.quantity) as items, sum(o.amount) as spent,
        count(distinct o.product_id) as products, max(o.amount) as largest
    from {schema}orders o join {schema}users u on o.user_id = u.user_id
    group by o.user_id, u.region"""
CHECKSUM = """
    select count(*) as users, sum(order_count * user_id) as order_count, sum(items * user_id) as items,
        sum(cast(spent * 100 as bigint) * user_id) as spent, sum(products * user_id) as products,
        sum(cast(largest * 100 as bigint) * char_length(region)) as largest
    from {}"""

# These measured faster than two phases, larger mini-batches or none.
FLINK_SETTINGS = {"table.optimizer.agg-phase-strategy": "ONE_PHASE", "table.exec.mini-batch.size": "5000"}


def generate(orders: int, folder: Path) -> None:
    """Four orders in ten are updated some time after they are placed, and one of those four is deleted."""
    users = orders // 20
    with duckdb_connection() as db:
        db.execute(f"""
            create macro pick(n, salt, choices) as (hash(hash(n) + salt::hugeint) % choices)::bigint;
            create macro an_order(n, version) as {{
                order_id: n, user_id: floor({users} * (pick(n, 1, 1000000) / 1e6) ** 3)::bigint,
                product_id: pick(n, 2, 10000), quantity: 1 + pick(n, 3 + version, 5),
                amount: (pick(n, 5 + version, 100000) / 100)::decimal(12,2),
                status: ['new', 'paid'][1 + version]}};
            create table users as
                select n as user_id, 'user ' || n as name, 'region-' || pick(n, 9, 30) as region
                from range({users}) t(n);
            create view orders as
                select unnest(an_order(n, (n % 10 < 4)::int)) from range({orders}) t(n) where n % 10 > 0;
            create table users_changes as
                select null as before, users as after, 'c' as op, user_id as ts_ms from users order by ts_ms;
            create table orders_changes as
                with placed as (select n, 1 + pick(n, 7, {orders // 10}) as delay from range({orders}) t(n))
                select null as before, an_order(n, 0) as after, 'c' as op, n as ts_ms from placed
                union all select an_order(n, 0), an_order(n, 1), 'u', n + delay from placed where n % 10 < 4
                union all select an_order(n, 1), null, 'd', n + 2 * delay from placed where n % 10 = 0
                order by ts_ms, op, after, before""")

        envelope = "before, after, {db: 'shop'} as source, op, 1772323200000 + ts_ms as ts_ms"
        for table, changes in [("users", users), ("orders", orders * 3 // 2)]:
            (folder / table).mkdir()
            select = f"select {envelope} from {table}_changes"
            for first in range(0, changes, BATCH):
                db.execute(f"""
                    copy ({select} where rowid >= {first} and rowid < {first + BATCH})
                    to '{folder}/{table}-{first:010}.json'""")
            # As in a partitioned topic, Flink can read these side by side and keep each order's history.
            key = "after.user_id" if table == "users" else "coalesce(after.order_id, before.order_id) // 10"
            for partition in range(PARTITIONS):
                db.execute(f"""
                    copy ({select} where ({key}) % {PARTITIONS} = {partition})
                    to '{folder}/{table}/{partition}.json'""")
        [checksum] = db.sql(CHECKSUM.format(f"({SPENDING.format(schema='')})")).fetchall()
    (folder / "checksum").write_text(json.dumps(checksum))


def lakefeed(data: Path, folder: Path, header: str = "") -> Result:
    def caught_up() -> bool:
        return process.rows("select state from system.tables where name = 'dws.spending'") == [("current",)]

    with Project(folder / "project") as project:
        project.settings(
            sources={
                table: {"type": "http", "format": "debezium", "key": KEYS[table], "columns": columns}
                for table, columns in COLUMNS.items()
            }
        )
        project.model("dws.spending", header + SPENDING.format(schema="ods."))
        process = project.start()
        wait_for(caught_up, "the empty model")

        started = time.perf_counter()
        for table in COLUMNS:
            for batch in sorted(data.glob(f"{table}-*.json")):
                process.request("POST", f"/v1/ingest/{table}", data=batch.read_bytes()).raise_for_status()
                wait_for(caught_up, "the model", interval=0.005)
        project.run("flush")
        seconds = time.perf_counter() - started
        peak_bytes = peak_memory(process.popen.pid)
    with duckdb_connection("avro", "iceberg") as db:
        [checksum] = db.sql(
            CHECKSUM.format(f"iceberg_scan('{project.table_path('dws.spending')}')")
        ).fetchall()
    return Result(seconds, peak_bytes, list(checksum))


def flink(data: Path, folder: Path) -> Result:
    sources = [
        f"""create table {table} (
                {", ".join(f"{name} {kind}" for name, kind in columns.items())},
                primary key ({KEYS[table]}) not enforced
            ) with ('connector' = 'filesystem', 'path' = '{data / table}', 'format' = 'debezium-json')"""
        for table, columns in COLUMNS.items()
    ]
    checksum = CHECKSUM.format(f"({SPENDING.format(schema='')})")
    job = f"create table checksums with ('connector' = 'print') as {checksum}"
    run = run_flink(folder, [*sources, job], FLINK_SETTINGS)
    last = re.findall(r"\+[IU](\[.*\])", run.stdout)[-1]
    return Result(run.seconds, run.peak_bytes, json.loads(last))


def main() -> None:
    options = parser(__doc__, warmups=0).parse_args()
    orders = int(ORDERS * options.scale)
    data = cached(f"bench-orders-{orders}", partial(generate, orders))
    systems = {"lakefeed": partial(lakefeed, data), "flink": partial(flink, data)}
    expected = json.loads((data / "checksum").read_text())
    compare(systems, options, orders * 3 // 2 + orders // 20, "changes", expected)


if __name__ == "__main__":
    main()
