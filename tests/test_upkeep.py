"""Compaction, expiry, backups, erasure and health, as a user meets them."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from harness import wait_for
from harness.agreement import assert_readers_agree

SECRET = "ada.lovelace@example.org"


def keyed_events(project, **options):
    project.settings(sources={"events": {"type": "http", "key": "id", **options}})
    project.model("dws.totals", "select id % 2 as kind, sum(amount) as total from ods.events group by 1")


def events(ids, amount):
    return [{"id": id, "amount": amount} for id in ids]


def files_of(project, table):
    return project.value(f"select count(*) from system.files where table_name = '{table}'")


def holders(project, text):
    """The files in the project's lake and cache that hold the text, compressed or not."""
    found = []
    for path in [*project.path.glob("lake/**/*"), *project.path.glob(".lakefeed/**/*")]:
        if path.is_file():
            rows = str(pq.ParquetFile(path).read().to_pylist()) if path.suffix == ".parquet" else ""
            if text in rows or text.encode() in path.read_bytes():
                found.append(str(path.relative_to(project.path)))
    return found


def test_compaction_merges_each_partition_and_revives_nothing(project):
    keyed_events(project, partition_by=["bucket(2, id)"], sort_by=["amount"])
    process = project.start()
    for round in range(4):
        process.post("events", events(range(round * 10, round * 10 + 30), -round))
        project.run("flush")
    before = project.rows("select id, amount from ods.events order by id")
    assert files_of(project, "ods.events") == 8

    with ThreadPoolExecutor() as pool:
        racing = pool.submit(project.report, "compact", "ods.events")
        for id in range(10):
            process.post("events", events([id], 7))
        assert racing.result()[0]["files_after"] == 2
    project.run("compact")

    assert files_of(project, "ods.events") == 2
    expected = [(id, 7 if id < 10 else amount) for id, amount in before]
    assert project.rows("select id, amount from ods.events order by id") == expected
    for (path,) in project.rows("select path from system.files where table_name = 'ods.events'"):
        amounts = pq.ParquetFile(project.path / "lake" / path).read()["amount"].to_pylist()
        assert amounts == sorted(amounts)
    assert_readers_agree(project, "ods.events")


def test_single_runs_tidy_what_earlier_ones_left(project):
    project.settings(history="0s", sources={"events": {"type": "files", "path": "data/*.jsonl"}})
    for round in range(12):
        project.write_jsonl(f"data/{round}.jsonl", events([round], 1))
        project.run_once()
    assert project.value("select count(*) from ods.events") == 12
    assert files_of(project, "ods.events") < 8
    assert len(list(project.path.glob("lake/log/*"))) < 8


def test_expiry_keeps_tags_and_frees_the_rest(project):
    keyed_events(project)
    project.settings(history="0s")
    process = project.start()
    numbers = []
    for amount in range(1, 5):
        numbers.append(process.post("events", events(range(10), amount))["snapshot"])
        project.run("flush")
    project.run("tag", "audit", numbers[1])
    stray = project.write("lake/tables/ods/events/data/notes.txt", "not Lakefeed's")
    project.run("expire")

    assert project.value("select sum(total) from dws.totals", "--at", "audit") == 20
    assert "no snapshot" in project.run("sql", "select 1", "--at", numbers[2], status=2).stderr
    assert stray.exists()
    project.run("verify")
    assert_readers_agree(project, "ods.events")

    project.run("tag", "audit", "--delete")
    project.run("flush")
    project.run("expire")
    assert len(list(project.path.glob("lake/tables/ods/events/data/*.parquet"))) == 1


def test_a_backup_made_while_running_is_restored_by_adopt(project, tmp_path):
    keyed_events(project)
    process = project.start()
    process.post("events", events(range(4), 1))
    project.run("flush")
    process.post("events", events(range(2), 5))
    project.run("backup", tmp_path / "copy")
    assert "already holds a lake" in project.run("backup", tmp_path / "copy", status=1).stderr
    process.post("events", events(range(4), 100))
    process.stop()

    project.settings(lake=str(tmp_path / "copy"))
    assert "lakefeed adopt" in project.run_once(status=1).stderr
    project.run("adopt")
    project.start().post("events", events([9], 1000))
    assert project.value("select sum(total) from dws.totals") == 1012


@pytest.fixture
def small_disk(project):
    """Puts the project's lake on a file system of 4 MB, in a namespace, and gives its path from outside."""
    lake = project.path / "lake"
    lake.mkdir()
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && echo mounted && read closed'
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, lake]
    with subprocess.Popen(unshare, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "mounted\n"
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        command = project.command
        project.command = lambda *arguments: enter + command(*arguments)
        yield Path(f"/proc/{holder.pid}/root{lake}")


def test_a_full_disk_pauses_work_which_then_resumes(project, small_disk):
    keyed_events(project)
    process = project.start()
    process.post("events", events(range(4), 1))
    project.wait_for_rows("select sum(total) from dws.totals", [(4,)])
    with pytest.raises(OSError, match="No space left"):
        (small_disk / "filler").write_bytes(bytes(5 << 20))

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(process.post, "events", events(range(4), 2))
        wait_for(lambda: "paused, and nothing is lost" in process.log, "the pause")
        assert re.search("Paused: cannot write .*lake/.*No space left", project.run("status").stderr)
        assert process.rows("select sum(total) from dws.totals") == [(4,)]
        assert not waiting.done()
        (small_disk / "filler").unlink()
        assert waiting.result()["accepted"] == 4
    project.wait_for_rows("select sum(total) from dws.totals", [(8,)])
    process.stop()
    project.run("verify")


def test_health_has_five_figures(project):
    keyed_events(project)
    process = project.start()
    process.post("events", events(range(1000), 1))
    project.run("flush")
    process.post("events", events(range(500), 2))
    project.run("flush")
    health = {row["name"]: row for row in project.sql("select * from system.health")}
    assert list(health) == ["freshness", "positions", "bloat", "query_p99", "memory"]
    assert 20 < health["bloat"]["value"] < 70
    assert 0 < health["memory"]["value"] < health["memory"]["threshold"]
    assert all(name in project.run("status").stderr for name in health)

    project.run("compact")
    assert project.value("select value from system.health where name = 'bloat'") == 0


def test_a_search_by_key_or_sort_column_reads_one_part(project):
    keyed_events(project, sort_by=["amount"])
    process = project.start()
    for half in (0, 1):
        process.post("events", [{"id": id, "amount": -id} for id in range(half, 60_000, 2)])
        project.run("flush")
    for condition, rows in (("id = 4711", 1), ("amount between -4712 and -4711", 2), ("amount > 0", 0)):
        assert project.value(f"select count(*) from ods.events where {condition}") == rows
        plan = str(project.rows(f"explain select * from ods.events where {condition}"))
        assert f"parts={rows} of 2" in plan


@pytest.mark.parametrize("running", [True, False])
def test_erased_rows_leave_every_snapshot_and_stay_out(project, running):
    source = {"type": "files", "key": "id"}
    project.settings(sources={name: source | {"path": f"{name}/*.jsonl"} for name in ("users", "orders")})
    joined = "select o.id, u.email, o.amount from ods.orders o left join ods.users u on u.id = o.user_id"
    project.model("dwd.orders", joined)
    project.model("dwd.frozen", f"/*---\nlookup: [ods.users]\n---*/\n{joined}")
    project.model("dws.buyers", "select email, sum(amount) as spent from dwd.orders group by email")
    project.write_jsonl("users/1.jsonl", [{"id": 1, "email": SECRET}, {"id": 2, "email": "bo@example.org"}])
    project.write("users/2.jsonl", f'{{"id": 3, "email": "{SECRET}", broken\n{{"id": 4, broken too\n')
    project.write_jsonl("orders/1.jsonl", [{"id": id, "user_id": id, "amount": id} for id in (1, 2)])
    project.run_once()
    project.run("tag", "before")
    project.write_jsonl("orders/2.jsonl", [{"id": 3, "user_id": 1, "amount": 30}])
    project.run_once()
    process = project.start() if running else None
    assert len(holders(project, SECRET)) > 4

    erase = ["erase", "ods.users", "--where", f"email = '{SECRET}'"]
    assert "cannot be undone" in project.run(*erase, status=2).stderr
    assert project.value("select count(*) from ods.users") == 2
    assert "Erased 1 row" in project.run(*erase, "--yes").stderr

    assert holders(project, SECRET) == []
    buyers = "select email, spent from dws.buyers order by spent"
    assert project.rows(buyers) == [("bo@example.org", 2), (None, 31)]
    assert project.rows(buyers, "--at", "before") == [(None, 1), ("bo@example.org", 2)]
    assert project.value("select count(*) from system.dead_letters") == 1
    project.run("verify")
    assert_readers_agree(project, "dws.buyers")

    if process:
        process.stop()
    project.write("users/2.jsonl", "")
    project.run("resync", "ods.users", "--yes")
    project.run_once()
    assert project.rows("select id from ods.users") == [(2,)]
    assert holders(project, SECRET) == []


def test_erase_refuses_a_model_and_a_bad_condition(project):
    keyed_events(project)
    project.start().post("events", events(range(4), 1))
    for table, condition, message in (
        ("dws.totals", "kind = 1", "erase them from the table that they come from"),
        ("ods.events", "idd = 1", "idd"),
        ("ods.events", "id", "true or false"),
        ("ods.events", "id = 1; drop table x", "--where"),
    ):
        assert message in project.run("erase", table, "--where", condition, "--yes", status=2).stderr
    assert project.value("select count(*) from ods.events") == 4


def aging_events(project, retain):
    columns = {"at": "timestamptz", "amount": "bigint"}
    source = {"type": "http", "columns": columns, "partition_by": ["day(at)"], "retain": retain}
    project.settings(sources={"events": source})
    project.model("dws.totals", "select sum(amount) as total, max(amount) as most from ods.events")


def days_ago(days, amount):
    return {"at": (datetime.now(UTC) - timedelta(days=days)).isoformat(), "amount": amount}


def test_summaries_keep_what_they_derived_from_retired_partitions(project):
    aging_events(project, "30d")
    process = project.start()
    process.post("events", [days_ago(50, 100), days_ago(40, 10), days_ago(1, 1)])
    project.wait_for_rows("select * from dws.totals", [(111, 100)])
    project.run("flush")
    project.run("expire")
    project.run("flush")
    assert project.rows("select amount from ods.events") == [(1,)]
    assert files_of(project, "ods.events") == 1

    process.stop()
    process = project.start()
    process.post("events", [days_ago(0, 2)])
    project.wait_for_rows("select * from dws.totals", [(113, 100)])
    project.run("verify")

    refusal = project.run("rebuild", "dws.totals", "--yes", status=3).stderr
    assert "would lose what it derived from the rows of ods.events before" in refusal
    assert project.rows("select * from dws.totals") == [(113, 100)]
    process.stop()

    project.model("dws.totals", "select sum(amount) as total from ods.events")
    project.run_once(status=3)
    project.run("accept", "dws.totals")
    assert project.rows("select * from dws.totals") == [(3,)]


def test_old_rows_stay_while_a_model_would_lose_them_unless_it_is_to_follow(project):
    aging_events(project, "30d")
    project.model("dws.middle", "select median(amount) as amount from ods.events")
    process = project.start()
    process.post("events", [days_ago(50, 100), days_ago(40, 10), days_ago(1, 1)])
    project.wait_for_rows("select * from dws.totals, dws.middle", [(111, 100, 10)])
    assert "dws.middle would lose what it derived" in project.run("expire").stderr
    assert project.value("select count(*) from ods.events") == 3
    process.stop()

    aging_events(project, {"for": "30d", "dependants": "follow"})
    project.run_once()
    project.run("expire")
    assert project.rows("select * from dws.totals, dws.middle") == [(1, 1, 1)]
