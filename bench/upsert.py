"""Batches of 100,000 scattered keys into a table of 10 million rows.

Each batch is a Parquet file, with nine updates to each insert, and is readable by other engines
before the next one starts. The load and the first batch are not timed. Lakefeed is a running
process that takes each file by HTTP, followed by `lakefeed flush`. As `lakefeed-hudi` it waits
for its `hudi` sink to commit the batch instead. Neither Hudi table is compacted in that time.
"""

import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from common import Result, compare, in_fresh_process, parser, peak_memory
from harness import Process, Project, cached, wait_for
from harness.readers import duckdb_connection
from servers.spark import start_spark

ROWS = 10_000_000
LOAD_FILES = 20
TIMED_BATCHES = 10
# Multiplying by a prime, modulo the table's size, scatters keys and repeats none within a batch.
SCATTER = 2_654_435_761
CHECKSUM = "select count(*), sum(hash(id, user_id, status, amount, note, version)) from {}"
# With a bucket index, an upsert appends to log files and looks nothing up.
HUDI_OPTIONS = {
    "hoodie.table.name": "orders",
    "hoodie.datasource.write.table.type": "MERGE_ON_READ",
    "hoodie.datasource.write.recordkey.field": "id",
    "hoodie.index.type": "BUCKET",
    "hoodie.bucket.index.num.buckets": "4",
    "hoodie.combine.before.upsert": "false",
    "hoodie.metadata.enable": "false",
    "hoodie.embed.timeline.server": "false",
    "hoodie.compact.inline": "false",
    "hoodie.clean.automatic": "false",
    "hoodie.parquet.compression.codec": "zstd",
}
SPARK_SETTINGS = {
    "spark.driver.memory": "6g",
    "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
    "spark.sql.shuffle.partitions": 4,
    # Hudi's Python reader, which checks the result, fails on timestamps without a zone.
    "spark.sql.parquet.inferTimestampNTZ.enabled": "false",
    "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
}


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


def post(process: Process, file: Path) -> None:
    process.request("POST", "/v1/ingest/orders", data=file.read_bytes()).raise_for_status()


def load_lake(data: Path, project: Project) -> None:
    project.settings(sources={"orders": {"type": "http", "format": "parquet", "key": "id"}})
    process = project.start()
    for file in sorted(data.glob("load-*.parquet")):
        post(process, file)
    project.run("flush")
    process.stop()


def lakefeed(data: Path, folder: Path) -> Result:
    def upsert(batch: Path) -> None:
        post(process, batch)
        project.run("flush")

    with Project(folder / "project") as project:
        load_lake(data, project)
        process = project.start()
        seconds = time_batches(data, upsert)
        peak_bytes = peak_memory(process.popen.pid)
    with duckdb_connection("avro", "iceberg") as db:
        checksum = db.sql(CHECKSUM.format(f"iceberg_scan('{project.table_path('ods.orders')}')")).fetchall()
    return Result(seconds, peak_bytes, checksum)


def lakefeed_hudi(data: Path, folder: Path) -> Result:
    def commits() -> set[Path]:
        return set(table.glob(".hoodie/timeline/*.deltacommit"))

    def upsert(batch: Path) -> None:
        before = commits()
        post(process, batch)
        wait_for(lambda: commits() - before, "the Hudi commit", interval=0.005)

    table = folder / "hudi/ods/orders"
    sink = {"path": str(folder / "hudi"), "tables": ["ods.orders"], "every": "1ms", "compact_after": 100}
    with Project(folder / "project") as project:
        load_lake(data, project)
        project.settings(sinks={"hudi": {"type": "hudi", **sink}})
        project.run_once()
        process = project.start()
        seconds = time_batches(data, upsert)
        peak_bytes = peak_memory(process.popen.pid)
    return Result(seconds, peak_bytes, hudi_checksum(table))


def hudi_checksum(table: Path) -> object:
    from hudi import HudiTable

    with duckdb_connection() as db:
        db.register("orders", pa.Table.from_batches(HudiTable(str(table)).read()))
        return db.sql(CHECKSUM.format("orders")).fetchall()


def spark_hudi(data: Path, folder: Path) -> Result:
    # The load takes minutes and is not timed, so it is done once.
    loaded = cached(f"{data.name}-hudi", partial(in_fresh_process, load_into_hudi, data))
    shutil.copytree(loaded / "orders", folder / "orders")
    seconds, peak_bytes = in_fresh_process(upsert_into_hudi, data, folder)
    return Result(seconds, peak_bytes, hudi_checksum(folder / "orders"))


def write_hudi(spark: Any, folder: Path, operation: str, files: Path) -> None:
    writer = spark.read.parquet(str(files)).write.format("hudi").options(**HUDI_OPTIONS)
    writer.option("hoodie.datasource.write.operation", operation).mode("append").save(f"{folder}/orders")


def load_into_hudi(data: Path, folder: Path) -> None:
    with start_spark(folder, SPARK_SETTINGS) as spark:
        write_hudi(spark, folder, "bulk_insert", data / "load-*.parquet")


def upsert_into_hudi(data: Path, folder: Path) -> tuple[float, int]:
    with start_spark(folder, SPARK_SETTINGS) as spark:
        seconds = time_batches(data, partial(write_hudi, spark, folder, "upsert"))
        return seconds, peak_memory(spark._jvm.ProcessHandle.current().pid())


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
    systems = {
        "lakefeed": lakefeed,
        "lakefeed-hudi": lakefeed_hudi,
        "ducklake": ducklake,
        "delta-rs": delta_rs,
        "spark-hudi": spark_hudi,
    }
    compare({name: partial(run, data) for name, run in systems.items()}, options, TIMED_BATCHES * rows // 100)


if __name__ == "__main__":
    main()
