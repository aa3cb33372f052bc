"""Lost replies, kills and second writers neither lose a record nor double one."""

import json
import os
import socket

from harness import free_port, wait_for
from harness.agreement import assert_readers_agree
from harness.changes import delete, insert, update


def test_a_retry_after_a_lost_reply_adds_nothing(project):
    project.settings(sources={"clicks": {"type": "http"}})
    process = project.start()
    body = json.dumps([{"page": "a"}, {"page": "a"}])
    head = {"Authorization": f"Bearer {process.token}", "Idempotency-Key": "batch-1"}
    lines = [
        f"{name}: {value}" for name, value in (head | {"Host": "lake", "Content-Length": len(body)}).items()
    ]
    with socket.create_connection(("127.0.0.1", int(process.url.rpartition(":")[2]))) as never_read:
        never_read.sendall("\r\n".join(["POST /v1/ingest/clicks HTTP/1.1", *lines, "", body]).encode())
        project.wait_for_rows("select count(*) from ods.clicks", [(2,)])
        process.kill()

    retry = project.start().request("POST", "/v1/ingest/clicks", head, data=body)
    assert retry.status_code == 200
    assert project.value("select count(*) from ods.clicks") == 2


def test_kills_while_files_load_neither_lose_nor_double_rows(project):
    """The source has no key, so nothing but the committed position can prevent a repeat."""
    project.settings(sources={"readings": {"type": "files", "path": "data/*.jsonl"}})
    project.model("dws.total", "select count(*) as readings, sum(n) as total from ods.readings")
    rounds, size = 6, 20_000
    for round in range(rounds):
        project.write_jsonl(
            f"data/{round}.jsonl", ({"n": n} for n in range(round * size, (round + 1) * size))
        )
        kill_after_new_files(project, count=1 + 2 * round)
    project.run_once()

    count = rounds * size
    assert project.rows("select count(*), count(distinct n) from ods.readings") == [(count, count)]
    assert project.rows("select * from dws.total") == [(count, sum(range(count)))]
    assert assert_readers_agree(project, "dws.total") == 1


def kill_after_new_files(project, count):
    """Each count stops the run at another step of committing and flushing."""

    def files():
        # Unlike `rglob`, `os.walk` passes over a folder that vanishes meanwhile.
        return {(folder, name) for folder, _, names in os.walk(project.path / "lake") for name in names}

    before = files()
    process = project.start("run", "--once", wait=False)
    wait_for(lambda: process.popen.poll() is not None or len(files() - before) >= count, interval=0.001)
    process.kill()


def test_a_second_writer_is_refused_and_the_first_goes_on(project):
    project.settings(sources={"clicks": {"type": "http"}})
    first = project.start()
    first.post("clicks", [{"n": 1}])

    # With a port of its own, only the lake can refuse it.
    project.settings(listen={"http": f"127.0.0.1:{free_port()}", "postgres": "127.0.0.1:0"})
    refusal = project.run("run", status=1, timeout=60)
    assert "another" in refusal.stderr.lower() or "already" in refusal.stderr.lower()

    first.post("clicks", [{"n": 2}])
    first.stop()
    assert project.rows("select n from ods.clicks order by 1") == [(1,), (2,)]


def test_the_last_change_to_a_key_in_one_commit_wins(project):
    source = {"type": "files", "path": "data/*.jsonl", "format": "debezium", "key": "id"}
    project.settings(sources={"stock": source | {"columns": {"id": "int", "units": "int"}}})
    project.model("dws.stock", "select count(*) as products, sum(units) as units from ods.stock")
    project.write_jsonl("data/1.jsonl", [insert(id=4, units=1), insert(id=5, units=1)])
    project.run_once()

    changes = [
        *[insert(id=1, units=9), update(id=1, units=8), update(id=1, units=1)],
        *[insert(id=2, units=9), delete(id=2)],
        *[insert(id=3, units=9), delete(id=3), insert(id=3, units=3)],
        *[delete(id=4), insert(id=4, units=4)],
        *[update(id=5, units=9), delete(id=5)],
    ]
    project.write_jsonl("data/2.jsonl", [change | {"ts_ms": 1_000} for change in changes])
    project.run_once()
    assert project.rows("select id, units from ods.stock order by 1") == [(1, 1), (3, 3), (4, 4)]
    assert project.rows("select * from dws.stock") == [(3, 8)]
    assert assert_readers_agree(project, "ods.stock") == 3
