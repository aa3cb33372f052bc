"""What one change to the `orders` model costs at 2 million orders, and at ten times as many.

The change is the same size both times: 30,000 new orders and 20,000 updates of scattered old ones,
sent as Parquet by HTTP. The time runs until the model is committed. Users grow with the orders.
"""

import io
import statistics
import tempfile
import time
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

from against_duckdb import send, wait_until_current
from common import parser
from common.measure import unreclaimable_bytes
from harness import Project
from harness.readers import duckdb_connection
from orders import COLUMNS, KEYS, ORDERS, SPENDING

ADDED, UPDATED = 30_000, 20_000
LOAD_BATCH = 500_000


def parquet(db: duckdb.DuckDBPyConnection, query: str) -> bytes:
    body = io.BytesIO()
    pq.write_table(db.sql(query).to_arrow_table(), body, use_dictionary=False)
    return body.getvalue()


def measure(project: Project, orders: int, warmups: int, runs: int) -> tuple[float, int]:
    """The median seconds of a change, and the most unreclaimable memory seen after any batch."""
    db = duckdb_connection()
    users = orders // 20
    db.execute(f"""
        create macro pick(n, salt, choices) as (hash(xor(hash(n), salt::ubigint)) % choices::ubigint)::bigint;
        create macro an_order(n, version) as {{
            order_id: n, user_id: floor({users} * (pick(n, 1, 1000000) / 1e6) ** 3)::bigint,
            product_id: pick(n, 2, 10000), quantity: 1 + pick(n, 3, 5),
            amount: (pick(n, 4 + version, 100000) / 100)::decimal(12,2), status: 'new'}}""")
    project.settings(
        sources={
            table: {"type": "http", "format": "parquet", "key": KEYS[table], "columns": columns}
            for table, columns in COLUMNS.items()
        }
    )
    project.model("dws.spending", SPENDING.format(schema="ods."))
    process = project.start()
    memory = []

    def apply(table: str, query: str) -> float:
        body = parquet(db, query)
        started = time.perf_counter()
        send(process, table, body)
        wait_until_current(process, 1)
        seconds = time.perf_counter() - started
        memory.append(unreclaimable_bytes(process.popen.pid))
        return seconds

    apply("users", f"select n as user_id, 'region-' || pick(n, 9, 30) as region from range({users}) t(n)")
    for first in range(0, orders, LOAD_BATCH):
        apply(
            "orders",
            f"select unnest(an_order(n, 0)) from range({first}, {min(orders, first + LOAD_BATCH)}) t(n)",
        )
    project.run("flush")

    seconds = []
    for run in range(warmups + runs):
        first = orders + run * ADDED
        updated = f"select pick(n, {100 + run}, {orders}) from range({UPDATED}) t(n)"
        ids = f"from range({first}, {first + ADDED}) union {updated}"
        seconds.append(apply("orders", f"select unnest(an_order(n, {run + 1})) from ({ids}) t(n)"))
    totals = "select sum(order_count), sum(spent) from dws.spending"
    assert process.rows(totals) == process.rows("select count(*), sum(amount) from ods.orders")
    return statistics.median(seconds[warmups:]), max(memory)


def main() -> None:
    options = parser(__doc__, runs=9, warmups=3).parse_args()
    print("| Orders | One change | Against the first | Unreclaimable memory |\n| ---: | ---: | ---: | ---: |")
    medians = []
    for orders in [int(ORDERS * options.scale * factor) for factor in (1, 10)]:
        with (
            tempfile.TemporaryDirectory(prefix="lakefeed-bench-") as folder,
            Project(Path(folder) / "p") as project,
        ):
            seconds, memory = measure(project, orders, options.warmups, options.runs)
        medians.append(seconds)
        print(
            f"| {orders:,} | {seconds * 1000:.0f} ms | {seconds / medians[0]:.2f}x | {memory / 1e6:,.0f} MB |"
        )


if __name__ == "__main__":
    main()
