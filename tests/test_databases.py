"""What holds for every database: each test runs on PostgreSQL, MySQL and MariaDB."""

import contextlib
import random
import threading
from collections import Counter
from types import SimpleNamespace

import psycopg
import pymysql
import pytest

from harness import wait_for
from mirror import Mirror, Relay, numbers

FLAVOURS = ["postgres", "mysql", "mariadb"]
ITEMS = """
    create table items (id int primary key, name varchar(20));
    insert into items values (1, 'one'), (2, 'two'), (3, null)
"""
# Large enough that its copy can be held half way.
BULK = f"""
    create table bulk (id int primary key, n int, pad varchar(200));
    insert into bulk select n, 0, repeat('x', 200) from {numbers(10_000)}
"""
HALF_A_COPY = 500_000


@pytest.fixture(params=FLAVOURS)
def mirror(request, project):
    return Mirror(project, request.getfixturevalue(f"{request.param}_server").create_database())


@pytest.fixture
def relay(mirror):
    with Relay(mirror.database.server.port) as relay:
        yield relay


def on_postgres(mirror, postgres, others=""):
    return postgres if mirror.database.type == "postgres" else others


def test_changes_follow_the_copy(mirror):
    mirror.execute(ITEMS)
    mirror.select(["items"])
    mirror.sync("items", "id, name")
    mirror.execute("""
        insert into items values (4, 'four'), (5, '');
        update items set name = 'three' where id = 3;
        update items set id = 10 where id = 1;
        delete from items where id = 2;
        insert into items values (1, 'one again')
    """)
    mirror.execute("begin; delete from items; rollback")
    assert "copying" not in mirror.sync("items", "id, name")
    assert len(mirror.original("items", "id")) == 5


def test_truncate_is_ordered_and_reaches_models(mirror):
    mirror.execute(ITEMS)
    mirror.select(["items"])
    mirror.project.model("dws.total", "select count(*) as n, sum(id) as ids from ods.items")
    mirror.project.run_once()
    mirror.execute(
        "insert into items values (4, 'lost'); truncate items; insert into items values (7, 'kept')"
    )
    assert "copying" not in mirror.sync("items", "id, name")
    assert mirror.rows("select * from dws.total") == [(1, 7)]


def test_rows_without_a_key_are_counted(mirror):
    mirror.execute("create table log (a int, b text); insert into log values (1, 'x'), (1, 'x'), (2, null)")
    mirror.execute(on_postgres(mirror, "alter table log replica identity full", "select 1"))
    mirror.select(["log"])
    mirror.sync("log", "a, b")
    one = on_postgres(mirror, "ctid = (select min(ctid) from log where a = 1)", "a = 1 limit 1")
    mirror.execute(f"""
        insert into log values (1, 'x'), (1, 'x'), (2, null);
        delete from log where {one}; update log set a = 5 where {one}; update log set b = 'y' where a = 2
    """)
    mirror.sync("log", "a, b")
    assert mirror.stored("log", "a, b") == {(1, "x"): 2, (5, "x"): 1, (2, "y"): 2}


def test_columns_are_added_renamed_and_dropped_without_a_copy(mirror):
    mirror.execute(ITEMS)
    mirror.select(["items"])
    process = mirror.start()
    mirror.wait_until_equal("items", "id, name")
    steps = [
        ("alter table items add column size int default 7", "id, name, size"),
        (
            "alter table items add column note text; insert into items values (4, 'd', 1, 'n')",
            "id, size, note",
        ),
        (
            "alter table items rename column name to title; update items set size = 8 where id = 1",
            "id, title, size",
        ),
        ("alter table items drop column size; insert into items values (5, 'e', 'm')", "id, title, note"),
    ]
    for statement, columns in steps:
        mirror.execute(statement)
        mirror.wait_until_equal("items", columns)
    assert mirror.columns("items") == ["id", "title", "note"]
    assert process.log.count("copying ods.items") == 1


def test_changes_that_rewrite_rows_cause_a_copy(mirror):
    mirror.execute(ITEMS)
    mirror.select(["items"])
    mirror.project.run_once()
    steps = [
        ("add column serial_number serial unique", "id, serial_number"),
        (
            on_postgres(mirror, "alter id type bigint", "modify id bigint")
            + "; insert into items (id) values (5000000000)",
            "id",
        ),
        (on_postgres(mirror, "alter id type text", "modify id varchar(20)"), "id, name"),
    ]
    for statement, columns in steps:
        mirror.execute(f"alter table items {statement}")
        mirror.sync("items", columns)
    mirror.execute("""
        insert into items (id, name) values ('a', 'before');
        alter table items drop column name;
        insert into items (id) values ('b');
        alter table items add column name varchar(20);
        insert into items (id, name) values ('c', 'after')
    """)
    mirror.sync("items", "id, name")


def test_a_swapped_table_is_copied_again(mirror):
    mirror.execute(ITEMS)
    mirror.select(["items"])
    mirror.start()
    mirror.wait_until_equal("items", "id, name")
    mirror.execute("""
        create table staging (id int primary key, name varchar(20));
        insert into staging values (2, 'two'), (9, 'nine');
        alter table items rename to retired; alter table staging rename to items
    """)
    mirror.wait_until_equal("items", "id, name")
    mirror.execute("insert into retired values (50, 'no'); insert into items values (10, 'ten')")
    mirror.wait_until_equal("items", "id, name")

    mirror.execute("drop table items")
    mirror.wait_for_status("no such table")
    assert len(mirror.stored("items", "id")) == 3
    mirror.execute(ITEMS)
    mirror.wait_until_equal("items", "id, name")


def test_a_table_is_added_while_the_others_flow(mirror, relay):
    mirror.execute(ITEMS)
    mirror.execute(BULK.replace("bulk", "waiting"))
    mirror.select(["items", "bul*"], url=relay.url(mirror.database))
    # So little that the changes which wait for the copy go to disk.
    mirror.project.settings(memory="128MB")
    mirror.start()
    mirror.wait_until_equal("items", "id, name")
    relay.hold_after(HALF_A_COPY)
    mirror.execute("alter table waiting rename to bulk")
    wait_for(relay.holding.is_set, "the copy to be half done")

    mirror.execute("""
        update bulk set n = id; update bulk set n = n + 1 where id % 3 > 0;
        delete from bulk where id in (1, 9998);
        update bulk set id = 20000 where id = 2; insert into items values (4, 'meanwhile')
    """)
    mirror.wait_until_equal("items", "id, name")
    mirror.wait_for_status("copying ods.bulk")
    relay.release()
    mirror.wait_until_equal("bulk", "id, n")


def test_a_copy_that_is_killed_starts_again(mirror, relay):
    mirror.execute(BULK)
    mirror.select(["bulk"], url=relay.url(mirror.database))
    relay.hold_after(HALF_A_COPY)
    mirror.start()
    wait_for(relay.holding.is_set, "the copy to be half done")
    mirror.execute("delete from bulk where id < 10")
    mirror.process.kill()
    relay.release()
    mirror.sync("bulk", "id, n")


def test_a_connection_that_goes_silent_is_replaced(mirror, relay):
    mirror.execute(ITEMS)
    mirror.select(["items"], url=relay.url(mirror.database))
    mirror.start()
    mirror.wait_until_equal("items", "id, name")
    relay.silence()
    mirror.execute("insert into items values (4, 'unheard')")
    mirror.wait_until_equal("items", "id, name")


def test_keys_that_compare_without_case_in_the_database(mirror):
    mirror.execute("create table tags (tag varchar(9) primary key); insert into tags values ('a'), ('B')")
    mirror.select(["tags"])
    mirror.project.run_once()
    mirror.execute("update tags set tag = 'A' where tag = 'a'")
    mirror.sync("tags", "tag")


def test_shards_merge_into_one_table(mirror):
    mirror.execute(ITEMS.replace("items", "items_0") + ";" + ITEMS.replace("items", "items_1"))
    mirror.select({"items_*": {"into": "items"}})
    mirror.project.run_once()
    mirror.execute("""
        truncate items_0; insert into items_0 values (2, 'zero'); delete from items_1 where id = 2;
        alter table items_1 add column size int; update items_1 set size = 5 where id = 1
    """)
    mirror.project.run_once()
    query = "select right(_shard, 7), id, name, size from ods.items order by 1, 2"
    expected = [("items_0", 2, "zero", None), ("items_1", 1, "one", 5), ("items_1", 3, None, None)]
    assert mirror.rows(query) == expected
    mirror.execute("create table items_2 (id int primary key); insert into items_2 values (1)")
    mirror.project.run_once()
    assert mirror.rows(query) == [*expected, ("items_2", 1, None, None)]
    mirror.project.run("verify", "--source")


def test_excluded_columns_and_passwords_never_reach_the_lake(mirror):
    mirror.execute(
        "create table users (id int primary key, card text); insert into users values (1, 'card-4111')"
    )
    mirror.select({"users": {"exclude_columns": ["card"]}})
    log = mirror.sync("users", "id")
    mirror.execute("insert into users values (2, 'card-4111')")
    log += mirror.sync("users", "id")
    assert mirror.columns("users") == ["id"]
    mirror.execute("alter table users rename column card to pan; insert into users values (3, 'card-4111')")
    assert "no column card to exclude" in mirror.project.run_once(status=1).stderr
    mirror.select(["users"], url=mirror.database.url.replace("hunter2", "hunter2-wrong"))
    for command in (["check"], ["run", "--once"]):
        refused = mirror.project.run(*command, status=None)
        assert refused.returncode != 0
        log += refused.stdout + refused.stderr
    stored = b"".join(path.read_bytes() for path in mirror.project.path.rglob("*") if path.is_file())
    assert b"card-4111" not in stored
    assert "hunter2" not in log + stored.decode(errors="replace")


def test_ignore_deletes_keeps_deleted_rows_but_follows_keys(mirror):
    mirror.execute(ITEMS)
    mirror.select({"items": {"ignore_deletes": True}})
    mirror.project.run_once()
    mirror.execute("""
        delete from items where id = 1; update items set id = 20 where id = 2;
        truncate items; insert into items values (3, 'three')
    """)
    mirror.project.run_once()
    kept = [(1, "one"), (3, "three"), (20, "two")]
    assert mirror.rows("select id, name from ods.items order by id") == kept
    mirror.project.run("resync", "ods.items", "--yes")
    assert mirror.rows("select id, name from ods.items order by id") == kept


def test_times_are_the_same_by_copy_and_by_log(mirror):
    types = on_postgres(
        mirror, "clock timestamp, instant timestamptz", "clock datetime, instant timestamp null"
    )
    # The server's own zone is 5:45 east of UTC, and New York repeats half past one on that night.
    values = "'2024-11-03 01:30:00', '2024-01-01 05:45:00'"
    mirror.execute(
        f"create table times (id int primary key, {types}); insert into times values (1, {values})"
    )
    query = "select distinct to_unixtime(clock), to_unixtime(instant) from ods.times"
    for row, options, clock in [(2, {}, 1730597400), (3, {"timezone": "America/New_York"}, 1730611800)]:
        mirror.select(["times"], **options)
        mirror.project.run_once()
        mirror.execute(f"insert into times values ({row}, {values})")
        mirror.sync("times", "id")
        assert mirror.rows(query) == [(clock, 1704067200)]


def test_mode_full_changes_only_the_rows_that_differ(mirror):
    mirror.execute(ITEMS)
    mirror.select(["items"], mode="full")
    mirror.sync("items", "id, name")
    untouched = mirror.rows("select _ingested_at from ods.items where id = 3")
    mirror.execute("delete from items where id = 1; update items set name = 'deux' where id = 2")
    mirror.sync("items", "id, name")
    assert mirror.rows("select _ingested_at from ods.items where id = 3") == untouched


def test_mode_cursor_catches_a_late_commit(mirror):
    clock = on_postgres(mirror, "timestamp", "datetime")
    mirror.execute(f"""
        create table events (id int primary key, n int, changed {clock});
        insert into events values (1, 0, '2024-01-01 10:00:00'), (2, 0, '2024-01-01 12:00:00')
    """)
    mirror.select({"events": {"cursor": "changed", "overlap": "10m"}}, mode="cursor", every="100ms")
    mirror.start()
    mirror.wait_until_equal("events", "id, n")
    mirror.execute("insert into events values (3, 0, '2024-01-01 11:55:00')")
    mirror.wait_until_equal("events", "id, n")
    stamped = mirror.rows("select _ingested_at from ods.events where id = 3")
    mirror.execute(
        "update events set n = 1 where id = 1;"
        "update events set n = 2, changed = '2024-01-01 12:01:00' where id = 2"
    )
    mirror.expect("select id, n from ods.events order by id", [(1, 0), (2, 2), (3, 0)])
    assert mirror.rows("select _ingested_at from ods.events where id = 3") == stamped


def test_verify_finds_unlogged_changes_and_repairs_them(mirror):
    mirror.execute(ITEMS)
    mirror.select(["items"])
    mirror.project.model("dws.total", "select count(*) as n from ods.items")
    mirror.project.run_once()
    mirror.execute("insert into items values (4, 'logged')")
    mirror.project.run("verify", "--source")
    if mirror.database.type == "postgres":
        # A page that is lost from the table's file leaves no trace in the log.
        [(file,)] = mirror.execute("select pg_relation_filepath('items')")
        mirror.database.server.stop()
        (mirror.database.server.data / file).write_bytes(b"")
        mirror.database.server.start()
    else:
        mirror.execute("set sql_log_bin = 0; delete from items")
    assert "ods.items" in mirror.project.run("verify", "--source", status=3).stdout
    mirror.project.run("verify", "--source", "--repair", status=None)
    mirror.project.run("verify", "--source")
    assert mirror.stored("items", "id, name") == mirror.original("items", "id, name")
    assert mirror.rows("select n from dws.total") == [(0,)]


@pytest.mark.parametrize("mirror", ["postgres"], indirect=True)
def test_resync_of_a_stopped_table_fails_with_the_reason(mirror):
    mirror.execute(ITEMS)
    mirror.select(["items"])
    mirror.project.run_once()
    mirror.execute("drop table items")
    assert "no such table" in mirror.project.run("resync", "ods.items", "--yes", status=1).stderr
    mirror.start()
    assert "no such table" in mirror.project.run("resync", "ods.items", "--yes", status=1, timeout=60).stderr


def test_a_missing_table_stops_alone(mirror):
    mirror.execute(ITEMS)
    mirror.select(["items", "absent"])
    assert "ods.absent" in mirror.project.run_once(status=1).stderr
    assert mirror.stored("items", "id, name") == mirror.original("items", "id, name")


def test_a_transaction_larger_than_memory_appears_at_once(mirror):
    mirror.execute("create table bulk (id int primary key, pad text); insert into bulk values (-1, '')")
    mirror.select(["bulk"])
    mirror.project.settings(memory="128MB")
    mirror.start()
    mirror.wait_until_equal("bulk", "id")
    mirror.execute(f"insert into bulk select n, repeat('x', 1500) from {numbers(100_000)}")
    counts = set()
    wait_for(lambda: counts.update(mirror.rows("select count(*) from ods.bulk")) or (100_001,) in counts)
    assert counts <= {(1,), (100_001,)}


ACCOUNTS = 10_000
TOTAL = 2 * ACCOUNTS * 100


@contextlib.contextmanager
def transfers(database, workers=3):
    """Moves money between accounts in two tables until the block ends. Yields their controls."""
    stop = threading.Event()
    traffic = SimpleNamespace(commits=0, paused=False)

    def work(seed):
        chance = random.Random(seed)
        while not stop.wait(0.05):
            # The server is restarted under it, and workers can deadlock.
            with contextlib.suppress(psycopg.Error, pymysql.Error), database.connect() as connection:
                cursor = connection.cursor()
                while not stop.wait(0.005):
                    if traffic.paused:
                        continue
                    payer, payee, amount = (
                        chance.randrange(50),
                        chance.randrange(ACCOUNTS),
                        chance.randrange(99),
                    )
                    cursor.execute("begin")
                    cursor.execute(f"update checking set balance = balance - {amount} where id = {payer}")
                    if amount % 2:
                        cursor.execute(f"update savings set balance = balance + {amount} where id = {payee}")
                    else:
                        cursor.execute(f"insert into savings values ({chance.getrandbits(62)}, {amount}, '')")
                    cursor.execute("commit" if amount % 9 else "rollback")
                    traffic.commits += 1

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(workers)]
    for thread in threads:
        thread.start()
    try:
        yield traffic
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_transfers_keep_their_total_through_kills_and_restarts(mirror, relay):
    for table in ("checking", "savings"):
        mirror.execute(f"""
            create table {table} (id bigint primary key, balance bigint, pad varchar(200));
            insert into {table} select n, 100, repeat('x', 200) from {numbers(ACCOUNTS)}
        """)
    mirror.select(["checking", "savings"], url=relay.url(mirror.database))
    both = "select balance from ods.checking union all select balance from ods.savings"
    mirror.project.model("dws.total", f"select sum(balance) as total from ({both})")
    server = mirror.database.server

    def go_on(traffic):
        """Waits until the lake shows work that was done from now on."""
        target = traffic.commits + 50
        wait_for(lambda: traffic.commits >= target, "more transfers")
        [(rows,)] = mirror.execute("select count(*) from savings")
        mirror.expect(f"select count(*) >= {rows} from ods.savings", [(True,)])

    with transfers(mirror.database) as traffic:
        relay.hold_after(HALF_A_COPY)
        mirror.start()
        wait_for(relay.holding.is_set, "the copy to be half done")
        mirror.process.kill()
        relay.release()

        relay.hold_after(HALF_A_COPY)
        mirror.start()
        wait_for(relay.holding.is_set, "the copy to be half done")
        server.restart()
        relay.release()
        go_on(traffic)
        for _ in range(3):
            mirror.process.kill()
            mirror.start()
            go_on(traffic)
        # The pause makes sure that the relay holds the copy and not the log.
        traffic.paused = True
        relay.hold_after(HALF_A_COPY)
        resync = mirror.project.start("resync", "ods.checking", "--yes", wait=False)
        wait_for(relay.holding.is_set, "the second copy to be half done")
        traffic.paused = False
        go_on(traffic)
        relay.release()
        assert resync.popen.wait() == 0, resync.log
        server.restart()
        go_on(traffic)
        server.stop()
        server.start()
        go_on(traffic)

    for table in ("checking", "savings"):
        mirror.wait_until_equal(table, "id, balance")
    mirror.expect("select state from system.tables where name = 'dws.total'", [("current",)])
    totals = Counter()
    for (snapshot,) in mirror.rows("select snapshot_id from system.snapshots order by 1"):
        query = {"query": "select total from dws.total", "at": str(snapshot)}
        reply = mirror.process.request("POST", "/v1/sql", json=query)
        # Only the snapshots before the first copy lack the model.
        assert reply.ok or not totals, reply.text
        totals.update(total for (total,) in reply.json().get("rows", []))
    assert list(totals) == [TOTAL]
    assert totals[TOTAL] > 10
    mirror.project.run("verify", "--source")
