"""One transaction that inserts 10 million rows, taken from the log with `memory: 1GB`.

It fails if the process's own memory, without mapped files, ever passes the setting, or if a query
sees part of the transaction.
"""

import tempfile
import time
from pathlib import Path

from common import databases, parser, peak_memory
from common.measure import unreclaimable_bytes
from harness import Project

ROWS = 10_000_000
MEMORY_BYTES = 1_000_000_000


def main() -> None:
    options = databases.add_option(parser(__doc__)).parse_args()
    rows = int(ROWS * options.scale)
    with (
        databases.shop(options.database) as database,
        tempfile.TemporaryDirectory() as folder,
        Project(Path(folder) / "project") as project,
    ):
        databases.select_orders(project, database)
        project.settings(memory="1GB")
        project.model("dws.total", "select count(*) as orders, sum(amount) as amount from ods.orders")
        project.run_once()
        process = project.start()
        database.execute(databases.insert_orders(database, databases.first_ids(rows)))
        started, peak_bytes, counts = time.perf_counter(), 0, set()
        both = "select (select count(*) from ods.orders), (select orders from dws.total)"
        while (rows, rows) not in counts:
            for _ in range(10):
                time.sleep(0.02)
                peak_bytes = max(peak_bytes, unreclaimable_bytes(process.popen.pid))
            counts.update(process.rows(both))
        seconds, resident_bytes = time.perf_counter() - started, peak_memory(process.popen.pid)
        project.run("flush")
        print(f"{rows:,} rows in {seconds:.1f} s from the commit to the model")
        print(
            f"peak memory: {peak_bytes / 1e6:,.0f} MB own, {resident_bytes / 1e6:,.0f} MB with mapped files"
        )
        assert {count for pair in counts for count in pair} <= {0, rows}, counts
        assert databases.summary_in_lake(project) == databases.summary_in_database(database)
        assert peak_bytes <= MEMORY_BYTES


if __name__ == "__main__":
    main()
