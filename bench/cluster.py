"""Large work on one-thread executors, at one and at two, beside one process that does it alone.

The data is TPC-H at scale 1 in a folder. Each executor is pinned to a core, and the scheduler and
the writer share those cores. `alone` is a process without `cluster`, pinned to one core or to two.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tpch_workload as tpch
from common import parser
from harness import Process, Project, cached
from harness.readers import duckdb_connection
from query import load
from refresh import generate
from servers.cluster import Cluster

# By name, the cores and whether each has an executor.
SETUPS = {
    "alone, 1 core": (1, False),
    "1 executor": (1, True),
    "2 executors": (2, True),
    "alone, 2 cores": (2, False),
}
LINES = """
    select l_orderkey, l_linenumber, o_custkey, o_orderdate, l_extendedprice * (1 - l_discount) as revenue
    from ods.lineitem join ods.orders on l_orderkey = o_orderkey"""
SUMMARIES = [
    "select count(*), sum(o_custkey), sum(revenue) from dwd.lines",
    "select count(*), sum(l_orderkey), sum(l_quantity) from ods.lineitem",
]


def measure(folder: Path, cores: list[int], has_cluster: bool) -> tuple[dict[str, float], object]:
    """Each kind of work once, on the project in `folder`. Gives the times and the answers."""
    seconds: dict[str, float] = {}
    with duckdb_connection("tpch") as db:
        queries = [tpch.over_source_tables(query) for query in tpch.queries(db).values()]
    with Project(folder) as project:
        project.settings(query_timeout="1h", upkeep={"file_size": "32MB"})
        os.sched_setaffinity(0, cores)
        cluster = Cluster(project) if has_cluster else None
        if cluster:
            cluster.start_scheduler()
            for core in cores:
                cluster.start_executor(prefix=["taskset", "--cpu-list", str(core)])
        project.run("adopt")
        writer: Process = project.start()

        def timed(name: str, purpose: str, work: Callable[[], object]) -> object:
            started = time.perf_counter()
            result = work()
            seconds[name] = time.perf_counter() - started
            assert not cluster or cluster.tasks()[purpose] > 0, f"no executor worked on {purpose}"
            return result

        answers = timed("22 queries", "a query", lambda: [Counter(writer.rows(sql)) for sql in queries])
        timed("compaction", "the compaction of ods.lineitem", partial(project.run, "compact", "ods.lineitem"))
        project.model("dwd.lines", LINES)
        timed("first build", "the build of dwd.lines", partial(project.run, "apply"))
        timed("rebuild", "the build of dwd.lines", partial(project.run, "rebuild", "dwd.lines", "--yes"))
        return seconds, (answers, [writer.rows(sql) for sql in SUMMARIES])


def prepare(scale: float, folder: Path) -> None:
    with Project(folder / "project") as project:
        project.settings(upkeep={"file_size": "32MB"})
        load(project, cached(f"bench-refresh-{scale}", partial(generate, scale)))


def main() -> None:
    options = parser(__doc__, warmups=0).parse_args()
    lake = cached(f"bench-cluster-{options.scale}", partial(prepare, options.scale)) / "project/lake"
    cores = sorted(os.sched_getaffinity(0))
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    expected = None
    for run in range(-options.warmups, options.runs):
        for setup, (count, has_cluster) in SETUPS.items():
            with tempfile.TemporaryDirectory(prefix="lakefeed-bench-") as folder:
                shutil.copytree(lake, Path(folder) / "p/lake")
                os.sync()
                seconds, answers = measure(Path(folder) / "p", cores[:count], has_cluster)
            print(f"{setup}: {seconds}", file=sys.stderr)
            expected = expected or answers
            assert answers == expected, f"{setup} disagrees"
            for work, took in seconds.items() if run >= 0 else []:
                times[work][setup].append(took)

    print(f"\n| Work | {' | '.join(SETUPS)} | Speed-up at two | Overhead at one | Overhead at two |")
    print("| --- |" + " ---: |" * 7)
    for work, by_setup in times.items():
        alone, one, two, both = medians = [statistics.median(by_setup[setup]) for setup in SETUPS]
        shown = " | ".join(f"{median:.2f} s" for median in medians)
        print(f"| {work} | {shown} | {one / two:.2f}x | {one / alone:.2f}x | {two / both:.2f}x |")
    print("\nAll answers agree.")


if __name__ == "__main__":
    main()
