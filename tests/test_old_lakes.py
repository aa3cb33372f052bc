"""Every version opens and continues the lakes that earlier ones wrote. Never write those again."""

import json
import shutil

import pytest

from harness.changes import delete, update
from harness.readers import read_with_duckdb
from shop import expect
from write_old_lake import OLD_LAKES, TAG, contents, order


@pytest.mark.parametrize("version", ["0.1.0"])
def test_an_old_lake_is_read_verified_adopted_and_continued(project, version):
    project.copy_from(OLD_LAKES / version)
    shutil.copytree(OLD_LAKES / version / "lake", project.path / "lake")
    project.settings(history="100000d")
    expected = json.loads((project.path / "expected.json").read_text())
    assert contents(project) == expected["newest"]
    assert contents(project, "--at", TAG) == expected[TAG]
    assert project.rows("select position from system.dead_letters") == [("data/visits.jsonl:2",)]
    project.run("verify")

    assert "lakefeed adopt" in project.run_once(status=1).stderr
    project.run("adopt")
    assert project.report("plan") == []
    project.run_once()
    assert contents(project) == expected["newest"]

    with (project.path / "data/visits.jsonl").open("a") as file:
        file.write('{"id": 3}\n')
    process = project.start()
    process.post("orders", [delete(id=4), update(**order(5, 50))])
    expect(process, "select city, most from dws.cities order by 1", [("Lima", 16.5), ("Oslo", 50)])
    expect(process, "select id from dws.largest order by user_id", [(18,), (16,), (5,)])
    expect(process, "select id from ods.visits order by 1", [(1,), (3,)])
    process.stop()
    for command in ("compact", "expire", "verify"):
        project.run(command)
    assert contents(project, "--at", TAG) == expected[TAG]
    assert read_with_duckdb(project.table_path("ods.orders")).num_rows == 18
    cities = read_with_duckdb(project.table_path("ods.users"))["city"].to_pylist()
    assert sorted(cities) == ["Lima", "Oslo", "Oslo", "Pune"]
