"""A `lakefeed` source follows the tables of another lake."""

import json
import random
import shutil

import pytest

from harness import Project, wait_for, wait_until_equal
from mirror import Mirror

ITEMS = "select id, kind, amount from {}.items order by id"
AMOUNTS = "select * {} from {}.amounts"


@pytest.fixture
def other(tmp_path):
    """The project whose lake is followed. Its model has equal rows, and no key."""
    with Project(tmp_path / "other") as other:
        columns = {"id": "bigint", "kind": "varchar", "amount": "int"}
        items = {"type": "files", "path": "items.jsonl", "key": "id", "columns": columns}
        other.settings(sources={"items": items})
        other.model("dws.amounts", "select kind, amount from ods.items")
        fill(other, 0)
        yield other
    for process in other.processes:
        print(process.log)


def fill(other, seed, count=30):
    """Rewrites the file, which adds, changes and deletes rows."""
    chance = random.Random(seed)

    def item(id):
        return {"id": id, "kind": chance.choice(["a", "b", None]), "amount": chance.randrange(3)}

    other.write_jsonl("items.jsonl", map(item, chance.sample(range(count * 4 // 3), count)))


def follow(project, lake="../other/lake", tables=("ods.items", "dws.*"), **settings):
    source = {"type": "lakefeed", "lake": lake, "schema": "copy", "tables": tables, "every": "50ms"}
    project.settings(sources={"other": json.loads(json.dumps(source | settings))})


def assert_equal(project, other):
    assert project.rows(ITEMS.format("copy")) == other.rows(ITEMS.format("ods"))
    copied = project.sql(AMOUNTS.format("except (_ingested_at)", "copy"))
    # As text, so that the order of the columns counts.
    assert sorted(map(str, copied)) == sorted(map(str, other.sql(AMOUNTS.format("", "dws"))))


def catch_up(project, other):
    """Runs both, and tells whether the follower had to compare a whole table."""
    other.run_once()
    log = project.run_once().stderr
    assert_equal(project, other)
    return "comparing all of" in log


def test_copies_follow_updates_and_deletes_through_kills(project, other):
    follow(project)
    project.model(
        "dws.apart", "select (select count(*) from copy.items) - (select count(*) from copy.amounts) as n"
    )
    other.settings(flush="1s")
    writer, follower = other.start(), project.start()
    for turn in range(1, 13):
        fill(other, turn, count=20 + turn)
        if turn % 2:
            project.wait_for_rows("select count(*) from copy.items", [(20 + turn,)])
        if turn % 3 == 0:
            follower.kill()
            follower = project.start()
        if turn % 5 == 0:
            writer.kill()
            writer = other.start()
    other.wait_for_rows("select count(*) from dws.amounts", [(32,)])
    project.wait_for_rows("select count(*) from copy.amounts", [(32,)])
    wait_until_equal(lambda: follower.rows("select n from dws.apart"), [(0,)])
    assert_equal(project, other)
    follower.stop()


def test_copies_follow_changes_of_columns_and_rebuilds(project, other):
    follow(project)
    catch_up(project, other)
    for seed, columns in enumerate(
        [
            "kind, amount, id % 2 as odd",
            "kind, cast(amount as bigint) as amount, id % 2 as odd",
            "kind, id % 3 as third, amount",
            "amount as kind, kind as amount",
            "named_struct('of', [kind]) as nested, cast(amount as double) / 3 as part",
            "named_struct('of', [kind]) as nested, cast(amount as double) / 3 as part",
        ]
    ):
        other.model("dws.amounts", f"select {columns} from ods.items")
        fill(other, seed + 1)
        catch_up(project, other)

    version = "select table_version from system.tables where name = 'copy.amounts'"
    before = project.value(version)
    other.run("rebuild", "dws.amounts", "--yes")
    other.run("compact")
    assert not catch_up(project, other)
    project.run("resync", "copy.amounts", "--yes")
    catch_up(project, other)
    assert project.value(version) == before, "equal rows stay as they are"


def test_a_renamed_or_dropped_column_rewrites_no_row(project, other, mysql_server):
    shop = Mirror(other, mysql_server.create_database())
    shop.execute("create table shops (id int primary key, town text, floors int)")
    shop.execute("insert into shops values (1, 'x', 2), (2, 'y', 3), (3, 'z', 4)")
    shop.select(["shops"])
    other.model("dws.amounts", "select 1 as n")
    other.run_once()
    follow(project, tables=["ods.shops"])
    project.run_once()
    stamp = "select _ingested_at from copy.shops where id = 1"
    before = project.value(stamp)

    for change in ["rename column town to city", "drop column floors", "add column floors int"]:
        shop.execute(f"alter table shops {change}")
    shop.execute("update shops set floors = 9 where id = 2")
    shop.execute("delete from shops where id = 3")
    other.run_once()
    project.run_once()
    assert project.rows("select id, city, floors from copy.shops order by id") == [
        (1, "x", None),
        (2, "y", 9),
    ]
    assert project.value(stamp) == before


def test_a_change_of_many_deliveries_becomes_visible_at_once(project, other):
    follow(project, tables=["big.rows"])
    project.settings(memory="64MB")
    project.model("dws.total", "select count(*) as rows, sum(n) as total from copy.rows")
    numbers = "select value % 50000 as n, repeat('x', 40) as text from range(200000)"
    other.run("sql", f"create table big.rows as {numbers}")
    project.start()
    project.wait_for_rows("select rows from dws.total", [(200_000,)])
    other.run("sql", "update big.rows set n = -n where n % 2 = 1")
    project.wait_for_rows("select total from dws.total", [(-100_000,)])
    changes = "select count(*) from system.snapshots where table_version like '%copy.rows%'"
    assert project.value(changes) == 2


def test_it_recovers_when_its_snapshot_has_expired_been_erased_or_replaced(project, other, tmp_path):
    follow(project)
    catch_up(project, other)
    fill(other, 1)
    assert not catch_up(project, other)
    shutil.copytree(other.path / "lake", tmp_path / "saved")

    other.settings(history="1ms")
    fill(other, 2)
    other.run_once()
    fill(other, 3)
    other.run_once()
    other.run("expire")
    assert catch_up(project, other)

    other.settings(history="30d")
    other.run("erase", "ods.items", "--where", "kind = 'a'", "--yes")
    assert catch_up(project, other)
    assert project.value("select count(*) from copy.items where kind = 'a'") == 0

    # Put back in place, the lake has its old id and uses snapshot numbers and row ids again.
    follower = project.start()
    (other.path / "lake").rename(tmp_path / "replaced")
    (tmp_path / "saved").rename(other.path / "lake")
    fill(other, 4, count=33)
    other.run_once()
    project.wait_for_rows("select count(*) from copy.amounts", [(33,)])
    assert_equal(project, other)
    follower.stop()


def test_it_follows_a_lake_in_a_bucket(project, other, bucket):
    bucket.hold_lake_of(other)
    bucket.give_keys_to(project)
    follow(project, lake=bucket.url)
    catch_up(project, other)
    fill(other, 1)
    assert not catch_up(project, other)


def test_a_table_that_is_missing_is_waited_for(project, other):
    follow(project, tables=["dws.amounts", "dws.later"])
    assert "there is no lake at" in project.run("check", status=None).stdout + project.run_once(1).stderr
    assert not (other.path / "lake").exists()
    other.run_once()
    assert "no stored table dws.later" in project.run_once(status=1).stderr
    assert project.value("select count(*) from copy.amounts") == 30

    follower = project.start()
    wait_for(lambda: "dws.later" in str(follower.rows("select detail from system.sources")), "the warning")
    other.model("dws.later", "select 7 as n")
    other.run_once()
    project.wait_for_rows("select n from copy.later", [(7,)])


def test_settings_that_would_corrupt_a_copy_are_refused(project, other):
    for tables, reason in [(["items"], "needs its schema"), ({"ods.items": {"key": "kind"}}, "no `key`")]:
        follow(project, tables=tables)
        assert reason in project.run_once(status=2).stderr
    follow(project, lake="lake")
    assert "cannot follow itself" in project.run_once(status=1).stderr
    other.model("dws.items", "select 1 as n")
    other.run_once()
    follow(project)
    assert "would fill copy.items" in project.run_once(status=1).stderr
