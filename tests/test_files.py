"""The `files` source: formats, growing and rewritten files, folders, and what it sets aside."""

import bz2
import gzip
import io
import json
import os
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from harness import wait_until_equal
from harness.changes import delete, insert, update
from harness.readers import duckdb_connection

IDS = "select id from ods.t order by id"
LETTERS = "select position, reason from system.dead_letters order by position"


def source(project, path="data", **options):
    project.settings(sources={"t": {"type": "files", "path": path, **options}})


def lines(*ids):
    return "".join(json.dumps({"id": id}) + "\n" for id in ids).encode()


def rows(*ids):
    return [(id,) for id in ids]


def parquet(columns, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


def stored(project, query):
    """What DuckDB reads from the Iceberg table, which the query calls `t`."""
    with duckdb_connection("avro", "iceberg") as db:
        db.execute(f"create view t as from iceberg_scan('{project.table_path('ods.t')}')")
        return db.sql(query).fetchall()


def test_a_folder_may_mix_formats_and_compressions(project):
    source(project)
    project.write("data/a.jsonl", lines(1))
    project.write("data/b.json.gz", gzip.compress(lines(2)) + gzip.compress(lines(3)))
    project.write("data/deep/c.csv.zst", zstandard.compress(b"id\n4\n"))
    project.write("data/d.parquet", parquet({"id": pa.array([5], pa.int16())}))
    project.write("data/e.json", json.dumps([{"id": 6}, {"id": 7}], indent=2))
    for passed_over in ["_SUCCESS", "README.md", ".hidden.json", "f.json.tmp", "_temporary/g.json"]:
        project.write(f"data/{passed_over}", lines(99))
    project.run_once()
    assert project.rows(IDS) == rows(1, 2, 3, 4, 5, 6, 7)
    assert project.rows(LETTERS) == []


def test_files_are_read_once_and_in_the_order_of_their_numbers(project):
    source(project, "data/part-*.csv", key="id")
    project.write("data/part-10.csv", "v,id\nlast,1\n")
    project.write("data/part-9.csv", "id,v\n1,first\n2,first\n")
    project.run_once()
    snapshots = project.value("select count(*) from system.snapshots")
    project.run_once()
    assert project.rows("select id, v from ods.t order by id") == [(1, "last"), (2, "first")]
    assert project.value("select count(*) from system.snapshots") == snapshots


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_a_file_may_grow_be_rewritten_and_go(project, pack):
    source(project)
    file = project.write("data/a.jsonl", pack(lines(1, 2)))
    project.write("data/b.jsonl", lines(2))
    project.run_once()
    append(file, pack(lines(3)))
    project.run_once()
    assert project.rows(IDS) == rows(1, 2, 2, 3)

    project.write("data/a.jsonl", pack(lines(1, 5, 3, 4)))
    project.run_once()
    assert project.rows(IDS) == rows(1, 2, 3, 4, 5)
    file.unlink()
    project.run_once()
    assert project.rows(IDS) == rows(1, 2, 3, 4, 5)


def test_modification_times_decide_nothing(project):
    source(project)
    file = project.write("data/b.jsonl", lines(1))
    written = file.stat()
    project.run_once()
    file.write_bytes(lines(2))
    os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))
    os.utime(project.write("data/a.jsonl", lines(3)), (0, 0))
    project.run_once()
    assert project.rows(IDS) == rows(2, 3)


def test_a_half_written_last_line_is_read_once_it_is_whole(project):
    source(project)
    objects = project.write("data/a.jsonl", lines(1) + b'{"id": 2')
    table = project.write("data/b.csv", "id\n3\n4")
    assert "a.jsonl ends in the middle of a record" in project.run_once().stderr
    assert project.rows(IDS) == rows(1, 3, 4)
    append(objects, b"0}\n")
    append(table, b"0\n")
    project.run_once()
    assert project.rows(IDS) == rows(1, 3, 20, 40)
    assert project.rows(LETTERS) == []


def test_a_cut_off_line_that_nobody_finishes_becomes_a_dead_letter(project):
    source(project)
    os.utime(project.write("data/a.jsonl", lines(1) + b'{"id": 2'), (0, 0))
    project.run_once()
    assert project.rows(IDS) == rows(1)
    assert project.rows("select position from system.dead_letters") == [("data/a.jsonl:2",)]


def test_a_running_process_follows_new_growing_and_rewritten_files(project):
    source(project, "data/*.jsonl")
    padding = json.dumps({"id": 1, "padding": "x" * 9_000_000}).encode() + b"\n"
    large = project.write("data/a.jsonl", padding)
    process = project.start()
    for change, expected in [
        (lambda: None, [1]),
        (lambda: append(large, lines(2) + b'{"id"'), [1, 2]),
        (lambda: append(large, b": 3}\n"), [1, 2, 3]),
        (lambda: project.write("data/b.jsonl", lines(4)), [1, 2, 3, 4]),
        (lambda: project.write("data/a.jsonl", lines(5)), [4, 5]),
    ]:
        change()
        wait_until_equal(lambda: process.rows(IDS), rows(*expected))
    process.stop()


def test_bad_records_are_kept_with_their_place_and_can_be_replayed(project):
    source(project, columns={"id": "int", "day": "date"})
    project.write("data/region=eu/a.csv", "Report\n\nid;day\n1;2024-01-05\n2;06/01/2024\n3;2024-01-07\n")
    project.write("data/b.jsonl", lines(4) + b'\n{"id": "\xff"}\n' + lines(5))
    project.run_once()
    assert project.rows(IDS) == rows(1, 3, 4, 5)
    [(first, not_text), (second, ambiguous)] = project.rows(LETTERS)
    assert (first, second) == ("data/b.jsonl:3", "data/region=eu/a.csv:5")
    assert "not UTF-8" in not_text
    assert "field `day`" in ambiguous
    assert "date_format" in ambiguous

    source(project, columns={"id": "int", "day": "date"}, date_format="%d/%m/%Y")
    project.run("dead-letters", "replay")
    assert project.rows("select day, region from ods.t where id = 2") == [("2024-01-06", "eu")]
    assert [position for position, _ in project.rows(LETTERS)] == ["data/b.jsonl:3"]


def test_a_broken_file_spares_its_neighbours_and_its_own_old_rows(project):
    source(project)
    whole = parquet({"id": [1]})
    project.write("data/a.parquet", whole)
    project.run_once()
    project.write("data/a.parquet", whole[:-9])
    project.write("data/b.parquet", parquet({"id": ["text"]}))
    project.write("data/c.jsonl", b'{"id": "' + b"x" * 30_000_000 + b'"}\n' + lines(3))
    project.run_once(status=None)
    assert project.rows(IDS) == rows(1, 3)
    [(_, cut), (_, changed), (position, long)] = project.rows(LETTERS)
    assert "not a complete Parquet file" in cut
    assert "its type changed from bigint to varchar" in changed
    assert (position, long) == ("data/c.jsonl:1", "the record is larger than the limit of 16 MiB")

    project.write("data/a.parquet", parquet({"id": [2]}))
    project.run_once(status=None)
    assert project.rows(IDS) == rows(2, 3)
    assert len(project.rows(LETTERS)) == 2


def test_stored_columns_widen_without_changing_a_value(project):
    source(project)
    project.write("data/1.jsonl", '{"id": 1, "n": 7, "x": 1, "later": null, "items": [], "o": {"a": 1}}\n')
    project.write("data/2.csv", "id,zip,empty\n2,10115,\n")
    project.run_once()
    project.write(
        "data/3.jsonl",
        '{"id": 18446744073709551615, "n": 0.25, "x": 0.30000000000000004, "later": [1],'
        ' "items": [{"k": true}], "o": {"b": "new", "a": 1.5}}\n',
    )
    project.write("data/4.csv", "id,zip,empty\n4,01067,2024-01-01\n")
    project.run_once()
    assert stored(project, "select id, n, x, later, items, o, zip, empty from t order by id") == [
        (1, 7, 1.0, None, [], {"a": 1, "b": None}, None, None),
        (2, None, None, None, None, None, "10115", None),
        (4, None, None, None, None, None, "01067", date(2024, 1, 1)),
        (2**64 - 1, 0.25, 0.1 + 0.2, [1], [{"k": True}], {"a": 1.5, "b": "new"}, None, None),
    ]


def test_parquet_types_and_far_dates_survive(project):
    source(project)
    far = datetime(9999, 12, 31, 23, 59, 59, 999999)
    columns = {
        "Far": pa.array([far], pa.timestamp("us")),
        "big": pa.array([2**64 - 1], pa.uint64()),
        "price": pa.array([Decimal("1.50")], pa.decimal128(5, 2)),
        "kind": pa.array(["a"]).dictionary_encode(),
        "nested": pa.array([{"When": [far]}]),
        "counts": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
    }
    project.write("data/a.parquet", parquet(columns, use_deprecated_int96_timestamps=True))
    project.run_once()
    assert stored(project, "select far, big, price, kind, nested, counts from t") == [
        (far, 2**64 - 1, Decimal("1.50"), "a", {"when": [far]}, {"a": 1})
    ]


def test_folders_become_columns(project):
    source(project, "data/*/*/*")
    project.write("data/dt=2024-01-01/city=S%C3%A3o Paulo/a.jsonl", lines(1))
    project.write("data/dt=2024-01-02/city=__HIVE_DEFAULT_PARTITION__/a.parquet", parquet({"id": [2]}))
    project.run_once()
    assert stored(project, "select id, dt, city from t order by id") == [
        (1, date(2024, 1, 1), "São Paulo"),
        (2, date(2024, 1, 2), None),
    ]


def test_ten_thousand_small_files(project):
    source(project)
    (project.path / "data").mkdir()
    for number in range(10_000):
        (project.path / f"data/{number}.jsonl").write_bytes(lines(number))
    project.run_once()
    project.write("data/7.jsonl", lines(0))
    project.run_once()
    assert project.rows("select count(*), sum(id) from ods.t") == [(10_000, sum(range(10_000)) - 7)]


def test_resync_reads_what_is_there_now(project):
    source(project)
    gone = project.write("data/a.jsonl", lines(1))
    project.write("data/b.jsonl", lines(2))
    project.run_once()
    gone.unlink()
    project.run("resync", "ods.t", "--yes")
    project.run_once()
    assert project.rows(IDS) == rows(2)


def test_one_debezium_file_feeds_several_tables(project):
    source(project, format="debezium", tables={"users": {"key": "id"}, "orders": {"key": "no"}})
    changes = [
        ("users", insert(id=1, name="a")),
        ("orders", insert(no=1)),
        ("audit", insert(id=1)),
        ("users", update(id=1, name="b")),
        ("orders", insert(no=2)),
        ("orders", delete(no=1)),
    ]
    project.write_jsonl("data/a.jsonl", [{**change, "source": {"table": name}} for name, change in changes])
    project.run_once()
    assert project.rows("select id, name from ods.users") == [(1, "b")]
    assert project.rows("select no from ods.orders") == [(2,)]
    assert project.rows("select name from system.tables where name = 'ods.audit'") == []


def test_canal_names_its_own_key_and_types(project):
    source(project, format="canal")
    table = {"table": "t", "pkNames": ["id"], "mysqlType": {"id": "int(11)", "price": "decimal(6,2)"}}
    messages = [
        {"type": "INSERT", "data": [{"id": "1", "price": None}, {"id": "2", "price": "2.50"}]},
        {"type": "UPDATE", "data": [{"id": "1", "price": "1.25"}], "old": [{"price": None}]},
        {"type": "UPDATE", "data": [{"id": "3", "price": "2.50"}], "old": [{"id": "2"}]},
    ]
    project.write_jsonl("data/a.jsonl", [message | table for message in messages])
    project.run_once()
    assert stored(project, "select id, price from t order by id") == [(1, 1.25), (3, 2.5)]


def test_a_file_without_a_header_does_not_lose_its_first_record(project):
    source(project)
    project.write("data/a.csv", "1,ada\n2,grace\n")
    project.run_once()
    [(_, reason)] = project.rows(LETTERS)
    assert "`1,ada`, looks like a record; set `header: false`" in reason
    source(project, header=False, columns={"id": "int", "name": "varchar"})
    project.run("dead-letters", "replay")
    project.run_once()
    assert project.rows(IDS) == rows(1, 2)
    assert project.rows(LETTERS) == []


def test_a_file_that_is_no_text_is_one_dead_letter(project):
    source(project, "data/*")
    project.write("data/a.csv.bz2", bz2.compress(b"id\n1\n"))
    project.write("data/b.csv", parquet({"id": [1]}))
    project.run_once()
    assert project.rows(LETTERS) == [
        ("data/a.csv.bz2", "it is compressed with bzip2; use gzip or zstd"),
        ("data/b.csv", "it is Parquet; set `format: parquet`"),
    ]


def test_short_records_with_many_different_keys_are_read_in_pieces(project):
    source(project)
    records = [{"id": id, f"k{id % 200}": 1} for id in range(60_000)]
    records[-2]["id"] = "text"
    project.write_jsonl("data/a.jsonl", records)
    project.run_once()
    assert project.rows("select count(*), count(distinct id), sum(k7) from ods.t") == [(59_999, 59_999, 300)]
    assert project.value("select position from system.dead_letters") == "data/a.jsonl:59999"
