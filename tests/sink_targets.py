"""Each outside system that keeps copies of tables, as the conformance suite sees it."""

import json
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, Protocol

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from servers.kafka import QUIET

Row = dict[str, Any]


class Target(Protocol):
    def __init__(self, request: pytest.FixtureRequest) -> None: ...

    def sink(self, tables: list[str]) -> dict[str, Any]:
        """The settings of a sink that takes these tables."""

    def read(self, table: str) -> list[Row]:
        """What a reader finds. It fails an assertion while there is nothing to read."""

    def outage(self) -> AbstractContextManager[None]:
        """Writes fail for the length of the block."""


@contextmanager
def killed(server: Any) -> Iterator[None]:
    server.kill()
    try:
        yield
    finally:
        server.start()


class ClickHouseTarget:
    def __init__(self, request):
        self.server = request.getfixturevalue("clickhouse")
        self.database = self.server.new_database_name()

    def sink(self, tables):
        own = {"type": "clickhouse", "url": self.server.url, "database": self.database}
        return own | {"tables": tables, "every": "50ms"}

    def name(self, table):
        return f"{self.database}.`{table.split('.')[1]}`"

    def read(self, table):
        return self.server.sql(f"select * from {self.name(table)} final")

    def outage(self):
        return killed(self.server)


class KafkaTarget:
    def __init__(self, request):
        self.broker = request.getfixturevalue("broker")
        self.prefix = f"{uuid.uuid4().hex[:8]}."

    def sink(self, tables):
        own = {"type": "kafka", "brokers": self.broker.address, "topic_prefix": self.prefix}
        return own | {"tables": {table: {"partitions": 3} for table in tables}, "every": "50ms"}

    def records(self, table):
        """The committed keys and values, in order within each partition."""
        topic, records = self.prefix + table, []
        partitions = self.broker.admin.list_topics(topic, timeout=90).topics[topic].partitions
        assert partitions, f"there is no topic {topic}"
        settings = {
            "bootstrap.servers": self.broker.address,
            "group.id": "reader",
            "isolation.level": "read_committed",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 10,
        }
        with closing(Consumer(settings | QUIET)) as consumer:
            consumer.assign([TopicPartition(topic, each, OFFSET_BEGINNING) for each in partitions])
            unread = set(partitions)
            while unread:
                message = consumer.poll(90)
                assert message is not None
                if error := message.error():
                    assert error.code() == KafkaError._PARTITION_EOF, error
                    unread.discard(message.partition())
                else:
                    records.append((message.key().decode(), json.loads(message.value() or "null")))
        return records

    def read(self, table):
        """Each change must start from the row that the last one left, so none can be doubled or lost."""
        rows, copied_at = {}, {}
        for key, change in self.records(table):
            if change is None:
                assert key not in rows, f"a tombstone for the live key {key}"
                continue
            held = rows.pop(key, None)
            if change["op"] == "r":
                assert copied_at.get(key) != change["source"]["snapshot_id"], f"{key} was copied twice"
                copied_at[key] = change["source"]["snapshot_id"]
            else:
                before = change["before"]
                assert (held is None) == (before is None), f"{change} after {held}"
                assert all(before.get(name, value) == value for name, value in (held or {}).items())
            if change["after"] is not None:
                assert json.loads(key).items() <= change["after"].items()
                rows[key] = change["after"]
        return list(rows.values())

    def outage(self):
        return killed(self.broker)


TARGETS: dict[str, type[Target]] = {"clickhouse": ClickHouseTarget, "kafka": KafkaTarget}
