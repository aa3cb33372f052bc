"""Batches of 100,000 scattered keys into a table of 10 million rows.

Each batch is a Parquet file, with nine updates to each insert, and is readable by other engines
before the next one starts. The load and the first batch are not timed. Lakefeed is a running
process that takes each file by HTTP, followed by `lakefeed flush`.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

from common import Result, compare, in_fresh_process, parser, peak_memory
from harness import Project, cached
from harness.readers import duckdb_connection

ROWS = 10_000_000
LOAD_FILES = 20
TIMED_BATCHES = 10
# Multiplying by a prime, modulo the table's size, scatters keys and repeats none within a batch.
SCATTER = 2_654_435_761
CHECKSUM = "select count(*), sum(hash(id, user_id, status, amount, note, version)) from {}"


def generate(rows: int, folder: Path) -> None:
    def write(name: str, ids: str, version: int) -> None:
        db.execute(f"""
            copy (
                select id, (hash(id) % 1000000)::bigint as user_id,
                    ['new', 'paid', 'shipped', 'returned'][1 + (hash(id, {version}) % 4)::int] as status,
                    (hash({version}, id) % 100000 / 100)::decimal(12,2) as amount,
                    printf('note %x', hash(id, {version}, 1) >> 24) as note,
                    timestamp '2026-03-01' + to_seconds(id + {version}) as updated_at, {version} as version
                from ({ids}) t(id)
            ) to '{folder}/{name}.parquet' (compression zstd)""")

    updates, inserts = rows * 9 // 1000, rows // 1000
    with duckdb_connection() as db:
        for file in range(LOAD_FILES):
            first, end = rows * file // LOAD_FILES, rows * (file + 1) // LOAD_FILES
            write(f"load-{file:02}", f"from range({first}, {end})", 0)
        for batch in range(TIMED_BATCHES + 1):
            old = f"select (range + {batch * updates // 2}) * {SCATTER} % {rows} from range({updates})"
            new = f"select range + {rows + batch * inserts} from range({inserts})"
            write(f"batch-{batch:02}", f"{old} union all {new}", batch + 1)


def time_batches(data: Path, upsert: Callable[[Path], object]) -> float:
    first, *timed = sorted(data.glob("batch-*.parquet"))
    upsert(first)
    started = time.perf_counter()
    for batch in timed:
        upsert(batch)
    return time.perf_counter() - started


def lakefeed(data: Path, folder: Path) -> Result:
    def post(file: Path) -> None:
        process.request("POST", "/v1/ingest/orders", data=file.read_bytes()).raise_for_status()

    def upsert(batch: Path) -> None:
        post(batch)
        project.run("flush")

    with Project(folder / "project") as project:
        project.settings(sources={"orders": {"type": "http", "format": "parquet", "key": "id"}})
        process = project.start()
        for file in sorted(data.glob("load-*.parquet")):
            post(file)
        project.run("flush")
        process.stop()

        process = project.start()
        seconds = time_batches(data, upsert)
        peak_bytes = peak_memory(process.popen.pid)
    with duckdb_connection("avro", "iceberg") as db:
        checksum = db.sql(CHECKSUM.format(f"iceberg_scan('{project.table_path('ods.orders')}')")).fetchall()
    return Result(seconds, peak_bytes, checksum)


def attach_ducklake(folder: Path) -> duckdb.DuckDBPyConnection:
    db = duckdb_connection("ducklake")
    db.execute(f"attach 'ducklake:{folder}/catalog.ducklake' as lake (data_path '{folder}/data')")
    return db


def ducklake(data: Path, folder: Path) -> Result:
    with attach_ducklake(folder) as db:
        db.execute(f"create table lake.orders as from '{data}/load-*.parquet'")
    return in_fresh_process(merge_into_ducklake, data, folder)


def merge_into_ducklake(data: Path, folder: Path) -> Result:
    def upsert(batch: Path) -> None:
        db.execute(f"""
            merge into lake.orders using '{batch}' using (id)
            when matched then update when not matched then insert""")

    with attach_ducklake(folder) as db:
        db.execute("set preserve_insertion_order = false")
        seconds = time_batches(data, upsert)
        return Result(seconds, peak_memory(), db.sql(CHECKSUM.format("lake.orders")).fetchall())


def delta_rs(data: Path, folder: Path) -> Result:
    from deltalake import write_deltalake

    with duckdb_connection() as db:
        write_deltalake(folder, db.sql(f"from '{data}/load-*.parquet'").to_arrow_reader())
    return in_fresh_process(merge_into_delta, data, folder)


def merge_into_delta(data: Path, folder: Path) -> Result:
    from deltalake import DeltaTable

    def upsert(batch: Path) -> None:
        merge = table.merge(pq.read_table(batch), "s.id = t.id", source_alias="s", target_alias="t")
        merge.when_matched_update_all().when_not_matched_insert_all().execute()

    table = DeltaTable(folder)
    seconds = time_batches(data, upsert)
    peak_bytes = peak_memory()
    with duckdb_connection() as db:
        checksum = db.sql(CHECKSUM.format(f"read_parquet({table.file_uris()})")).fetchall()
    return Result(seconds, peak_bytes, checksum)


def main() -> None:
    options = parser(__doc__, warmups=0).parse_args()
    rows = int(ROWS * options.scale)
    data = cached(f"bench-upsert-{rows}", partial(generate, rows))
    systems = {"lakefeed": lakefeed, "ducklake": ducklake, "delta-rs": delta_rs}
    compare({name: partial(run, data) for name, run in systems.items()}, options, TIMED_BATCHES * rows // 100)


if __name__ == "__main__":
    main()
