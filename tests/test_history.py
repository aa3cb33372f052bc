"""Any past state can be seen, compared, restored and verified."""

import json

import pytest

from harness.changes import delete, insert, update
from shop import Shop, expect, newest, states

TOTAL = "select total from ads.total"
ORDERS = "select id, amount from ods.orders"


@pytest.fixture
def shop(project):
    shop = Shop(project)
    project.model("dwd.orders", ORDERS)
    project.model("ads.total", "select sum(amount) as total, count(distinct amount) as n from dwd.orders")
    shop.change(orders=[insert(id=id, amount=id) for id in (1, 2, 3)])
    project.run("tag", "good")
    return shop


def test_a_snapshot_is_named_by_number_time_or_tag(project, shop):
    [record] = project.report("log", "good")
    shop.change(orders=[insert(id=4, amount=4)])
    for when in (record["snapshot_id"], record["created_at"], "good"):
        done = project.run("sql", TOTAL, "--at", when, "--format", "csv")
        assert (done.stdout.split(), done.stderr) == (
            ["total", "6"],
            f"at snapshot {record['snapshot_id']}\n",
        )
    both = "select a.total - b.total from ads.total a, ads.total for system_time as of 'good' b"
    assert project.value(both) == 4
    assert "or earlier" in project.run("sql", TOTAL, "--at", "2001-01-01", status=2).stderr

    assert "already names" in project.run("tag", "good", status=2).stderr
    project.run("tag", "12", status=2)
    project.run("tag", "good", "--delete")
    project.run("sql", TOTAL, "--at", "good", status=2)


def test_diff_pairs_rows_by_key_and_ignores_those_that_came_back(project, shop):
    shop.change(
        orders=[delete(id=1), update(id=2, amount=20), update(id=3, amount=30), insert(id=4, amount=4)]
    )
    shop.change(orders=[update(id=3, amount=3)])
    rows = [tuple(row.values()) for row in project.report("diff", "dwd.orders", "good")]
    assert rows == [("removed", 1, 1), ("changed_from", 2, 2), ("changed_to", 2, 20), ("added", 4, 4)]
    assert project.report("diff", "dwd.orders", "good", "good") == []


def test_a_wrong_model_is_rolled_back_and_resumes_like_a_clean_run(project, shop):
    def models(*options):
        return [
            project.rows(f"select * from {name} order by 1", *options) for name in ("dwd.orders", "ads.total")
        ]

    project.model("dwd.orders", "select id, -amount as amount, 'wrong' as note from ods.orders")
    project.model("ads.extra", "select note from dwd.orders")
    shop.change(orders=[insert(id=4, amount=4)])
    wrong = newest(project)
    assert "ads.extra" in project.run("rollback", "good", status=2).stdout
    assert newest(project) == wrong

    project.run("rollback", "good", "--yes")
    assert models() == models("--at", "good")
    assert "ads.extra" not in states(project)
    assert states(project)["ads.total"] == "paused"
    project.run("verify")
    project.run("rollback", wrong, "--yes")
    assert models() == models("--at", wrong)
    project.run("rollback", "good", "--yes")

    project.model("dwd.orders", ORDERS)
    (project.path / "models/ads/extra.sql").unlink()
    shop.change(orders=[insert(id=5, amount=4)])
    assert project.value(TOTAL) == 6
    project.run("resume")
    shop.change(orders=[delete(id=1)])
    assert project.rows("select * from ads.total") == [(13, 3)]
    project.run("verify")


def test_a_running_process_keeps_taking_records_while_rolled_back_or_paused(project):
    Shop(project, posted=True)
    project.model("ads.total", "select sum(amount) as total from ods.orders")
    process = project.start()
    process.post("orders", [insert(id=1, amount=1)])
    expect(process, TOTAL, [(1,)])
    project.run("tag", "good")
    project.model("ads.total", "select -sum(amount) as total from ods.orders")
    project.run("apply")

    for total, stop in [(1, ["rollback", "good", "--yes"]), (2, ["pause"])]:
        project.run(*stop)
        process.post("orders", [insert(id=total + 1, amount=1)])
        assert process.rows(TOTAL) == [(total,)]
        project.run("resume")
        assert process.rows(TOTAL) == [(total + 1,)]
    assert "cannot be rewound" in project.run("rollback", "good", "--sources", "--yes", status=2).stderr


def test_rewound_files_are_read_again_and_still_own_their_rows(project):
    project.settings(sources={"items": {"type": "files", "path": "*.jsonl", "drift_guard": False}})
    project.model("ads.total", "select sum(n) as total from ods.items")
    project.write_jsonl("a.jsonl", [{"n": 1}, {"n": 2}])
    project.run_once()
    project.run("tag", "good")
    project.write_jsonl("a.jsonl", [{"n": 10}, {"n": 2}])
    project.write("b.jsonl", '{"n": 100, "new": true}\n{"n": oops}\n')
    project.run_once()

    project.run("rollback", "good", "--sources", "--yes")
    for query in ("select * from ods.items order by n", "select * from system.dead_letters", TOTAL):
        assert project.rows(query) == project.rows(query, "--at", "good")
    project.run("resume")
    project.run_once()
    assert (project.value(TOTAL), len(project.report("dead-letters", "list"))) == (112, 1)


@pytest.mark.parametrize("pattern", ["tables/dwd/orders/**/*.parquet", "log/*2", "log/*"])
def test_verify_finds_one_flipped_byte(project, shop, pattern):
    assert {row["result"] for row in project.report("verify")} == {"equal"}
    damaged = max((project.path / "lake").glob(pattern))
    content = bytearray(damaged.read_bytes())
    content[len(content) // 2] ^= 1
    damaged.write_bytes(content)
    assert damaged.name in project.run("verify", status=3).stderr


def test_lineage_follows_tables_and_columns_to_the_source(project, shop):
    def steps(name):
        return [(row["direction"], row["from"], row["to"]) for row in project.report("lineage", name)]

    assert steps("dwd.orders") == [
        ("upstream", "ods.orders", "dwd.orders"),
        ("upstream", "source:orders", "ods.orders"),
        ("downstream", "dwd.orders", "ads.total"),
    ]
    assert [step[1] for step in steps("ads.total.total")] == ["dwd.orders.amount", "ods.orders.amount"]
    assert [step[2] for step in steps("ods.orders.id")] == ["dwd.orders.id"]
    assert project.run("lineage", "ads.total", "--as", "mermaid").stdout.count("-->") == 3
    event = json.loads(project.run("lineage", "ads.total", "--as", "openlineage").stdout.splitlines()[0])
    [origin] = event["outputs"][0]["facets"]["columnLineage"]["fields"]["total"]["inputFields"]
    assert (event["job"]["name"], origin["name"], origin["field"]) == ("ads.total", "dwd.orders", "amount")
    assert project.value("select count(*) from system.lineage where table_name = 'ads.total'") == 3
