"""Each command and port on projects of different shapes: one row, many tables, many models, many files.

Commands are timed from start to exit. There is no peer.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psycopg

from common import parser
from common.measure import children_cpu_seconds
from harness import Project, free_port

HEADER = "id,kind,amount\n"
ROWS = HEADER + "".join(f"{id},k{id % 10},{id}.50\n" for id in range(1000))
QUERY = "select count(*) from ods.t0"
SETTLING_SECONDS = 12
IDLE_SECONDS = 15


def tables(project: Project, count: int, rows: str = ROWS) -> None:
    for n in range(count):
        project.write(f"data/t{n}/first.csv", rows)
    project.settings(
        sources={f"t{n}": {"type": "files", "path": f"data/t{n}", "key": "id"} for n in range(count)}
    )
    project.model("dws.sums", "select kind, sum(amount) as amount from ods.t0 group by 1")


def one_row(project: Project, _: int) -> None:
    tables(project, 1, HEADER + "1,k1,1.50\n")


def models(project: Project, count: int) -> None:
    """Ten chains of filters and aggregates."""
    tables(project, 1)
    for n in range(count - 1):
        above = f"dwd.m{n - 10}" if n >= 10 else "ods.t0"
        grouped = f"select id, kind, sum(amount) as amount from {above} group by 1, 2"
        project.model(
            f"dwd.m{n}", grouped if n % 2 else f"select id, kind, amount from {above} where id <> {n}"
        )


def files(project: Project, count: int) -> None:
    tables(project, 1)
    for n in range(count - 1):
        (project.path / f"data/t0/{n}.csv").write_text(f"{HEADER}{1000 + n},k1,1.50\n")


SHAPES: dict[str, tuple[Callable[[Project, int], None], int]] = {
    "row": (one_row, 1),
    "tables": (tables, 200),
    "models": (models, 100),
    "files": (files, 10_000),
}


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(project: Project, runs: int, clock: Callable[[], float]) -> dict[str, str]:
    figures = {}

    def timed(name: str, work: Callable[[], object], runs: int = runs) -> None:
        seconds = []
        for _ in range(runs):
            started = clock()
            work()
            seconds.append(clock() - started)
        figures[name] = f"{statistics.median(seconds) * 1000:,.0f} ms"

    def add_a_row() -> None:
        with (project.path / "data/t0/first.csv").open("a") as file:
            file.write(f"{time.time_ns()},k1,1.50\n")
        project.run_once()

    timed("`check`, before the first run", partial(project.run, "check"))
    timed("`run --once`, the first", project.run_once, runs=1)
    timed("`run --once`, one new row", add_a_row)
    timed("`run --once`, nothing new", project.run_once)
    timed("`sql`", partial(project.run, "sql", QUERY))
    for command in (["status"], ["log"], ["plan"], ["lineage", "dws.sums"], ["verify"], ["compact"]):
        timed(f"`{command[0]}`", partial(project.run, *command))

    port = free_port()
    project.settings(listen={"http": f"127.0.0.1:{free_port()}", "postgres": f"127.0.0.1:{port}"})
    process = project.start()
    timed("`sql`, through a running process", partial(project.run, "sql", QUERY))
    clock = time.perf_counter
    timed("A query over HTTP", partial(process.rows, QUERY))
    timed("`/metrics`", lambda: process.request("GET", "/metrics").raise_for_status())
    with psycopg.connect(host="127.0.0.1", port=port, user="lakefeed", password=process.token) as connection:
        timed("A query on the Postgres port", lambda: connection.execute(QUERY).fetchall())
    process.stop()
    return figures


def idle_shares(projects: list[Project]) -> list[str]:
    pids = [project.start().popen.pid for project in projects]
    time.sleep(SETTLING_SECONDS)
    before = [cpu_seconds(pid) for pid in pids]
    time.sleep(IDLE_SECONDS)
    return [f"{(cpu_seconds(pid) - was) / IDLE_SECONDS:.1%}" for pid, was in zip(pids, before, strict=True)]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments.add_argument("--cpu", action="store_true", help="time the commands by the CPU that they use")
    options = arguments.parse_args()
    clock = children_cpu_seconds if options.cpu else time.perf_counter
    projects, columns = [], {}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for shape in options.shapes:
            write, count = SHAPES[shape]
            count = max(1, int(count * options.scale))
            projects.append(stack.enter_context(Project(Path(folder) / shape)))
            write(projects[-1], count)
            os.sync()
            columns[f"{count:,} {shape}"] = measure(projects[-1], options.runs, clock)
        idle = idle_shares(projects)
    print(f"| | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for name in next(iter(columns.values())):
        print(f"| {name} | {' | '.join(figures[name] for figures in columns.values())} |")
    print(f"| Idle, of one core | {' | '.join(idle)} |")


if __name__ == "__main__":
    main()
