"""2,000 scattered upserts a second into a million rows, for half an hour, with nobody tending the lake.

`flush` is 10 s and `history` is 1 m, so that the run spans many rounds of compaction and expiry.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

from common.measure import unreclaimable_bytes
from harness import Project
from scattered import Orders

ROWS = 1_000_000
UPSERTS_A_SECOND = 2_000
FLUSH_SECONDS = 10
REPORTS = 6


def megabytes(project: Project, pattern: str) -> float:
    sizes = []
    for path in project.path.glob(pattern):
        try:
            sizes.append(path.stat().st_size)
        except FileNotFoundError:
            continue
    return sum(sizes) / 1e6


class Writes:
    """The bytes of the Parquet files that appear in a table's folder, by what wrote them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.seen = set(folder.glob("*.parquet"))
        self.bytes = Counter[str]()

    def look(self) -> None:
        for path in set(self.folder.glob("*.parquet")) - self.seen:
            self.seen.add(path)
            # Compaction merges eight flushes, or rewrites a file of the first load.
            is_flush = pq.read_metadata(path).num_rows < 3 * FLUSH_SECONDS * UPSERTS_A_SECOND
            kind = "deletes" if "deletes" in path.name else "flushes" if is_flush else "compaction"
            self.bytes[kind] += path.stat().st_size

    def report(self) -> str:
        parts = ", ".join(f"{kind} {size / 1e6:.1f} MB" for kind, size in self.bytes.items())
        return f"Write amplification: {self.bytes.total() / self.bytes['flushes']:.1f} ({parts})."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds = round(parser.parse_args().minutes * 60)
    with (
        tempfile.TemporaryDirectory(prefix="lakefeed-bench-") as folder,
        Project(Path(folder) / "p") as project,
    ):
        project.settings(flush=f"{FLUSH_SECONDS}s", history="1m")
        project.model(
            "dws.spending", "select user_id % 1000 as tier, sum(amount) as spent from ods.orders group by 1"
        )
        orders = Orders(project, ROWS)
        process = project.start()
        orders.load(process)
        project.run("flush")
        writes = Writes(project.table_path("ods.orders") / "data")

        print("| Minutes | Data files | Dead bytes | Metadata | Lake | Memory | Fastest scan |")
        print("| ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
        started, samples, scans = time.monotonic(), [], []
        for second in range(1, seconds + 1):
            orders.upsert(process, UPSERTS_A_SECOND)
            if second % 10 == 0:
                [(files,)] = process.rows("select count(*) from system.files where table_name = 'ods.orders'")
                [(dead,)] = process.rows("select value from system.health where name = 'bloat'")
                sizes = megabytes(project, "lake/tables/*/*/metadata/*"), megabytes(project, "lake/**/*")
                samples.append((files, dead, *sizes, unreclaimable_bytes(process.popen.pid) / 1e6))
                scans.append(orders.check(process))
                writes.look()
            if second % (seconds // REPORTS) == 0:
                most = "{} | {:.0f}% | {:.1f} MB | {:.0f} MB | {:.0f} MB".format(
                    *map(max, zip(*samples, strict=True))
                )
                print(f"| to {second / 60:.0f} | {most} | {min(scans) * 1000:.0f} ms |", flush=True)
                samples, scans = [], []
            time.sleep(max(0, started + second - time.monotonic()))
        project.run("verify")
        print("\nEach figure but the last is the largest of its stretch. All answers agree.")
        print(writes.report())


if __name__ == "__main__":
    main()
