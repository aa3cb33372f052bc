"""Running a project: faults in its files, edits, slow models, and the commands around them."""

import json
import shutil

import pytest

from harness import Project, wait_for, wait_until_equal
from harness.changes import insert
from harness.readers import read_with_duckdb
from shop import Shop, expect, newest, states, with_header

ORDERS = [insert(id=1, user_id=1, amount=10), insert(id=2, user_id=2, amount=5)]
TOTAL = "select total from ads.total"


@pytest.fixture
def models(project):
    project.model("dwd.orders", "select id, amount from ods.orders")
    project.model("ads.total", "select sum(amount) as total from dwd.orders")


def test_cycles_and_unknown_names_are_found_before_any_table_exists(project, models):
    shop = Shop(project)
    project.model("a.one", "select *\nfrom a.two")
    project.model("a.two", with_header("select * from a.one", "description: closes the ring"))
    project.model("a.typo", "select 1\n\nfrom ods.order")
    errors = project.run("check", status=2).stderr
    assert "models/a/one.sql:2: models read each other in a cycle: a.one -> a.two -> a.one" in errors
    assert "models/a/two.sql:4" in errors
    assert "models/a/typo.sql:3: there is no table ods.order; did you mean ods.orders?" in errors
    assert not (project.path / "lake").exists()

    assert "models/a/typo.sql:3" in shop.change(status=2, orders=ORDERS).stderr
    assert project.value(TOTAL) == 15
    assert states(project)["a.typo"] == "invalid"


@pytest.mark.parametrize("broken", ["select id, amout from ods.orders", "selec 1", "select * from ads.total"])
def test_a_broken_file_keeps_its_last_good_definition(project, models, broken):
    shop = Shop(project)
    shop.change(orders=ORDERS)
    project.model("dwd.orders", broken)
    assert "models/dwd/orders.sql:1" in shop.change(status=2, orders=[insert(id=3, amount=1)]).stderr
    assert project.value(TOTAL) == 16


@pytest.mark.parametrize(
    ("header", "cause"),
    [("partition_by: [amout]", "did you mean amount?"), ("partition_by: [day(amount)]", "amount")],
)
def test_check_finds_a_header_that_does_not_fit_its_query(project, models, header, cause):
    Shop(project).change(orders=ORDERS)
    project.model("dwd.orders", with_header("select id, amount from ods.orders", header))
    errors = project.run("check", status=2).stderr
    assert "models/dwd/orders.sql" in errors
    assert cause in errors


def test_a_removed_file_leaves_the_table_until_it_is_dropped(project, models):
    shop = Shop(project)
    shop.change(orders=ORDERS)
    assert "remove that file" in project.run("drop", "ads.total", "--yes", status=2).stderr
    assert "the source orders" in project.run("drop", "ods.orders", "--yes", status=2).stderr
    shutil.rmtree(project.path / "models")
    shop.change(orders=[insert(id=3, amount=1)])
    assert project.value(TOTAL) == 16
    assert {row["action"] for row in project.report("plan")} == {"keep"}

    assert "ads.total" in project.run("drop", "dwd.orders", "--yes", status=2).stderr
    before = newest(project)
    project.run("drop", "ads.total", "--yes")
    shop.change()
    assert "ads.total" not in states(project)
    assert project.value(TOTAL, "--at", before) == 16


def test_apply_swaps_a_model_in_together_with_its_dependants(project, models):
    Shop(project, posted=True)
    process = project.start()
    process.post("orders", ORDERS)
    expect(process, TOTAL, [(15,)])

    project.model("dwd.orders", "-- the same\nSELECT id,\n  amount FROM ods.orders")
    assert project.report("plan") == []
    project.model("dwd.orders", "select id, amount * 100 as amount from ods.orders")
    plan = [(row["model"], row["action"], row["input_rows"]) for row in project.report("plan")]
    assert plan == [("dwd.orders", "rebuild", 2), ("ads.total", "follow", 2)]
    assert process.rows(TOTAL) == [(15,)]

    project.run("apply")
    assert process.rows(TOTAL) == [(1500,)]
    [(changed,)] = process.rows(
        "select table_version from system.snapshots order by rows_removed desc limit 1"
    )
    assert set(json.loads(changed)) == {"dwd.orders", "ads.total"}

    project.model("dwd.orders", "select id from ods.orders")
    assert "models/ads/total.sql:1" in project.run("apply", status=2).stderr
    process.post("orders", [insert(id=3, amount=1)])
    expect(process, TOTAL, [(1600,)])


def test_a_change_of_comment_and_a_rebuild_rewrite_no_row(project, models):
    shop = Shop(project)
    shop.change(orders=ORDERS)
    versions = "select name, table_version from system.tables"
    before = project.rows(versions)
    project.model("dwd.orders", "select id, amount -- in cents\nfrom ods.orders")
    shop.change()
    asked = project.run("rebuild", "dwd.orders", status=2)
    assert "ads.total" in asked.stdout
    project.run("rebuild", "dwd.orders", "--yes")
    assert project.rows(versions) == before
    assert project.rows("select model, kind, state from system.runs") == [("dwd.orders", "rebuild", "done")]


def test_a_model_follows_a_view_and_a_new_column(project):
    project.settings(sources={"items": {"type": "files", "path": "*.jsonl"}})
    project.model("dwd.large", with_header("select * from ods.items where n > 1", "view: true"))
    project.model("dws.copy", "select * except (_ingested_at) from dwd.large")
    project.write_jsonl("1.jsonl", [{"n": 1}, {"n": 2}])
    project.run_once()
    project.write_jsonl("2.jsonl", [{"n": 3, "note": "new"}])
    project.run_once()
    assert project.rows("select * from dws.copy order by n") == [(2, None), (3, "new")]
    project.model("dwd.large", with_header("select * from ods.items where n > 2", "view: true"))
    project.run_once()
    assert (
        project.rows("select * from dws.copy")
        == project.rows("select n, note from dwd.large")
        == [(3, "new")]
    )
    assert not project.table_path("dwd.large").exists()


def test_select_leaves_other_models_behind_until_the_next_run(project, models):
    shop = Shop(project)
    project.model("ads.count", "select count(*) as n from ods.orders")
    shop.change(orders=ORDERS)
    project.write_jsonl("data/orders-100.jsonl", [insert(id=3, amount=1)])
    project.run("run", "--once", "--select", "+dwd.orders+")
    assert (project.value(TOTAL), project.value("select n from ads.count")) == (16, 2)
    assert states(project)["ads.count"] == "behind"
    project.run("verify")
    shop.change()
    assert project.value("select n from ads.count") == 3
    assert "did you mean" in project.run("run", "--once", "--select", "dwd.order", status=2).stderr


def test_a_slow_model_falls_behind_and_delays_nothing_else(project, models):
    Shop(project, posted=True)
    numbers = "(select unnest(generate_series(1, amount)) as n from ods.orders)"
    project.model(
        "ads.slow", f"select count(*) as n from {numbers} a, {numbers} b where (a.n * b.n) % 1009 = 2000"
    )
    project.model("ads.slower", "select n + 1 as n from ads.slow")
    process = project.start()
    process.post("orders", ORDERS)
    expect(process, "select n from ads.slower", [(1,)])

    # A million million pairs: it never ends.
    process.post("orders", [insert(id=3, amount=1_000_000)])
    process.post("orders", [insert(id=4, amount=1)])
    expect(process, TOTAL, [(1_000_016,)])
    behind = "select name from system.tables where state = 'behind' order by 1"
    expect(process, behind, [("ads.slow",), ("ads.slower",)])

    project.model("ads.slow", "select count(*) as n from ods.orders")
    project.run("apply")
    expect(process, "select n from ads.slower", [(5,)])
    process.stop()


def test_other_engines_see_a_change_after_the_flush_period(project, models):
    Shop(project, posted=True)
    project.settings(flush="200ms")
    process = project.start()
    process.post("orders", ORDERS)
    wait_for((project.table_path("ads.total") / "metadata/version-hint.text").exists, "the first flush")
    wait_until_equal(lambda: read_with_duckdb(project.table_path("ads.total")).to_pylist(), [{"total": 15}])


def test_a_snapshots_record_names_its_tables_and_source_ranges(project, models):
    Shop(project).change(orders=ORDERS)
    version = project.value("select table_version from system.tables where name = 'ods.orders'")
    [record] = project.report("log", version)
    assert json.loads(record["table_version"])["ods.orders"] == record["snapshot_id"] == version
    assert "orders-000.jsonl" in "".join(json.loads(record["source_range"])["orders"])
    assert record["pipeline_run_id"]
    assert int(record["checksum"], 16) > 0
    assert "no snapshot 999" in project.run("log", 999, status=2).stderr


def test_a_copied_lake_is_read_only_until_it_is_adopted(project, models, tmp_path):
    Shop(project).change(orders=ORDERS)
    shutil.copytree(project.path, tmp_path / "copy")
    with Project(tmp_path / "copy") as copy:
        assert copy.value(TOTAL) == 15
        assert "lakefeed adopt" in copy.run_once(status=1).stderr
        copy.run("adopt")
        copy.write_jsonl("data/orders-100.jsonl", [insert(id=3, amount=1)])
        copy.run_once()
        assert (copy.value(TOTAL), project.value(TOTAL)) == (16, 15)


def test_dead_letters_are_listed_replayed_once_and_discarded(project):
    def source(kind):
        items = {"type": "files", "path": "*.jsonl", "columns": {"n": kind}, "drift_guard": False}
        project.settings(sources={"items": items})

    source("int")
    project.model("ads.total", "select sum(n) as total from ods.items")
    project.write("1.jsonl", '{"n": 1}\n{"n": 5000000000}\n{"n": \n')
    project.run_once()
    assert [row["position"] for row in project.report("dead-letters", "list")] == ["1.jsonl:2", "1.jsonl:3"]

    source("bigint")
    for _ in range(2):
        project.run("dead-letters", "replay")
        assert project.value(TOTAL) == 5_000_000_001
    assert [row["position"] for row in project.report("dead-letters", "list", "items")] == ["1.jsonl:3"]
    project.run("dead-letters", "discard", "items")
    assert project.report("dead-letters", "list") == []


def test_resync_reads_a_table_again(project, models):
    shop = Shop(project)
    shop.change(orders=ORDERS)
    shop.change(orders=[insert(id=3, amount=1)])
    (project.path / "data/orders-001.jsonl").unlink()
    assert "ads.total" in project.run("resync", "ods.orders", status=2).stdout
    project.run("resync", "ods.orders", "--yes")
    assert project.value(TOTAL) == 15


def test_model_tests_show_the_rows_that_differ(project, models):
    Shop(project)
    case = "model: ads.total\ngiven:\n  {}: [{{id: 1, amount: 2}}, {{id: 2, amount: 3}}]\nexpect: [{}]\n"
    project.write("tests/from_source.yaml", case.format("ods.orders", "{total: 5}"))
    project.write("tests/from_model.yaml", case.format("dwd.orders", "{total: 5}"))
    assert [row["result"] for row in project.report("test")] == ["passed", "passed"]

    project.write("tests/from_model.yaml", case.format("dwd.orders", "{total: 6}"))
    errors = project.run("test", status=3).stderr
    assert 'missing:    {"total":6}' in errors
    assert 'unexpected: {"total":5}' in errors
    project.write("tests/from_model.yaml", case.format("dwd.orders", "{total: 5}, {total: 5}"))
    project.run("test", status=3)
    project.write("tests/from_model.yaml", case.format("dwd.orders", "{totl: 5}"))
    assert "did you mean total?" in project.run("test", status=2).stderr
    assert not (project.path / "lake").exists()
