"""The examples of docs/other-engines.md, taken from the page."""

import re

import pytest

from harness import REPOSITORY
from harness.changes import delete, insert, update
from harness.readers import duckdb_connection
from servers.spark import ICEBERG_BUNDLE

PAGE = (REPOSITORY / "docs/other-engines.md").read_text()
EXAMPLES = {
    section.split("\n")[0]: examples
    for section in PAGE.split("\n## ")
    if (examples := re.findall(r"```\w+\n(.*?)```", section, re.DOTALL))
}
SALES = [("books", 12), ("toys", 5)]


@pytest.fixture
def shop(project, monkeypatch):
    """Its table has position deletes."""
    source = {"type": "files", "path": "data/*.jsonl", "format": "debezium", "key": "id"}
    project.settings(sources={"orders": source})
    project.model("dws.sales", "select category, sum(amount) as gmv from ods.orders group by 1")
    categories = ["books", "books", "toys", "games"]
    first = [insert(id=id, category=category, amount=5) for id, category in enumerate(categories)]
    for name, changes in enumerate([first, [update(id=0, category="books", amount=7), delete(id=3)]]):
        project.write_jsonl(f"data/{name}.jsonl", changes)
        project.run_once()
    monkeypatch.chdir(project.path)
    return project


def rows(table):
    return sorted(tuple(row.values()) for row in table.to_pylist())


def test_the_page_has_no_example_that_is_not_run():
    counts = {engine: len(examples) for engine, examples in EXAMPLES.items()}
    assert counts == {"DuckDB": 1, "ClickHouse": 1, "PyIceberg": 1, "Spark": 2}


def test_duckdb(shop):
    with duckdb_connection("avro", "iceberg") as connection:
        assert sorted(connection.sql(*EXAMPLES["DuckDB"]).fetchall()) == SALES


def test_clickhouse(shop):
    import chdb

    assert rows(chdb.query(*EXAMPLES["ClickHouse"], "ArrowTable")) == SALES


def test_pyiceberg(shop):
    names = {}
    exec(*EXAMPLES["PyIceberg"], names)
    assert rows(names["sales"]) == SALES


@pytest.mark.slow
@pytest.mark.parametrize("metastore", ["2.3"], indirect=True)
def test_spark(shop, spark, metastore):
    shop.settings(sinks={"metastore": {"type": "hive", "url": metastore.url, "tables": ["dws.*"]}})
    shop.run_once()
    # The example joins the tests' session, which has this bundle already.
    assert ICEBERG_BUNDLE in EXAMPLES["Spark"][0]
    names = {}
    for example in EXAMPLES["Spark"]:
        exec(example.replace("thrift://localhost:9083", metastore.url), names)
        assert sorted(map(tuple, names.pop("sales").collect())) == SALES
