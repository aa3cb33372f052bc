"""Scattered upserts into 10 and 100 million keyed rows, and a restart.

Each batch of 100,000 keys is flushed before the next, as in `upsert`.
"""

import statistics
import tempfile
import time
from pathlib import Path

from common import parser
from common.measure import unreclaimable_bytes
from harness import Project
from scattered import Orders

BATCH = 100_000


def measure(project: Project, rows: int, warmups: int, runs: int) -> str:
    orders = Orders(project, rows)
    process = project.start()
    load_seconds = orders.load(process)
    memory, batches = [unreclaimable_bytes(process.popen.pid)], []
    for _ in range(warmups + runs):
        seconds = orders.upsert(process, BATCH)
        started = time.perf_counter()
        project.run("flush")
        batches.append(seconds + time.perf_counter() - started)
        memory.append(unreclaimable_bytes(process.popen.pid))
    orders.check(process)
    process.stop()

    started = time.perf_counter()
    process = project.start()
    assert process.rows("select amount from ods.orders where id = 4711") == [(orders.amounts[4711],)]
    restart_seconds = time.perf_counter() - started
    return (
        f"| {rows:,} | {load_seconds:.1f} s | {statistics.median(batches[warmups:]) * 1000:.0f} ms "
        f"| {max(memory) / 1e6:,.0f} MB | {restart_seconds:.2f} s | {orders.upsert(process, BATCH):.1f} s |"
    )


def main() -> None:
    arguments = parser(__doc__, runs=9, warmups=3)
    arguments.add_argument("--memory", default="2GB", help="the `memory` setting (default 2GB)")
    options = arguments.parse_args()
    print("| Rows | Load | One batch | Unreclaimable memory | Restart to first answer | First batch after |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: |")
    for rows in (10_000_000, 100_000_000):
        with (
            tempfile.TemporaryDirectory(prefix="lakefeed-bench-") as folder,
            Project(Path(folder) / "p") as project,
        ):
            project.settings(memory=options.memory)
            print(measure(project, int(rows * options.scale), options.warmups, options.runs), flush=True)


if __name__ == "__main__":
    main()
