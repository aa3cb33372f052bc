"""A file that is renamed, rotated or compressed keeps its rows, and gives none of them twice."""

import gzip
import itertools
import shutil

import pytest

from test_files import IDS, LETTERS, append, lines, parquet, rows, source


@pytest.mark.parametrize(
    ("name", "content"),
    [("jsonl", lines), ("parquet", lambda *ids: parquet({"id": list(ids)}))],
)
def test_a_renamed_file_is_the_same_file(project, name, content):
    source(project)
    old = project.write(f"data/a.{name}", content(1, 2))
    project.run_once()
    new = old.rename(old.with_stem("b"))
    project.run_once()
    assert project.rows(IDS) == rows(1, 2)

    old.write_bytes(content(3))
    new.write_bytes(content(1, 4))
    project.run_once()
    assert project.rows(IDS) == rows(1, 3, 4)
    old.write_bytes(content(5))
    project.run_once()
    assert project.rows(IDS) == rows(1, 4, 5)


def test_files_may_swap_names_and_take_each_others_place(project):
    source(project)
    a, b = project.write("data/a.jsonl", lines(1)), project.write("data/b.jsonl", lines(2))
    project.run_once()
    aside = a.rename(a.with_name("aside"))
    b.rename(a)
    aside.rename(b)
    project.run_once()
    assert project.rows(IDS) == rows(1, 2)
    a.replace(b)
    project.run_once()
    assert project.rows(IDS) == rows(2)


def test_an_equal_file_is_another_file(project):
    source(project)
    first = project.write("data/a.jsonl", lines(1))
    project.run_once()
    first.unlink()
    second = project.write("data/b.jsonl", lines(1))
    project.run_once()
    shutil.copy(second, second.with_stem("c"))
    project.run_once()
    assert project.rows(IDS) == rows(1, 1, 1)


def rotate(log, how):
    """As logrotate does."""
    suffix = ".gz" if how == "compress" else ""
    for number in range(9, 0, -1):
        if (older := log.with_name(f"{log.name}.{number}{suffix}")).exists():
            older.rename(log.with_name(f"{log.name}.{number + 1}{suffix}"))
    first = log.with_name(f"{log.name}.1")
    if how == "copytruncate":
        shutil.copy(log, first)
    else:
        log.rename(first)
    log.write_bytes(b"")
    if how == "compress":
        first.with_name(f"{first.name}.gz").write_bytes(gzip.compress(first.read_bytes()))
        first.unlink()


@pytest.mark.parametrize("path", ["data/app.log", "data/app.log*"])
@pytest.mark.parametrize("how", ["create", "copytruncate", "compress"])
def test_a_rotated_log_loses_nothing_and_doubles_nothing(project, path, how):
    source(project, path)
    ids = itertools.count()
    log = project.write("data/app.log", lines(next(ids)))
    project.run_once()
    for rotations in (1, 2, 1):
        for _ in range(rotations):
            append(log, lines(next(ids)))
            rotate(log, how)
        append(log, lines(next(ids), next(ids)))
        project.run_once()
    assert project.rows(IDS) == rows(*range(next(ids)))


def test_a_running_process_follows_rotations(project):
    source(project, "data/app.log")
    log = project.write("data/app.log", lines(0))
    project.start()
    for last in (2, 4, 6):
        project.wait_for_rows(IDS, rows(*range(last - 1)))
        append(log, lines(last - 1))
        rotate(log, "create")
        append(log, lines(last))
    project.wait_for_rows(IDS, rows(*range(7)))


def test_the_live_log_is_newer_than_those_rotated_out_of_it(project):
    source(project, "data/app.csv*", key="id")
    project.write("data/app.csv.1", "id,v\n1,old\n2,old\n")
    project.write("data/app.csv", "id,v\n1,new\n")
    project.run_once()
    assert project.rows("select id, v from ods.t order by id") == [(1, "new"), (2, "old")]


def test_an_export_with_a_dated_backup_is_still_replaced(project):
    source(project, "data/a.csv")
    export = project.write("data/a.csv", "id\n1\n2\n")
    project.run_once()
    export.rename(export.with_name("a.csv.20260301"))
    export.write_text("id\n2\n3\n")
    project.run_once()
    assert project.rows(IDS) == rows(2, 3)


def test_a_moved_file_takes_its_new_folders_columns_and_keeps_its_dead_letters(project):
    source(project, columns={"id": "int"})
    file = project.write("data/region=east/a.csv", "id\n1\n9000000000\n")
    project.run_once()
    file.parent.rename(project.path / "data/region=west")
    project.run_once()
    source(project, columns={"id": "bigint"})
    project.run("dead-letters", "replay")
    assert project.rows("select id, region from ods.t order by id") == [(1, "west"), (9000000000, "west")]
    assert project.rows(LETTERS) == []
