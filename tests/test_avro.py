"""Avro from Kafka, files and HTTP."""

import io
import json
import random
import threading
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import fastavro
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient

from harness import wait_for
from harness.agreement import assert_readers_agree
from harness.readers import read_with_pyiceberg
from serializers import avro, record
from servers.s3 import Proxy

ITEM = record("Item", id="long", name="string")
REASONS = "select reason from system.dead_letters order by rejected_at"


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


INSTANT = datetime(1969, 12, 31, 23, 59, 58, 123000, UTC)
UUID = uuid.UUID(int=7)
# By field: its type, a value, and what the table holds if that differs.
TYPES = {
    "truth": ("boolean", True),
    "small": ("int", -(2**31)),
    "large": ("long", 2**63 - 1),
    "single": ("float", 1.5),
    "wide": ("double", -0.1),
    "text": ("string", "größe 金"),
    "blob": ("bytes", b"\0\xff"),
    "digest": ({"type": "fixed", "name": "Digest", "size": 2}, b"ab"),
    "colour": ({"type": "enum", "name": "Colour", "symbols": ["RED", "BLUE"]}, "BLUE"),
    "again": ("Colour", "RED"),
    "amount": (logical("bytes", "decimal", precision=12, scale=2), Decimal("-1234567890.12")),
    "huge": (logical("fixed", "decimal", name="Huge", size=16, precision=38, scale=0), Decimal(10**38 - 1)),
    "day": (logical("int", "date"), date(9999, 12, 31)),
    "clock": (logical("int", "time-millis"), time(23, 59, 59, 999000)),
    "instant": (logical("long", "timestamp-millis"), INSTANT),
    "wall": (logical("long", "local-timestamp-micros"), datetime(2026, 3, 1, 1, 2, 3, 4)),
    "token": (logical("string", "uuid"), UUID, str(UUID)),
    "absent": (["null", "string"], None),
    "present": (["long", "null"], 4),
    "either": (["null", "long", "string"], "x", {"long": None, "string": "x"}),
    "tags": ({"type": "array", "items": ["null", "int"]}, [1, None, 3]),
    "scores": ({"type": "map", "values": "double"}, {"a": 1.0}, [("a", 1.0)]),
    "place": (record("Place", City="string"), {"City": "Oslo"}, {"city": "Oslo"}),
    "chain": (record("Link", next=["null", "Link"]), {"next": {"next": None}}, {"next": b"\0"}),
}


def container(schema, rows, **options):
    file = io.BytesIO()
    fastavro.writer(file, schema, rows, **options)
    return file.getvalue()


def datum(schema, row):
    file = io.BytesIO()
    fastavro.schemaless_writer(file, schema, row)
    return file.getvalue()


def items(ids):
    return [{"id": each, "name": f"item {each}"} for each in ids]


def read(project, topic, registry_url, **settings):
    project.settings(sources={"items": topic.source(format="avro", registry=registry_url, **settings)})


def test_every_type_arrives_as_written(project, topic, registry):
    schema = record("Everything", **{name: entry[0] for name, entry in TYPES.items()})
    topic.send([avro(registry.url, topic.name, schema)({name: entry[1] for name, entry in TYPES.items()})])
    read(project, topic, registry.url)
    project.run_once()
    [row] = read_with_pyiceberg(project.table_path("ods.items")).drop_columns("_ingested_at").to_pylist()
    assert row == {name: entry[-1] for name, entry in TYPES.items()}


def test_each_message_is_read_with_its_own_schema_and_keeps_its_place(project, topic, registry):
    old = avro(registry.url, topic.name, record("Item", id="int", name="string"))
    renamed = {"name": "title", "type": "string", "aliases": ["name"]}
    newer = record("Item", size=["null", "double"], id="long")
    new = avro(registry.url, topic.name, newer | {"fields": [*newer["fields"], renamed]})
    key = avro(registry.url, topic.name, record("Key", id="long"), part="key")
    read(project, topic, registry.url, key="id")
    topic.send(old(item) for item in items(range(4)))
    project.run_once()
    topic.send([new({"id": 1, "title": "new", "size": 1.5}), old({"id": 1, "name": "old, later"})])
    topic.send([old({"id": 2, "name": "old"}), new({"id": 2, "title": "new, later", "size": 2.5})])
    topic.send([(key({"id": 0}), None), ("3", None), new({"id": 2**40, "title": "wide", "size": None})])
    project.run_once()
    assert project.rows("select id, name, size from ods.items order by id") == [
        (1, "old, later", None),
        (2, "new, later", 2.5),
        (2**40, "wide", None),
    ]
    changes = "select column_name, change from system.schema_changes where version = 2 order by 1"
    assert project.rows(changes) == [("id", "widened"), ("size", "added")]


def test_a_reference_is_read_at_the_version_it_was_registered_with(project, topic, registry):
    client, subject = SchemaRegistryClient({"url": registry.url}), f"{topic.name}-place"
    client.register_schema(subject, Schema(json.dumps(record("Place", city="string")), "AVRO"))
    references = (SchemaReference("Place", subject, 1),)
    write = avro(registry.url, topic.name, record("Shop", place="Place"), references=references)
    topic.send([write({"place": {"city": "Oslo"}})])
    client.register_schema(subject, Schema(json.dumps(record("Place", zip="int", city="string")), "AVRO"))
    read(project, topic, registry.url)
    project.run_once()
    assert project.rows("select place from ods.items") == [({"city": "Oslo"},)]


def test_damaged_messages_leave_no_trace_in_their_neighbours(project, topic, registry):
    schema = record("Item", id="long", tags={"type": "array", "items": "string"}, name=["null", "string"])
    write, chance = avro(registry.url, topic.name, schema), random.Random(3)
    rows = [{"id": each, "tags": ["a"] * (each % 3), "name": f"n{each}"} for each in range(400)]
    damages = [
        lambda message: message[: chance.randrange(1, len(message))],
        lambda message: message + b"\0",
        lambda message: message[:-1] + b"\xff",
        lambda message: b"\0\x7f\0\0\0" + message[5:],
    ]
    topic.send(chance.choice(damages)(write(row)) if row["id"] % 2 else write(row) for row in rows)
    read(project, topic, registry.url)
    project.run_once()
    assert project.sql("select id, tags, name from ods.items order by id") == rows[::2]
    reasons = [reason for (reason,) in project.rows(REASONS)]
    assert len(reasons) == 200
    assert "field `name`: the text is not UTF-8" in reasons
    assert any("the registry does not have it" in reason for reason in reasons)


def test_values_that_readers_could_not_show_are_rejected(project):
    schema = record(
        "Item",
        day=logical("int", "date"),
        at=logical("long", "timestamp-micros"),
        map={"type": "map", "values": "int"},
    )
    project.write("item.avsc", json.dumps(schema))
    project.settings(sources={"items": {"type": "http", "format": "avro", "schema_file": "item.avsc"}})
    good = {"day": 0, "at": 0, "map": {"a": 1, "b": 2}}
    bodies = [datum(schema, good | change) for change in [{}, {"day": 2**31 - 1}, {"at": 2**63 - 1}]]
    process = project.start()
    for body in [*bodies, bodies[0].replace(b"b", b"a")]:
        process.request("POST", "/v1/ingest/items", data=body).raise_for_status()
    assert process.rows("select field from system.dead_letters order by 1") == [("at",), ("day",), ("map",)]
    assert process.rows("select count(*) from ods.items") == [(1,)]


def test_a_registry_outage_is_waited_out(project, topic, registry):
    topic.send(map(avro(registry.url, topic.name, ITEM), items([1, 2])))
    with Proxy(registry.port) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        proxy.faults = {"error": 1}
        read(project, topic, proxy.url.replace("//", "//user:hunter2@") + registry.path)
        process = project.start()
        wait_for(lambda: "503" in process.log, "the failure to be logged")
        proxy.faults = {}
        project.wait_for_rows("select id from ods.items order by id", [(1,), (2,)])
        proxy.shutdown()
    assert project.rows(REASONS) == []
    assert "hunter2" not in process.log


def test_declared_types_convert_exactly_or_reject(project, topic):
    schema = record("Item", price="string", at="long")
    project.write("item.avsc", json.dumps(schema))
    columns = {"price": "decimal(5,2)", "at": "timestamptz"}
    source = topic.source(format="avro", schema_file="item.avsc", columns=columns, epochs={"at": "s"})
    project.settings(sources={"items": source})
    topic.send(datum(schema, {"price": price, "at": 86_400}) for price in ["1.5", "1.234", "free"])
    project.run_once()
    assert project.rows("select price, extract(day from at) from ods.items") == [(1.5, 2)]
    assert [reason.split(": ")[0] for (reason,) in project.rows(REASONS)] == ["field `price`"] * 2


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard"])
def test_container_files_are_read_once_and_replaced_by_value(project, codec):
    project.settings(sources={"items": {"type": "files", "path": "data/*/*.avro"}})
    project.write("data/shop=a/1.avro", container(ITEM, items(range(3000)), codec=codec, sync_interval=999))
    project.run_once()
    project.write("data/shop=a/1.avro", container(ITEM, items(range(1, 3002)), codec=codec))
    project.run_once()
    summary = "select count(*), min(id), count(distinct _ingested_at), max(shop) from ods.items"
    assert project.rows(summary) == [(3001, 1, 2, "a")]
    assert_readers_agree(project, "ods.items", readers=["duckdb"])


def test_a_cut_off_file_gives_its_whole_blocks_and_later_the_rest(project):
    project.settings(sources={"items": {"type": "files", "path": "data/*.avro"}})
    whole = container(ITEM, items(range(1000)), sync_interval=999)
    project.write("data/1.avro", whole[:-30])
    project.write("data/2.avro", "not Avro")
    project.run_once()
    assert 0 < project.value("select count(*) from ods.items") < 1000
    assert project.rows(REASONS) == [
        ("it ends in the middle of a record",),
        ("it is not an Avro container file",),
    ]
    project.write("data/1.avro", whole)
    project.run_once()
    assert project.rows("select count(*), count(distinct id) from ods.items") == [(1000, 1000)]
    assert len(project.rows(REASONS)) == 1


def test_a_files_rejects_are_replayed_with_its_schema(project):
    source = {"type": "files", "path": "data/*.avro"}
    project.settings(sources={"items": source})
    project.write("data/1.avro", container(ITEM, items([1])))
    project.write("data/2.avro", container(record("Item", id="string"), [{"id": "two"}]))
    project.run_once()
    assert project.rows("select position, field from system.dead_letters") == [("data/2.avro:1", "id")]
    project.settings(sources={"items": source | {"columns": {"id": "varchar"}}})
    project.run("dead-letters", "replay")
    assert project.rows("select id from ods.items order by id") == [("1",), ("two",)]


def test_a_request_is_a_container_or_one_message(project, registry):
    project.settings(sources={"items": {"type": "http", "format": "avro", "registry": registry.url}})
    process = project.start()
    bodies = [
        container(ITEM, items([1, 2]), codec="deflate"),
        avro(registry.url, "http", ITEM)(items([3])[0]),
        b"?",
    ]
    replies = [process.request("POST", "/v1/ingest/items", data=body).json() for body in bodies]
    assert [(reply["accepted"], reply["rejected"]) for reply in replies] == [(2, 0), (1, 0), (0, 1)]
    assert process.request("POST", "/v1/ingest/items", data=bodies[0][:-3]).status_code == 400
    assert process.rows("select id from ods.items order by id") == [(1,), (2,), (3,)]
