"""The Iceberg REST catalog and the change stream."""

import json
from collections import Counter

import pytest
from pyiceberg import exceptions
from pyiceberg.catalog.rest import RestCatalog

from harness import wait_until_equal
from harness.readers import duckdb_connection


@pytest.fixture
def server(project):
    project.settings("""
        sources: {stock: {type: http, key: [id], columns: {id: bigint, shelf: varchar}}}
        tokens: [{token: for-reading, read: ["dws.*"]}]
    """)
    project.model("dws.shelves", "select shelf, count(*) as items from ods.stock group by 1")
    server = project.start()
    server.post("stock", [{"id": 1, "shelf": "a"}, {"id": 2, "shelf": "a"}, {"id": 3, "shelf": "b\n"}])
    wait_until_equal(lambda: server.rows("select count(*) from dws.shelves"), [(2,)])
    return server


def test_other_engines_read_through_the_catalog(project, server):
    project.run("flush")
    server.post("stock", [{"id": 2, "shelf": "c"}])
    project.run("flush")
    expected = [(1, "a"), (2, "c"), (3, "b\n")]

    catalog = RestCatalog("lakefeed", uri=f"{server.url}/iceberg", token=server.token)
    assert {("dws",), ("ods",)} <= set(catalog.list_namespaces())
    assert catalog.list_tables("ods") == [("ods", "stock")]
    assert (catalog.table_exists("ods.stock"), catalog.table_exists("ods.other")) == (True, False)
    rows = catalog.load_table("ods.stock").scan().to_arrow().to_pylist()
    assert sorted((row["id"], row["shelf"]) for row in rows) == expected
    assert server.request("DELETE", "/iceberg/v1/namespaces/ods/tables/stock").status_code == 406

    with duckdb_connection("avro", "httpfs", "iceberg") as duck:
        duck.execute(
            f"attach '' as lake (type iceberg, endpoint '{server.url}/iceberg', token '{server.token}')"
        )
        assert duck.sql("select id, shelf from lake.ods.stock order by id").fetchall() == expected


def test_the_catalog_shows_a_limited_token_only_its_tables(project, server):
    project.run("flush")
    catalog = RestCatalog("lakefeed", uri=f"{server.url}/iceberg", token="for-reading")
    assert catalog.list_namespaces() == [("dws",)]
    assert catalog.load_table("dws.shelves").scan().to_arrow().num_rows == 2
    with pytest.raises(exceptions.NoSuchTableError):
        catalog.load_table("ods.stock")
    with pytest.raises(exceptions.NoSuchNamespaceError):
        catalog.list_tables("ods")


class Display:
    """Keeps a copy of a table from its change stream."""

    def __init__(self):
        self.rows, self.snapshot, self.resets = Counter(), None, 0

    def connect(self, server):
        path = "/v1/changes/dws.shelves"
        self.reply = server.request("GET", path, {"Last-Event-ID": self.snapshot}, stream=True)
        self.lines = self.reply.iter_lines(chunk_size=None, decode_unicode=True)

    def follow_until(self, expected):
        event = {}
        for line in self.lines:
            if line:
                event.update([line.split(": ", 1)] if ": " in line else [])
                continue
            self.apply(**event)
            if event.get("event") == "snapshot" and self.rows == Counter(expected):
                return
            event = {}
        raise AssertionError(f"the stream ended at {self.rows}")

    def apply(self, event=None, data=None, id=None):
        if event == "reset":
            self.rows, self.resets = Counter(), self.resets + 1
        elif event == "snapshot":
            self.snapshot = id
        elif event:
            change = {"added": self.rows.update, "removed": self.rows.subtract}[event]
            change(tuple(row.values()) for row in json.loads(data))


def test_a_change_stream_follows_a_table_and_resumes_after_a_restart(project, server):
    display = Display()
    display.connect(server)
    display.follow_until([("a", 2), ("b\n", 1)])
    server.post("stock", [{"id": 3, "shelf": "a"}])
    display.follow_until([("a", 3)])

    server.stop()
    server = project.start()
    server.post("stock", [{"id": 1, "shelf": "z"}])
    display.connect(server)
    display.follow_until([("a", 2), ("z", 1)])
    assert display.resets == 1
