"""Protobuf from Kafka, files and HTTP."""

import io
import shutil
from datetime import UTC, date, datetime
from pathlib import Path

import pytest
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from google.protobuf.proto import serialize_length_prefixed

from harness.readers import read_with_pyiceberg
from serializers import compile_proto, protobuf

PROTOS = Path(__file__).with_name("protos")
INSTANT = datetime(2026, 3, 1, 1, 2, 3, 4, UTC)


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return compile_proto(PROTOS / "shop.proto", tmp_path_factory.mktemp("protos"))


def local(project, **settings):
    shutil.copytree(PROTOS, project.path / "protos")
    project.settings(sources={"items": {"format": "protobuf", "schema_file": "protos/shop.proto"} | settings})


def stored(project):
    return read_with_pyiceberg(project.table_path("ods.items")).drop_columns("_ingested_at").to_pylist()


def test_every_type_and_its_absence(project, topic, shop):
    plain = {
        "small": -1,
        "signed": -(2**63),
        "count": 2**32 - 1,
        "huge": 2**64 - 1,
        "single": 1.5,
        "wide": -0.1,
        "truth": True,
        "text": "größe",
        "blob": b"\0\xff",
        "colour": "BLUE",
        "maybe": 0,
        "numbers": [-1, 2],
        "prices": [{"cents": 0, "currency": "EUR"}],
        "phone": 0,
        "instant": INSTANT,
        "price": {"cents": 5, "currency": ""},
    }
    special = {
        "scores": {"": 0},
        "wrapped": {},
        "extra": {"a": [1]},
        "day": {"year": 2026, "month": 3, "day": 1},
    }
    full = shop.Everything(**plain, **special, parent={"small": 1})
    local(project, **topic.source(message="Everything"))
    topic.send([full.SerializeToString(), b""])
    project.run_once()
    filled, empty = stored(project)
    converted = {"scores": [("", 0)], "wrapped": 0, "extra": '{"a":[1.0]}', "day": date(2026, 3, 1)}
    assert filled == plain | converted | {"mail": None, "parent": b"\x08\x01"}
    zeros = dict.fromkeys(["small", "signed", "count", "huge", "single", "wide"], 0)
    blanks = {
        "truth": False,
        "text": "",
        "blob": b"",
        "colour": "RED",
        "numbers": [],
        "prices": [],
        "scores": [],
    }
    assert empty == dict.fromkeys(filled) | zeros | blanks


def test_a_message_sent_in_pieces_is_their_merge(project, topic, shop):
    pieces = [
        shop.Everything(small=1, numbers=[1], mail="a@b", price={"cents": 5}),
        shop.Everything(small=2, numbers=[2], phone=7, price={"currency": "EUR"}),
    ]
    local(project, **topic.source(message="shop.Everything"))
    topic.send([b"".join(piece.SerializeToString() for piece in pieces) + b"\xf8\x07\x01"])
    project.run_once()
    assert project.rows("select small, numbers, mail, phone, price from ods.items") == [
        (2, [1, 2], None, 7, {"cents": 5, "currency": "EUR"})
    ]


def test_registered_messages_follow_their_index_path_and_references(project, topic, registry, shop):
    order, refund = (protobuf(registry.url, topic.name, kind) for kind in [shop.Order, shop.Order.Refund])
    key = protobuf(registry.url, topic.name, shop.Order.Refund, part="key")
    topic.send([order(shop.Order(id=number, price={"cents": 5})) for number in [1, 2, 3]])
    topic.send([refund(shop.Order.Refund(id=2, reason="late")), (key(shop.Order.Refund(id=3)), None)])
    project.settings(sources={"items": topic.source(format="protobuf", registry=registry.url, key="id")})
    project.run_once()
    assert project.rows("select reason from system.dead_letters") == []
    assert project.rows("select id, price.cents, reason from ods.items order by id") == [
        (1, 5, None),
        (2, None, "late"),
    ]


def test_a_schema_registered_as_text(project, topic, registry):
    text = 'syntax = "proto3"; message A { string a = 1; } message B { sint32 b = 1; }'
    number = SchemaRegistryClient({"url": registry.url}).register_schema(topic.name, Schema(text, "PROTOBUF"))
    topic.send([b"\0" + number.to_bytes(4) + b"\x02\x02" + b"\x08\x05"])
    project.settings(sources={"items": topic.source(format="protobuf", registry=registry.url)})
    project.run_once()
    assert stored(project) == [{"b": -3}]


def test_a_field_of_another_type_is_rejected(project, topic, shop):
    local(project, **topic.source())
    good = shop.Order(id=1, note="kept").SerializeToString()
    topic.send([shop.Order.Refund(reason="text as id").SerializeToString(), good[:-1], good])
    project.run_once()
    assert project.rows("select id, note from ods.items") == [(1, "kept")]
    assert project.rows("select reason from system.dead_letters order by position") == [
        ("field `id`: it was written as another type than the schema gives it",),
        ("the message ends in the middle of a value",),
    ]


def test_a_file_of_messages_led_by_their_lengths(project, shop):
    file = io.BytesIO()
    for number in range(500):
        serialize_length_prefixed(shop.Order(id=number, note="x" * number), file)
    project.write("data/orders.pb", file.getvalue())
    local(project, type="files", path="data/*.pb")
    project.run_once()
    assert project.rows("select count(*), sum(id - length(note)) from ods.items") == [(500, 0)]


def test_a_request_is_one_message(project, shop):
    local(project, type="http")
    process = project.start()
    reply = process.request("POST", "/v1/ingest/items", data=shop.Order(id=7).SerializeToString())
    assert reply.json()["accepted"] == 1
    assert process.rows("select id, note, price from ods.items") == [(7, "", None)]


def test_a_broken_schema_file_is_named_with_its_line(project):
    project.write("broken.proto", 'syntax = "proto3";\nmessage A { strng a = 1; }\n')
    project.settings(sources={"items": {"type": "http", "format": "protobuf", "schema_file": "broken.proto"}})
    checked = project.run("check", status=None)
    assert checked.returncode != 0
    assert "broken.proto:2" in checked.stdout + checked.stderr
