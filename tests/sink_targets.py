"""Each outside system that keeps copies of tables, as the conformance suite sees it."""

import json
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, Protocol

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from hudi_readers import read_with_python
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

    def consumer(self, topic):
        """Reads all partitions from their start."""
        partitions = self.broker.admin.list_topics(topic, timeout=90).topics[topic].partitions
        assert partitions, f"there is no topic {topic}"
        settings = {
            "bootstrap.servers": self.broker.address,
            "group.id": "reader",
            "isolation.level": "read_committed",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 10,
            "fetch.queue.backoff.ms": 10,
        }
        consumer = Consumer(settings | QUIET)
        consumer.assign([TopicPartition(topic, each, OFFSET_BEGINNING) for each in partitions])
        return consumer

    def messages(self, table):
        """The committed ones, in order within each partition."""
        with closing(self.consumer(self.prefix + table)) as consumer:
            unread = {each.partition for each in consumer.assignment()}
            while unread:
                message = consumer.poll(90)
                assert message is not None
                if error := message.error():
                    assert error.code() == KafkaError._PARTITION_EOF, error
                    unread.discard(message.partition())
                else:
                    yield message

    def records(self, table):
        return [(each.key().decode(), json.loads(each.value() or "null")) for each in self.messages(table)]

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


class HudiTarget:
    """The sink's path is a link, which leads nowhere in an outage."""

    def __init__(self, request):
        self.folder = request.getfixturevalue("tmp_path")
        (self.folder / "mounted").mkdir()
        self.link_to("mounted")

    def link_to(self, name):
        (self.folder / "link").symlink_to(name)
        (self.folder / "link").replace(self.folder / "hudi")

    def sink(self, tables):
        own = {"type": "hudi", "path": str(self.folder / "hudi"), "compact_after": 2}
        return own | {"tables": tables, "every": "50ms"}

    def read(self, table):
        path = self.folder / "mounted" / table.replace(".", "/")
        assert (path / ".hoodie/timeline").exists()
        return read_with_python(path).to_pylist()

    @contextmanager
    def outage(self):
        self.link_to("unmounted")
        try:
            yield
        finally:
            self.link_to("mounted")


TARGETS: dict[str, type[Target]] = {"clickhouse": ClickHouseTarget, "kafka": KafkaTarget, "hudi": HudiTarget}
