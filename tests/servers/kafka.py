"""A real Apache Kafka broker in KRaft mode, and Apicurio Registry for Confluent's registry API."""

import itertools
import shutil
import subprocess
import tarfile
import tempfile
import uuid
from base64 import urlsafe_b64encode
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import pytest
import requests
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic, OffsetSpec

from harness import cached, free_port, maven_file, maven_jars, wait_for, wait_for_port

KAFKA = ["org.apache.kafka:kafka_2.13:4.1.2", "org.slf4j:slf4j-simple:1.7.36"]
APICURIO = "io.apicurio:apicurio-registry-app:2.3.1.Final:tar.gz:all"
USER, PASSWORD = "lakefeed", "kafka-password-for-tests"
QUICK_JVM = ["-Xmx600m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
QUIET = {"log_level": 0}

_numbers = itertools.count(1)


class Broker:
    """One broker with its own data. As a context manager, it runs for the length of the block.

    Beside the plain port it has one for SASL over TLS, and one that asks for a client certificate.
    """

    def __init__(self, jvm_options: Iterable[str] = QUICK_JVM) -> None:
        self.ports = {name: free_port() for name in ["PLAINTEXT", "SASL_SSL", "SSL", "CONTROLLER"]}
        self.address = self.address_of("PLAINTEXT")
        self.folder = Path(tempfile.mkdtemp(prefix="lakefeed-kafka-"))
        self.cert, self.key = self.folder / "cert.pem", self.folder / "key.pem"
        self._java = [
            "java",
            *jvm_options,
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-cp",
            f"{maven_jars(*KAFKA)}/*",
        ]
        self._properties = self.folder / "server.properties"

    def __enter__(self) -> Self:
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kafka -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(
            [*request.split(), "-out", self.cert, "-keyout", self.key], check=True, capture_output=True
        )
        (self.folder / "keystore.pem").write_text(self.key.read_text() + self.cert.read_text())
        self._properties.write_text("".join(f"{name}={value}\n" for name, value in self._settings().items()))
        cluster = urlsafe_b64encode(b"\0" + uuid.uuid4().bytes[1:]).decode().rstrip("=")
        scram = f"SCRAM-SHA-512=[name={USER},password={PASSWORD}]"
        format_storage = ["kafka.tools.StorageTool", "format", "-t", cluster, "--add-scram", scram, "-c"]
        subprocess.run(
            [*self._java, *format_storage, self._properties], check=True, stdout=subprocess.DEVNULL
        )
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder)

    def address_of(self, listener: str) -> str:
        return f"127.0.0.1:{self.ports[listener]}"

    def _settings(self) -> dict[str, object]:
        security = "org.apache.kafka.common.security"
        return {
            "process.roles": "broker,controller",
            "node.id": 1,
            "log.dirs": self.folder / "data",
            "listeners": ",".join(f"{name}://{self.address_of(name)}" for name in self.ports),
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": (
                "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL"
            ),
            "controller.quorum.voters": f"1@{self.address_of('CONTROLLER')}",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "log.cleaner.dedupe.buffer.size": 2 << 20,
            "log.retention.ms": -1,
            # A killed broker cannot come back until its old session has ended.
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 250,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.folder / "keystore.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.cert,
            "ssl.client.auth": "required",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                f'{security}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
            ),
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
                f"{security}.scram.ScramLoginModule required;"
            ),
        }

    def start(self) -> None:
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*self._java, "kafka.Kafka", self._properties], stdout=log, stderr=log
            )
        wait_for_port(self.ports["PLAINTEXT"])
        self.admin = AdminClient({"bootstrap.servers": self.address, **QUIET})
        wait_for(lambda: self.admin.list_topics(timeout=90).brokers, "the broker to register")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def producer(self, **settings: Any) -> Producer:
        dotted = {name.replace("_", "."): value for name, value in settings.items()}
        return Producer({"bootstrap.servers": self.address, "enable.idempotence": True, **QUIET, **dotted})


class Topic:
    def __init__(self, broker: Broker, partitions: int = 1, name: str | None = None) -> None:
        self.broker, self.name, self.partitions = broker, name or f"topic-{next(_numbers)}", partitions
        self.create()

    def create(self) -> None:
        self.broker.admin.create_topics([NewTopic(self.name, self.partitions)])[self.name].result()
        wait_for(self.ends, "the topic's leaders")
        self._producer = self.broker.producer()

    def recreate(self) -> None:
        self.broker.admin.delete_topics([self.name])[self.name].result()
        self.create()

    def grow(self, partitions: int) -> None:
        self.partitions = partitions
        self.broker.admin.create_partitions([NewPartitions(self.name, partitions)])[self.name].result()
        wait_for(self.ends, "the new partitions' leaders")
        self._producer = self.broker.producer()

    def ends(self) -> list[int] | None:
        asked = {TopicPartition(self.name, each): OffsetSpec.latest() for each in range(self.partitions)}
        try:
            # Otherwise the client goes by the partitions that it has cached.
            self.broker.admin.list_topics(self.name, timeout=10)
            found = self.broker.admin.list_offsets(asked, request_timeout=2)
            return [found[each].result().offset for each in asked]
        except KafkaException:
            return None

    def delete_before(self, offset: int) -> None:
        for deletion in self.broker.admin.delete_records([TopicPartition(self.name, 0, offset)]).values():
            deletion.result()

    def mirrored(self, group: str) -> list[int]:
        """The group's committed offset for each partition."""
        asked = [TopicPartition(self.name, each) for each in range(self.partitions)]
        with closing(
            Consumer({"bootstrap.servers": self.broker.address, "group.id": group, **QUIET})
        ) as consumer:
            return [each.offset for each in consumer.committed(asked, timeout=90)]

    def send(self, messages: Iterable[Any], **options: Any) -> None:
        """Each message is its value, or a pair of key and value. Returns once all are stored."""
        failures = []
        for message in messages:
            key, value = message if isinstance(message, tuple) else (None, message)
            self._producer.produce(
                self.name,
                value,
                key,
                on_delivery=lambda error, _: error and failures.append(error),
                **options,
            )
        assert self._producer.flush(90) == 0
        assert not failures

    def source(self, **settings: Any) -> dict[str, Any]:
        """The settings of a source that reads it."""
        own = {"type": "kafka", "brokers": self.broker.address, "topic": self.name, "group": self.name}
        return own | settings


class Registry:
    """Confluent's own registry is not on Maven Central, so Apicurio serves its API."""

    def __init__(self) -> None:
        self.port = free_port()
        self.path = "/apis/ccompat/v6"
        self.url = f"http://127.0.0.1:{self.port}{self.path}"

    def __enter__(self) -> Self:
        [runner] = cached("apicurio-registry-2.3.1", _unpack_apicurio).glob("*-runner.jar")
        address = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self.port}"]
        command = ["java", *QUICK_JVM, *address, "-jar", runner]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=tempfile.gettempdir())
        wait_for_port(self.port)
        wait_for(lambda: requests.get(f"{self.url}/subjects", timeout=90).ok, "the registry")
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()


def _unpack_apicurio(folder: Path) -> None:
    with tarfile.open(maven_file(APICURIO)) as files:
        files.extractall(folder, filter="data")


@pytest.fixture(scope="session")
def broker() -> Iterator[Broker]:
    with Broker() as running:
        yield running


@pytest.fixture(scope="session")
def registry() -> Iterator[Registry]:
    with Registry() as running:
        yield running


@pytest.fixture
def topic(broker: Broker) -> Topic:
    """A new topic with one partition."""
    return Topic(broker)
