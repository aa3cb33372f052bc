"""DuckDB, PyIceberg and ClickHouse read from the lake the rows that `lakefeed sql` shows."""

import pytest

from harness.agreement import assert_readers_agree
from harness.changes import delete, insert, update
from harness.readers import READERS

COLUMNS = {"id": "bigint", "shop": "varchar", "amount": "decimal(12,2)", "sold_at": "timestamp"}


def sale(id, version=0):
    shop = ["north", "south/east", "západ 西", None][(id + version) % 4]
    sold_at = f"2026-03-{1 + (id + version) % 3:02}T{id % 2:02}:30:00.123456"
    return {"id": id, "shop": shop, "amount": id * version + 0.25, "sold_at": sold_at}


def load(project, name, records):
    project.write_jsonl(f"data/{name}.jsonl", records)
    project.run_once()


def use_source(project, **options):
    project.settings(sources={"sales": {"type": "files", "path": "data/*.jsonl", "key": "id", **options}})


@pytest.mark.parametrize(
    "partition_by",
    [
        [],
        ["shop"],
        ["day(sold_at)", "bucket(4, id)"],
        ["hour(sold_at)", "truncate(2, shop)"],
        ["month(sold_at)"],
    ],
    ids=str,
)
def test_updates_and_deletes(project, partition_by):
    use_source(project, format="debezium", columns=COLUMNS, partition_by=partition_by)
    project.model("dws.shops", "select shop, count(*) as n, sum(amount) as total from ods.sales group by 1")
    load(project, 1, [insert(**sale(id)) for id in range(300)])
    assert assert_readers_agree(project, "ods.sales") == 300

    # Each update also moves its row to another partition.
    load(project, 2, [update(**sale(id, 1)) for id in range(0, 300, 3)] + [delete(id=id) for id in range(50)])
    load(project, 3, [update(**sale(id, 2)) for id in range(0, 300, 6)] + [delete(id=299)])
    live = set(range(50, 299)) | set(range(0, 300, 6))
    assert project.rows("select id from ods.sales order by 1") == [(id,) for id in sorted(live)]
    assert assert_readers_agree(project, "ods.sales") == len(live)
    assert assert_readers_agree(project, "dws.shops") == 4
    for where in ["id = 66", "shop = 'západ 西'", "shop is null", "sold_at >= '2026-03-02T01:00:00'"]:
        assert 0 < assert_readers_agree(project, "ods.sales", where) < len(live)


def test_a_table_that_is_emptied_and_filled_again(project):
    use_source(project, format="debezium", columns=COLUMNS)
    project.model("dwd.none", "select id from ods.sales where id < 0")
    load(project, 1, [insert(**sale(1)), insert(**sale(2))])
    assert assert_readers_agree(project, "dwd.none") == 0
    load(project, 2, [delete(id=1), delete(id=2)])
    assert assert_readers_agree(project, "ods.sales") == 0
    load(project, 3, [insert(**sale(2, 1))])
    assert assert_readers_agree(project, "ods.sales") == 1


def test_every_plain_type_at_its_limits(project):
    types = {
        "id": ("int", -(2**31), 2**31 - 1),
        "flag": ("boolean", False, True),
        "big": ("bigint", -(2**63), 2**63 - 1),
        "small_float": ("real", -0.5, 1024.25),
        "big_float": ("double", -1e300, 5e-300),
        "money": ("decimal(9,2)", "-9999999.99", "9999999.99"),
        "long_money": ("decimal(18,4)", "-0.0001", "99999999999999.9999"),
        "huge": ("decimal(38,10)", "-" + "9" * 28 + ".0000000001", "9" * 28 + "." + "9" * 10),
        "day": ("date", "1900-01-01", "2299-12-31"),
        "wall": ("timestamp", "1969-12-31T23:59:59.999999", "2200-01-01T00:00:00"),
        "instant": ("timestamptz", "1930-06-01T12:00:00+08:00", "2026-03-01T00:00:00.000001Z"),
        "text": ("varchar", "", 'quote " and \\ and\nline 🌊'),
    }
    use_source(project, columns={name: kind for name, (kind, _, _) in types.items()})
    lows = {name: low for name, (_, low, _) in types.items()}
    highs = {name: high for name, (_, _, high) in types.items()}
    load(project, 1, [lows, highs, {"id": 0}])
    assert assert_readers_agree(project, "ods.sales") == 3


def test_new_columns_and_wider_types(project):
    use_source(project, columns={"id": "bigint", "units": "int", "price": "decimal(6,2)"})
    load(project, 1, [{"id": id, "units": id, "price": 1.25} for id in range(4)])
    load(project, 2, [{"id": 1, "units": 5, "price": 2.5, "Coupon Code": "SPRING"}])
    assert assert_readers_agree(project, "ods.sales") == 4

    use_source(project, columns={"id": "bigint", "units": "bigint", "price": "decimal(20,2)"})
    load(project, 3, [{"id": 2, "units": 2**40, "price": 123456789012.5}])
    assert project.rows("select id, units, coupon_code from ods.sales order by 1") == [
        (0, 0, None),
        (1, 5, "SPRING"),
        (2, 2**40, None),
        (3, 3, None),
    ]
    assert assert_readers_agree(project, "ods.sales") == 4
    assert assert_readers_agree(project, "ods.sales", "units > 2") == 3


def test_nested_values(project):
    def order(id, city):
        items = [{"sku": f"s{n}", "units": n, "tags": ["a", None][:n]} for n in range(id % 4)]
        return {"id": id, "buyer": {"name": f"b{id}", "address": {"city": city}}, "items": items}

    use_source(project)
    load(project, 1, [order(id, "Oslo") for id in range(8)])
    load(project, 2, [order(2, None), order(3, "Lima")])
    assert project.rows("select buyer.address.city, items[2]['sku'] from ods.sales where id = 3") == [
        ("Lima", "s1")
    ]
    assert assert_readers_agree(project, "ods.sales") == 8

    load(
        project,
        3,
        [order(9, "Rome") | {"buyer": {"name": "new", "address": {"city": "Rome", "zip": "00100"}}}],
    )
    assert assert_readers_agree(project, "ods.sales") == 9

    # ClickHouse has no NULL list or struct, and PyIceberg turns a NULL list of structs into an empty one.
    load(project, 4, [{"id": 3}])
    assert assert_readers_agree(project, "ods.sales", readers=["duckdb"]) == 9


def test_file_statistics_never_hide_a_match(project):
    """Iceberg cuts long bounds short, and a maximum that is merely cut is too low."""
    prefix = "https://shop.example/" + "x" * 80
    names = [prefix + "a", prefix + "z", "é" * 70, "\U0010ffff" * 70, "a" + "\U0010ffff" * 70, "\ud7ff" * 70]
    use_source(project)
    for id, name in enumerate(names):
        load(project, id, [{"id": id, "name": name}, {"id": 100 + id, "name": "0"}])
    for name in names:
        assert assert_readers_agree(project, "ods.sales", f"name = '{name}'") == 1
        at_least = sum(other >= name for other in names)
        assert assert_readers_agree(project, "ods.sales", f"name >= '{name}'") == at_least


@pytest.mark.parametrize("reader", READERS)
def test_a_dropped_column_does_not_return_with_its_name(project, reader):
    use_source(project)
    project.model("dwd.sales", "select id, secret as note from ods.sales")
    project.model("dws.notes", "select * from dwd.sales")
    load(project, 1, [{"id": 1, "secret": "old"}])
    project.model("dwd.sales", "select id from ods.sales")
    project.run_once()
    assert READERS[reader](project.table_path("dws.notes")).to_pylist() == [{"id": 1}]

    project.model("dwd.sales", "select id, case when id > 1 then 'new' end as note from ods.sales")
    load(project, 2, [{"id": 2, "secret": "old"}])
    for table in ["dwd.sales", "dws.notes"]:
        assert project.rows(f"select * from {table} order by id") == [(1, None), (2, "new")]
        assert assert_readers_agree(project, table, readers=[reader]) == 2
