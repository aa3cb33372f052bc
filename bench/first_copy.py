"""The first copy of a table of 10 million rows, from the start of the process to readable files.

DuckDB scans the table into zstd Parquet. The server shares the machine with its reader.
"""

import time
from functools import partial
from pathlib import Path

from common import Result, compare, databases, in_fresh_process, parser, peak_memory, run_measured
from harness import Project
from harness.readers import duckdb_connection

ROWS = 10_000_000


def lakefeed(database: databases.Database, folder: Path) -> Result:
    with Project(folder / "project") as project:
        databases.select_orders(project, database)
        finished = run_measured(project.command("run", "--once"), project.env)
        return Result(finished.seconds, finished.peak_bytes, databases.summary_in_lake(project))


def duckdb(kind: str, url: str, folder: Path) -> Result:
    with duckdb_connection(f"{kind}_scanner") as db:
        db.execute("set preserve_insertion_order = false")
        started = time.perf_counter()
        db.execute(f"attach '{url}' as shop (type {kind}, read_only)")
        db.execute(
            f"copy (from shop.orders) to '{folder}/orders' "
            "(format parquet, compression zstd, per_thread_output)"
        )
        seconds, peak_bytes = time.perf_counter() - started, peak_memory()
        summary = db.sql(databases.SUMMARY.format(f"'{folder}/orders/*.parquet'")).fetchall()
        return Result(seconds, peak_bytes, summary)


def main() -> None:
    options = databases.add_option(parser(__doc__)).parse_args()
    rows = int(ROWS * options.scale)
    with databases.shop(options.database) as database:
        databases.load(database, rows)
        systems = {
            "lakefeed": partial(lakefeed, database),
            "duckdb": partial(in_fresh_process, duckdb, database.type, database.url),
        }
        compare(systems, options, rows, expected=databases.summary_in_database(database))


if __name__ == "__main__":
    main()
