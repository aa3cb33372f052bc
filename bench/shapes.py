"""Files of many shapes into a table, with every type inferred.

Lakefeed's time is that of `lakefeed run --once`, from start to exit. DuckDB copies the same files to
one zstd Parquet file, and its time leaves out its start-up.
"""

import json
import random
import time
from functools import partial
from pathlib import Path

from common import Result, compare, in_fresh_process, parser, peak_memory, run_measured
from common.measure import children_cpu_seconds
from harness import Project, cached
from harness.readers import duckdb_connection

EVENT = """
    md5(id::varchar) as event_id, timestamp '2026-03-01' + to_milliseconds(id * 150) as event_time,
    ['view', 'click', 'order'][1 + pick(id, 1, 3)] as event_type, pick(id, 2, 1000000) as user_id,
    (pick(id, 3, 50000) / 100)::decimal(12,2) as price, 'region-' || pick(id, 4, 30) as region,
    '/products/' || pick(id, 5, 100000) || '?ref=home' as page"""
NESTED = "{{id: pick(id, {0}, 1000), tags: ['a', 'b' || pick(id, {0}, 9)], items: [{1}]}}"


def words(*choices: str) -> str:
    return f"array_to_string([{list(choices)}[1 + pick(id, i, 4)] for i in range(200)], ' ') as text"


def nested(depth: int) -> str:
    return NESTED.format(depth, nested(depth - 1)) if depth else "id"


# Each shape's rows, columns beside `id`, file name and options of COPY.
SHAPES = {
    "events": (1_000_000, EVENT, "a.json", ""),
    "shuffled": (1_000_000, EVENT, "a.json", ""),
    "gzip": (1_000_000, EVENT, "a.json.gz", ""),
    "array": (1_000_000, EVENT, "a.json", ", array true"),
    "csv": (1_000_000, EVENT, "a.csv", ""),
    "quoted": (1_000_000, EVENT, "a.csv", ", force_quote *"),
    "parquet": (1_000_000, EVENT, "a.parquet", ""),
    "wide": (50_000, ", ".join(f"pick(id, {n}, 65536) as column_{n}" for n in range(200)), "a.json", ""),
    "nested": (400_000, f"{nested(8)} as tree", "a.json", ""),
    "doubles": (500_000, ", ".join(f"hash(id + {n}) / 2 ** 64 as x{n}" for n in range(10)), "a.json", ""),
    "long": (100_000, words("lake", "feed", "snapshot", "tick"), "a.json", ""),
    "escaped": (100_000, words("数据", "größe", '"q"', "😀"), "a.json", ""),
    "small-files": (100_000, EVENT, "a.json", ""),
}


def generate(shape: str, rows: int, folder: Path) -> None:
    _, columns, name, options = SHAPES[shape]
    file = folder / name
    with duckdb_connection() as db:
        db.execute("create macro pick(n, salt, choices) as (hash(hash(n) + salt::hugeint) % choices)::bigint")
        form = name.split(".")[1]
        db.execute(
            f"copy (select id, {columns} from range({rows}) t(id)) to '{file}' (format {form}{options})"
        )
    if shape == "shuffled":
        sample = random.Random(1).sample
        records = (list(json.loads(line).items()) for line in file.read_text().splitlines())
        file.write_text("".join(json.dumps(dict(sample(items, len(items)))) + "\n" for items in records))
    if shape == "small-files":
        lines = file.read_text().splitlines(keepends=True)
        file.unlink()
        for first in range(0, rows, 10):
            (folder / f"{first}.json").write_text("".join(lines[first : first + 10]))


def answer(table: str) -> object:
    with duckdb_connection("avro", "iceberg") as db:
        return db.sql(f"select count(*), sum(id), sum(hash(id::bigint)) from {table}").fetchall()


def lakefeed(files: str, by_cpu: bool, folder: Path) -> Result:
    project = Project(folder / "project")
    project.settings(sources={"t": {"type": "files", "path": files}})
    before = children_cpu_seconds()
    run = run_measured(project.command("run", "--once"), project.env)
    seconds = children_cpu_seconds() - before if by_cpu else run.seconds
    return Result(seconds, run.peak_bytes, answer(f"iceberg_scan('{project.table_path('ods.t')}')"))


def duckdb_job(files: str, by_cpu: bool, target: Path) -> tuple[float, int]:
    db = duckdb_connection()
    db.execute("set preserve_insertion_order = false")
    # By default it takes an object of 200 keys for a map.
    source = f"read_json('{files}', map_inference_threshold = -1)" if ".json" in files else f"'{files}'"
    clock = time.process_time if by_cpu else time.perf_counter
    started = clock()
    db.execute(f"copy (from {source}) to '{target}' (compression zstd, compression_level 1)")
    return clock() - started, peak_memory()


def duckdb(files: str, by_cpu: bool, folder: Path) -> Result:
    seconds, peak_bytes = in_fresh_process(duckdb_job, files, by_cpu, folder / "t.parquet")
    return Result(seconds, peak_bytes, answer(f"'{folder}/t.parquet'"))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    arguments.add_argument("--cpu", action="store_true", help="compare CPU time instead")
    options = arguments.parse_args()
    for shape in options.shapes:
        rows, _, name, _ = SHAPES[shape]
        rows = int(rows * options.scale)
        data = cached(f"bench-shapes-{shape}-{rows}", partial(generate, shape, rows))
        files = f"{data}/*{name.removeprefix('a')}"
        print(f"\n{shape}")
        systems = {"lakefeed": lakefeed, "duckdb": duckdb}
        compare({name: partial(run, files, options.cpu) for name, run in systems.items()}, options, rows)


if __name__ == "__main__":
    main()
