"""4 million JSON events: drop repeats, join to products, sum by day, category and region.

Each system stores the raw, the joined and the summed table as zstd Parquet. Lakefeed's time is
that of `lakefeed run --once`, from start to exit. The peers' times leave out their start-up.
"""

import time
from functools import partial
from pathlib import Path

from common import Result, compare, in_fresh_process, parser, peak_memory, run_measured
from harness import Project, cached
from harness.readers import duckdb_connection

EVENTS = 4_000_000
FILES = 4
PRODUCTS = 100_000
TABLES = ["ods.events", "dwd.events", "dws.sales"]
EVENT_COLUMNS = {
    "event_id": "varchar",
    "event_time": "timestamp",
    "event_type": "varchar",
    "user_id": "bigint",
    "session_id": "varchar",
    "product_id": "bigint",
    "price": "decimal(12,2)",
    "quantity": "int",
    "region": "varchar",
    "device": "varchar",
    "page": "varchar",
}
DETAIL = f"""
    select {", ".join(f"e.{column}" for column in EVENT_COLUMNS)}, p.category, p.brand
    from ods.events e left join ods.products p on e.product_id = p.product_id"""
SALES = """
    select cast(event_time as date) as dt, category, region, count(*) as events, sum(price * quantity) as gmv
    from dwd.events group by 1, 2, 3"""


def generate(events: int, folder: Path) -> None:
    """Every field is a function of n. One line in a hundred repeats the n of an earlier line."""
    with duckdb_connection() as db:
        db.execute("create macro pick(n, salt, choices) as (hash(hash(n) + salt::hugeint) % choices)::bigint")
        db.execute(f"""
            copy (select n as product_id, 'category-' || pick(n, 1, 40) as category,
                         'brand-' || pick(n, 2, 2000) as brand
                  from range({PRODUCTS}) t(n)) to '{folder}/products.csv'""")
        for file in range(FILES):
            db.execute(f"""
                copy (
                    select md5(n::varchar)::uuid as event_id,
                        strftime(timestamp '2026-03-01' + to_milliseconds(n * 604800000 // {events}),
                                 '%Y-%m-%dT%H:%M:%S.%g') as event_time,
                        ['view', 'view', 'view', 'click', 'order'][1 + pick(n, 3, 5)] as event_type,
                        pick(n, 4, 1000000) as user_id,
                        printf('s%08x', hash(pick(n, 4, 1000000), n // 100000) >> 32) as session_id,
                        pick(n, 5, {PRODUCTS + PRODUCTS // 50}) as product_id,
                        (pick(n, 6, 50000) / 100)::decimal(12,2) as price,
                        1 + pick(n, 7, 5) as quantity,
                        'region-' || pick(n, 8, 30) as region,
                        ['ios', 'android', 'web'][1 + pick(n, 9, 3)] as device,
                        '/products/' || pick(n, 5, {PRODUCTS + PRODUCTS // 50}) || '?ref=home' as page
                    from (select if(line % 100 = 99, (hash(line) % line)::bigint // 100 * 100, line) as n
                          from range({events * file // FILES}, {events * (file + 1) // FILES}) t(line))
                ) to '{folder}/events-{file}.jsonl' (format json)""")


def answer(raw: str, detail: str, sales: str) -> object:
    """What DuckDB finds in the three stored tables."""
    with duckdb_connection("avro", "iceberg") as db:
        queries = [
            f"select count(*), sum(hash(event_id)) from {raw}",
            f"select count(*), sum(hash(event_id, user_id, page, brand)) from {detail}",
            f"select dt, category, region, events, gmv from {sales} order by all",
        ]
        return [db.sql(query).fetchall() for query in queries]


def lakefeed(data: Path, folder: Path, headers: tuple[str, str] = ("", "")) -> Result:
    project = Project(folder / "project")
    events = {"path": f"{data}/events-*.jsonl", "key": "event_id", "keep": "first", "columns": EVENT_COLUMNS}
    products = {"path": f"{data}/products.csv", "key": "product_id"}
    project.settings(
        sources={"events": {"type": "files", **events}, "products": {"type": "files", **products}}
    )
    project.model("dwd.events", headers[0] + DETAIL)
    project.model("dws.sales", headers[1] + SALES)
    run = run_measured(project.command("run", "--once"), project.env)
    stored = [f"iceberg_scan('{project.table_path(table)}')" for table in TABLES]
    return Result(run.seconds, run.peak_bytes, answer(*stored))


def duckdb_job(data: Path, folder: Path) -> tuple[float, int]:
    db = duckdb_connection()
    db.execute(
        "set preserve_insertion_order = false; create schema ods; create schema dwd; create schema dws"
    )
    started = time.perf_counter()
    # Deleting the few repeats measured faster than DISTINCT ON, QUALIFY or a semi join.
    db.execute(f"""
        create table ods.products as from '{data}/products.csv';
        create table ods.events as from read_json('{data}/events-*.jsonl', columns = {EVENT_COLUMNS});
        delete from ods.events e
        using (select event_id, min(rowid) as kept from ods.events group by 1 having count(*) > 1) repeats
        where e.event_id = repeats.event_id and e.rowid <> repeats.kept;
        create view dwd.events as {DETAIL};
        create view dws.sales as {SALES}""")
    for table in TABLES:
        db.execute(f"copy {table} to '{folder}/{table}.parquet' (compression zstd, compression_level 1)")
    return time.perf_counter() - started, peak_memory()


def clickhouse_job(data: Path, folder: Path) -> tuple[float, int]:
    from chdb.session import Session

    types = EVENT_COLUMNS | {"event_time": "DateTime64(3, \\'UTC\\')"}
    structure = ", ".join(f"{name} {kind}" for name, kind in types.items())
    session = Session()
    session.query("create database ods; create database dwd; create database dws")
    session.query("""
        set join_use_nulls = 1, output_format_parquet_compression_method = 'zstd',
            output_format_compression_level = 1""")
    started = time.perf_counter()
    session.query(f"""
        create table ods.products engine = Memory as select * from file('{data}/products.csv');
        create table ods.events engine = Memory as
            select * from file('{data}/events-*.jsonl', JSONEachRow, '{structure}') limit 1 by event_id;
        create view dwd.events as {DETAIL};
        create view dws.sales as {SALES}""")
    for table in TABLES:
        session.query(f"insert into function file('{folder}/{table}.parquet') select * from {table}")
    return time.perf_counter() - started, peak_memory()


def peer(job: str, data: Path, folder: Path) -> Result:
    seconds, peak_bytes = in_fresh_process(PEERS[job], data, folder)
    return Result(seconds, peak_bytes, answer(*[f"'{folder}/{table}.parquet'" for table in TABLES]))


PEERS = {"duckdb": duckdb_job, "clickhouse": clickhouse_job}


def main() -> None:
    options = parser(__doc__).parse_args()
    events = int(EVENTS * options.scale)
    data = cached(f"bench-events-{events}", partial(generate, events))
    systems = {"lakefeed": partial(lakefeed, data)} | {name: partial(peer, name, data) for name in PEERS}
    compare(systems, options, events, "events")


if __name__ == "__main__":
    main()
