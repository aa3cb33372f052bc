"""The `hudi` sink, read by Hudi's Python reader and, in the slow tests, by Spark as well."""

import itertools
import random
import shutil
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hudi import HudiTable

from harness.changes import delete, insert, update
from hudi_readers import assert_equals_table, read_with_python, read_with_spark, storage_of, timeline

COLUMNS = {"id": "bigint", "shop": "varchar", "amount": "decimal(12,2)", "sold_at": "timestamp"}
SHOPS = ["north", "south/east", "západ 西", None, "a=b %2F+", "__x#?[", " 007", ".."]
FILE_NUMBERS = itertools.count()


@pytest.fixture(params=["python", pytest.param("spark", marks=pytest.mark.slow)])
def read(request):
    if request.param == "python":
        return read_with_python
    spark = request.getfixturevalue("spark")
    return lambda path: read_with_spark(spark, path)


def sale(id, version=0):
    sold_at = f"2026-03-{1 + (id + version) % 2:02}T{id % 2:02}:30:00.123456"
    shop = SHOPS[(id + version) % len(SHOPS)]
    return {"id": id, "shop": shop, "amount": id * version + 0.25, "sold_at": sold_at}


def use(project, sink=(), **source):
    """Returns the folder of the Hudi table."""
    defaults = {"type": "files", "path": "data/*.jsonl", "format": "debezium", "key": "id"}
    project.settings(
        sources={"sales": defaults | {"columns": COLUMNS} | source},
        sinks={"hudi": {"type": "hudi", "path": "hudi", "tables": ["ods.sales"], **dict(sink)}},
    )
    return project.path / "hudi/ods/sales"


def load(project, records, status=0):
    project.write_jsonl(f"data/{next(FILE_NUMBERS):05}.jsonl", records)
    return project.run_once(status)


def data_files(path):
    return {file for pattern in ["*.parquet", ".*.log.*"] for file in path.rglob(pattern)}


@pytest.mark.parametrize(
    ("partition_by", "derived"),
    [
        ([], []),
        (["shop"], []),
        (["hour(sold_at)", "bucket(2, id)"], ["sold_at_hour", "id_bucket_2"]),
    ],
    ids=["whole", "by shop", "by hour and bucket"],
)
def test_changes_are_merged_on_read_and_then_compacted(project, read, partition_by, derived):
    def agreeing_rows():
        return assert_equals_table(read(path), project, "ods.sales", derived=derived)

    path = use(project, {"compact_after": 3}, partition_by=partition_by)
    load(project, [insert(**sale(id)) for id in range(300)])
    assert agreeing_rows() == 300
    bases = data_files(path)

    # Each of these updates also moves its row to another partition, and the next moves it back.
    load(project, [update(**sale(id, 1)) for id in range(0, 300, 3)] + [delete(id=id) for id in range(50)])
    load(project, [update(**sale(id, 8), note=f"new {id}") for id in range(0, 300, 6)] + [delete(id=299)])
    assert timeline(path) == ["deltacommit"] * 3
    assert bases < data_files(path)
    assert agreeing_rows() == 258

    load(project, [insert(**sale(1, 3))])
    assert "commit" in timeline(path)
    assert agreeing_rows() == 259


def test_a_rewrite_follows_changes_that_hudi_cannot_make_in_place(project, read):
    path = use(project, {"tables": ["dwd.sales"]}).parents[1] / "dwd/sales"
    project.write_jsonl("data/first.jsonl", [insert(**sale(id)) for id in range(40)])
    for header, columns, derived in [
        ("", "id, shop, amount, sold_at", []),
        ("", "id, amount as total, sold_at", []),
        ("partition_by: [month(sold_at), id]", "id % 2 as id, id as n, sold_at", ["sold_at_month"]),
        ("partition_by: [month(sold_at)]", "id % 2 as id, id as n, sold_at", ["sold_at_month"]),
        ("", "cast(id as varchar) as id, id as n", []),
    ]:
        key = "n" if "as n" in columns else "id"
        project.model("dwd.sales", f"/*---\nkey: [{key}]\n{header}\n---*/\nselect {columns} from ods.sales")
        project.run_once()
        assert assert_equals_table(read(path), project, "dwd.sales", derived=derived) == 40


def test_empty_text_in_a_partition_column_stays_apart_from_null(project, read):
    path = use(project, partition_by=["shop"])
    load(project, [insert(id=1, shop="north"), insert(id=2, shop=None)])
    for id, shop in [(3, ""), (4, "__HIVE_DEFAULT_PARTITION__")]:
        load(project, [insert(id=id, shop=shop)])
        assert assert_equals_table(read(path), project, "ods.sales", derived=["shop_identity"]) == id
    assert timeline(path) == ["replacecommit", "deltacommit"]


def test_every_type_in_base_files_log_files_and_after_compaction(project, read):
    moment = datetime(1969, 12, 31, 23, 59, 59, 999999)
    values = {
        "flag": pa.scalar(True),
        "small": pa.scalar(-(2**31), pa.int32()),
        "ratio": pa.scalar(0.5, pa.float32()),
        "tiny": pa.scalar(5e-300),
        "cents": pa.scalar(Decimal("-9999999.99"), pa.decimal128(9, 2)),
        "huge": pa.scalar(Decimal("9" * 28 + "." + "9" * 10), pa.decimal128(38, 10)),
        "day": pa.scalar(moment.date()),
        "wall": pa.scalar(moment),
        "instant": pa.scalar(moment, pa.timestamp("us", "UTC")),
        "text": pa.scalar('quote " and\nline 🌊'),
        "bytes": pa.scalar(b"\0\xff"),
        "list": pa.scalar([1, None, 3]),
        "struct": pa.scalar({"price": Decimal("1.5"), "long": {"tags": ["a"]}}),
        "map": pa.scalar([("a", 1), ("b", None)], pa.map_(pa.string(), pa.int64())),
    }
    path = use(project, {"compact_after": 2}, path="data/*.parquet", format="parquet", columns={})
    for number, (filled, empty) in enumerate([(0, 1), (1, 2), (3, 0)]):
        columns = {name: pa.array([value.as_py(), None], value.type) for name, value in values.items()}
        (project.path / "data").mkdir(exist_ok=True)
        pq.write_table(pa.table({"id": [filled, empty], **columns}), project.path / f"data/{number}.parquet")
        project.run_once()
        assert assert_equals_table(read(path), project, "ods.sales") == number + 2
    assert timeline(path)[-1] == "commit"


def test_names_and_types_that_avro_lacks(project, read):
    path = use(project, {"tables": ["dwd.*"]}).parents[1] / "dwd/odd"
    project.model(
        "dwd.odd",
        """select id, shop as "店", true as _hoodie_is_deleted, time '00:00:01' as clock,
        map(make_array(id), make_array('x')) as numbered from ods.sales""",
    )
    load(project, [insert(**sale(0)), insert(**sale(1))])
    load(project, [update(**sale(1, 1))])
    rows = read(path).select(["id", "_x5E97", "__hoodie_is_deleted", "clock", "numbered"]).sort_by("id")
    assert [tuple(row.values()) for row in rows.to_pylist()] == [
        (id, shop, True, 1_000_000, [{"key": id, "value": "x"}]) for id, shop in [(0, "north"), (1, SHOPS[2])]
    ]


def test_keys_that_look_alike_and_rows_without_a_key(project):
    keys = [("1,b:2", "3"), ("1", "2,b:3"), ("", "x"), ("__empty__", "x"), ("%2C", "x"), (",", "x")]
    path = use(project, {"tables": ["*"]}, key=["a", "b"], columns={"a": "varchar", "b": "varchar"})
    project.model("dwd.repeats", "select b from ods.sales union all select b from ods.sales")
    load(project, [insert(a=a, b=b, n=0) for a, b in keys])
    load(project, [update(a=a, b=b, n=1) for a, b in keys[::2]] + [delete(a=",", b="x")])
    assert assert_equals_table(read_with_python(path), project, "ods.sales") == 5
    repeats = read_with_python(project.path / "hudi/dwd/repeats")
    assert assert_equals_table(repeats, project, "dwd.repeats", derived=["_row_id"]) == 10


def test_storage_and_the_timeline_stay_bounded_while_groups_split_and_empty(project, read):
    settings = {"compact_after": 2, "history": "1ms", "file_size": "12kB"}
    path = use(project, settings, partition_by=["truncate(1000, id)"])
    chance, most_groups = random.Random(1), 0
    for turn in range(8):
        ids = chance.sample(range(2000), 600)
        changes = [update(**sale(id, turn), note=chance.randbytes(16).hex()) for id in ids[100:]]
        load(project, changes + [delete(id=id) for id in ids[:100]])
        groups = len(HudiTable(str(path)).get_file_slices())
        most_groups = max(most_groups, groups)
        assert len(timeline(path)) <= 6
        assert len(data_files(path)) <= 4 * groups
    assert most_groups > 4
    assert assert_equals_table(read(path), project, "ods.sales", derived=["id_truncate_1000"]) > 1000

    load(project, [delete(id=id) for id in range(1000)])
    for version in range(3):
        load(project, [update(**sale(1500, version))])
    assert {folder.name for folder in path.iterdir()} == {".hoodie", "id_truncate_1000=1000"}
    assert assert_equals_table(read(path), project, "ods.sales", derived=["id_truncate_1000"]) > 500

    load(project, [delete(id=id) for id in range(2000)])
    assert read(path).num_rows == 0


def test_the_files_of_a_commit_that_never_completed_are_hidden_and_then_removed(project, read):
    path = use(project, partition_by=["shop"])
    load(project, [insert(**sale(id)) for id in range(4)])
    before, files = read(path).sort_by("id"), data_files(path)
    load(project, [update(**sale(0, 4)), update(**sale(1, 8)), delete(id=2)])
    max(path.glob(".hoodie/timeline/*.deltacommit")).unlink()
    orphans = data_files(path) - files
    assert {file.suffix == ".parquet" for file in orphans} == {True, False}
    assert read(path).sort_by("id") == before

    load(project, [insert(**sale(9))])
    assert not orphans & data_files(path)
    assert assert_equals_table(read(path), project, "ods.sales") == 4


def test_a_removed_table_is_copied_again_and_an_idle_run_commits_nothing(project):
    path = use(project)
    load(project, [insert(**sale(1))])
    shutil.rmtree(path)
    load(project, [insert(**sale(2))])
    assert assert_equals_table(read_with_python(path), project, "ods.sales") == 2
    commits = timeline(path)
    project.run_once()
    assert timeline(path) == commits


def test_the_files_and_commits_of_others_are_left_alone(project):
    path = use(project)
    theirs = project.write("hudi/ods/sales/.hoodie/hoodie.properties", "hoodie.table.name=sales\n")
    done = load(project, [insert(**sale(1))], status=None)
    assert "holds files that are not Lakefeed's" in done.stderr
    assert [file for file in path.rglob("*") if file.is_file()] == [theirs]

    shutil.rmtree(path)
    project.run_once()
    files = data_files(path)
    project.write("hudi/ods/sales/.hoodie/timeline/20990101000000000.deltacommit.inflight", "")
    done = load(project, [insert(**sale(2))], status=None)
    assert "was changed by another writer" in done.stderr
    assert data_files(path) == files


def test_a_bucket_that_fails_now_and_then(project, bucket):
    use(project, {"path": bucket.url, "compact_after": 2, "history": "1ms"}, partition_by=["shop"])
    bucket.give_keys_to(project)
    bucket.proxy.faults = {"error": 17, "lost reply": 29}
    for version in range(4):
        load(project, [update(**sale(id, version)) for id in range(20)] + [delete(id=version)])
        rows = read_with_python(f"{bucket.url}/ods/sales", storage_of(bucket))
        assert assert_equals_table(rows, project, "ods.sales") == 19
    assert bucket.proxy.injected["error"] > 0
    assert bucket.proxy.injected["lost reply"] > 0


@pytest.mark.slow
def test_spark_prunes_partitions_and_reads_the_past_and_the_changes(project, spark):
    def ids(**options):
        return sorted(read_with_spark(spark, path, **options)["id"].to_pylist())

    path = use(project, {"compact_after": 2}, partition_by=["shop", "day(sold_at)"])
    load(project, [insert(**sale(id)) for id in range(16)])
    load(project, [insert(**sale(16)), delete(id=0)])
    for shop in SHOPS:
        where = "shop is null" if shop is None else f"shop = '{shop}'"
        rows = read_with_spark(spark, path, where)
        assert assert_equals_table(rows, project, "ods.sales", where, derived=["sold_at_day"]) == 2
    assert ids(where="sold_at_day = date '2026-03-02'") == list(range(1, 16, 2))
    read_optimized = {"hoodie.datasource.query.type": "read_optimized"}
    assert ids(**read_optimized) == list(range(16))

    load(project, [update(**sale(8, 8))])
    assert ids(**read_optimized) == list(range(1, 17))
    commits = sorted(file.stem.split("_") for file in path.glob(".hoodie/timeline/*.deltacommit"))
    assert ids(**{"as.of.instant": commits[0][0]}) == list(range(16))
    since = {
        "hoodie.datasource.query.type": "incremental",
        "hoodie.datasource.read.begin.instanttime": commits[1][0],
    }
    assert ids(**since) == [8, 16]
