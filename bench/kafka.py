"""Drains 3 million events from a topic of 12 partitions, as JSON, as Avro and as Protobuf.

Lakefeed and Flink both decode every field and store it as zstd Parquet. Lakefeed's time is that of
`lakefeed run --once`, from start to exit; Flink's leaves out start-up and planning. The limit is Kafka's
Java consumer reading the same messages and dropping them. The broker shares the machine with each.
"""

import io
import json
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fastavro
import numpy as np

from common import Result, compare, parser, run_measured
from common.flink import run_flink
from harness import Project, cached, maven_file, maven_jars
from harness.readers import duckdb_connection
from serializers import compile_proto, record
from servers.kafka import KAFKA, Broker, Topic

EVENTS = 3_000_000
PARTITIONS = 12
# Python serializes so many, and each use of one gets an id of its own.
TEMPLATES = 500_000
BLANK_ID = "00000000-0000-0000-0000-000000000000"
FIELDS = {
    "event_id": "string",
    "event_time": "long",
    "event_type": "string",
    "user_id": "long",
    "session_id": "string",
    "product_id": "long",
    "price": "double",
    "quantity": "int",
    "region": "string",
    "device": "string",
    "page": "string",
}
AVRO = record("Event", **FIELDS)
PROTO_TYPES = {"string": "string", "long": "int64", "int": "int32", "double": "double"}
SQL_TYPES = {"string": "varchar", "long": "bigint", "int": "int", "double": "double"}
PROTO = 'syntax = "proto3"; option java_multiple_files = true; package bench; message Event {{ {} }}'.format(
    " ".join(
        f"{PROTO_TYPES[kind]} {name} = {number};" for number, (name, kind) in enumerate(FIELDS.items(), 1)
    )
)
FLINK_JARS = [
    "org.apache.flink:flink-sql-connector-kafka:5.0.0-2.2",
    "org.apache.flink:flink-sql-avro:2.3.0",
    "org.apache.flink:flink-protobuf:2.3.0",
    "org.apache.flink:flink-sql-parquet:2.3.0",
    "org.apache.hadoop:hadoop-client-api:3.4.1",
    "org.apache.hadoop:hadoop-client-runtime:3.4.1",
    "commons-logging:commons-logging:1.2",
    "com.github.luben:zstd-jni:1.5.6-10",
    "com.google.protobuf:protobuf-java:4.32.1",
]
FLINK_FORMATS = {
    "json": "",
    "avro": "",
    "protobuf": ", 'protobuf.message-class-name' = 'bench.Event', 'protobuf.read-default-values' = 'true'",
}


def compile_schemas(folder: Path) -> None:
    """Flink needs the message as a Java class."""
    (folder / "event.avsc").write_text(json.dumps(AVRO))
    (folder / "event.proto").write_text(PROTO)
    protoc = maven_file("com.google.protobuf:protoc:4.32.1:exe:linux-x86_64")
    protoc.chmod(0o755)
    run = partial(subprocess.run, check=True, cwd=folder)
    run([protoc, "--java_out=.", "event.proto"])
    run(["javac", "-cp", f"{maven_jars(*FLINK_JARS, transitive=False)}/*", *folder.glob("bench/*.java")])
    run(["jar", "--create", "--file=event.jar", "bench"])


def events(count: int) -> Iterator[dict[str, Any]]:
    picks = np.random.default_rng(1).integers(0, 2**31, (count, 8)).tolist()
    for number, (kind, user, session, product, price, quantity, region, device) in enumerate(picks):
        yield {
            "event_id": BLANK_ID,
            "event_time": 1772323200000 + number * 150,
            "event_type": ["view", "view", "view", "click", "order"][kind % 5],
            "user_id": user % 1_000_000,
            "session_id": f"s{session:08x}",
            "product_id": product % 100_000,
            "price": price % 50_000 / 100,
            "quantity": 1 + quantity % 5,
            "region": f"region-{region % 30}",
            "device": ["ios", "android", "web"][device % 3],
            "page": f"/products/{product % 100_000}?ref=home",
        }


def serializer(name: str, schemas: Path) -> Callable[[dict[str, Any]], bytes]:
    if name == "json":
        return lambda event: json.dumps(event, separators=(",", ":")).encode()
    if name == "protobuf":
        message = compile_proto(schemas / "event.proto", schemas).Event
        return lambda event: message(**event).SerializeToString()
    parsed = fastavro.parse_schema(AVRO)

    def avro(event: dict[str, Any]) -> bytes:
        file = io.BytesIO()
        fastavro.schemaless_writer(file, parsed, event)
        return file.getvalue()

    return avro


def fill(topic: Topic, count: int, serialize: Callable[[dict[str, Any]], bytes]) -> None:
    templates = [serialize(event).split(BLANK_ID.encode()) for event in events(min(count, TEMPLATES))]
    ids = np.random.default_rng(2).bytes(16 * count).hex().encode()
    producer = topic.broker.producer(linger_ms=100, queue_buffering_max_messages=0)
    for number in range(count):
        digits = ids[32 * number : 32 * number + 32]
        event_id = b"-".join([digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]])
        producer.produce(
            topic.name, event_id.join(templates[number % len(templates)]), partition=number % PARTITIONS
        )
        if number % 100_000 == 0:
            producer.flush()
    producer.flush()


def checksum(table: str) -> tuple[Any, ...]:
    sums = ", ".join(f"sum(hash({name}::{SQL_TYPES[kind]}))" for name, kind in FIELDS.items())
    with duckdb_connection("avro", "iceberg") as db:
        return db.sql(f"select count(*), {sums} from {table}").fetchall()[0]


class Drain:
    """The systems, on one topic. Those that store it must agree on a checksum of every column."""

    def __init__(self, topic: Topic, name: str, count: int, schemas: Path) -> None:
        self.topic, self.format, self.count, self.schemas = topic, name, count, schemas
        self.checksums: set[tuple[Any, ...]] = set()

    def stored(self, table: str) -> int:
        found = checksum(table)
        self.checksums.add(found)
        if len(self.checksums) > 1:
            raise SystemExit(f"the stored values differ: {self.checksums}")
        return found[0]

    def lakefeed(self, folder: Path) -> Result:
        files = {"avro": "event.avsc", "protobuf": "event.proto"}
        schema = {"schema_file": str(self.schemas / files[self.format])} if self.format in files else {}
        project = Project(folder / "project")
        project.settings(sources={"events": self.topic.source(format=self.format, **schema)})
        run = run_measured(project.command("run", "--once"), project.env)
        return Result(
            run.seconds, run.peak_bytes, self.stored(f"iceberg_scan('{project.table_path('ods.events')}')")
        )

    def flink(self, folder: Path) -> Result:
        columns = ", ".join(f"{name} {SQL_TYPES[kind]} not null" for name, kind in FIELDS.items())
        source = f"""
            create table events ({columns}) with (
                'connector' = 'kafka', 'topic' = '{self.topic.name}',
                'properties.bootstrap.servers' = '{self.topic.broker.address}',
                'properties.isolation.level' = 'read_committed', 'properties.max.poll.records' = '10000',
                'scan.startup.mode' = 'earliest-offset', 'scan.bounded.mode' = 'latest-offset',
                'format' = '{self.format}' {FLINK_FORMATS[self.format]})"""
        job = f"""
            create table stored with (
                'connector' = 'filesystem', 'path' = '{folder}/stored', 'format' = 'parquet',
                'parquet.compression' = 'zstd', 'parquet.compression.codec.zstd.level' = '1'
            ) as select * from events"""
        jars = [maven_jars(*FLINK_JARS, transitive=False), self.schemas]
        run = run_flink(folder, [source, job], {"table.exec.mini-batch.enabled": "false"}, jars)
        return Result(run.seconds, run.peak_bytes, self.stored(f"read_parquet('{folder}/stored/part-*')"))

    def discard(self, _: Path) -> Result:
        java = ["java", "-Xmx1g", "-XX:+UseParallelGC", "-cp", f"{maven_jars(*KAFKA)}/*"]
        arguments = [self.topic.broker.address, self.topic.name, str(self.count)]
        run = run_measured([*java, Path(__file__).with_name("Discard.java"), *arguments])
        return Result(float(run.stdout.split()[-1]), run.peak_bytes, self.count)


def main() -> None:
    arguments = parser(__doc__, warmups=0)
    arguments.add_argument("--formats", nargs="+", choices=FLINK_FORMATS, default=list(FLINK_FORMATS))
    options = arguments.parse_args()
    count = int(EVENTS * options.scale)
    schemas = cached("bench-kafka-schemas", compile_schemas)
    with Broker(jvm_options=["-Xmx1g"]) as broker:
        for name in options.formats:
            drain = Drain(Topic(broker, PARTITIONS), name, count, schemas)
            fill(drain.topic, count, serializer(name, schemas))
            # Warms up the broker, and makes it create the topic that consumer groups live in.
            drain.topic.mirrored("warm-up")
            drain.discard(schemas)
            print(f"\n{name}")
            systems = {"lakefeed": drain.lakefeed, "flink": drain.flink, "discard": drain.discard}
            compare(systems, options, count, "messages", count)


if __name__ == "__main__":
    main()
