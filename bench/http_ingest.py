"""The events of the `events` benchmark, posted in batches of 500 over 32 connections.

Each connection waits for its durable reply before it posts again. Repeats are dropped by key. The
client runs on the same machine, and the time ends with the last reply.
"""

import asyncio
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from common import Result, compare, parser, peak_memory
from events import EVENT_COLUMNS, EVENTS, generate
from harness import Project, cached
from harness.readers import duckdb_connection

BATCH_EVENTS = 500
CONNECTIONS = 32
CHECKSUM = "select count(*), sum(hash(event_id)) from (select {} event_id from {})"


def read_bodies(data: Path) -> list[bytes]:
    bodies = []
    for file in sorted(data.glob("events-*.jsonl")):
        with file.open("rb") as lines:
            while body := b"".join(itertools.islice(lines, BATCH_EVENTS)):
                bodies.append(body)
    return bodies


async def post_all(url: str, token: str | None, bodies: Iterator[bytes]) -> list[float]:
    """The seconds until each reply. It speaks HTTP itself, to leave the cores to the server."""
    address = urlsplit(url)
    head = f"POST /v1/ingest/events HTTP/1.1\r\nHost: {address.netloc}\r\nAuthorization: Bearer {token}\r\n"
    waits = []

    async def connection() -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for body in bodies:
            started, status = time.perf_counter(), b"429"
            while status == b"429":
                writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                reply = await reader.readuntil(b"}")
                status = reply.split()[1]
                assert status in (b"200", b"429"), reply
                await asyncio.sleep(0.05 if status == b"429" else 0)
            waits.append(time.perf_counter() - started)
        writer.close()

    await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))
    return waits


def lakefeed(bodies: list[bytes], folder: Path) -> Result:
    with Project(folder / "project") as project:
        source = {"type": "http", "key": "event_id", "keep": "first", "columns": EVENT_COLUMNS}
        project.settings(sources={"events": source})
        process = project.start()
        started = time.perf_counter()
        waits = asyncio.run(post_all(process.url, process.token, iter(bodies)))
        seconds, peak_bytes = time.perf_counter() - started, peak_memory(process.popen.pid)
        process.stop()
    cuts = statistics.quantiles(waits, n=100)
    print(f"replies: p50 {cuts[49] * 1000:.0f} ms, p99 {cuts[98] * 1000:.0f} ms", file=sys.stderr)
    with duckdb_connection("avro", "iceberg") as db:
        stored = db.sql(CHECKSUM.format("", f"iceberg_scan('{project.table_path('ods.events')}')")).fetchall()
    return Result(seconds, peak_bytes, stored)


def main() -> None:
    options = parser(__doc__, warmups=0).parse_args()
    events = int(EVENTS * options.scale)
    data = cached(f"bench-events-{events}", partial(generate, events))
    bodies = read_bodies(data)
    with duckdb_connection() as db:
        posted = f"read_json('{data}/events-*.jsonl', columns = {{event_id: varchar}})"
        expected = db.sql(CHECKSUM.format("distinct", posted)).fetchall()
    megabytes = sum(map(len, bodies)) // 1_000_000
    compare({"lakefeed": partial(lakefeed, bodies)}, options, megabytes, "MB", expected)


if __name__ == "__main__":
    main()
