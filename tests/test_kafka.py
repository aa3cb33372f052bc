"""The Kafka source against a real broker."""

import json
import random
import re
import time
from datetime import UTC, datetime

import pytest

from harness import wait_for, wait_until_equal
from servers.kafka import PASSWORD, USER, Broker, Topic

IDS = "select id from ods.events order by id"


def events(ids):
    return [json.dumps({"id": each}) for each in ids]


def ids(project):
    return [each for (each,) in project.rows(IDS)]


def read(project, topic, /, **settings):
    project.settings(sources={"events": topic.source(**settings)})


def test_each_committed_message_lands_once_through_kills_and_broker_restarts(project):
    with Broker() as broker:
        topic, chance = Topic(broker, partitions=4), random.Random(1)
        read(project, topic, columns={"id": "bigint"})
        project.model("dws.total", "select count(*) as messages, sum(id) as total from ods.events")
        producer = broker.producer(transactional_id="shop", reconnect_backoff_max_ms=200)
        producer.init_transactions(90)
        process, committed = project.start(), []

        for turn in range(24):
            sent = range(turn * 500, (turn + 1) * 500)
            producer.begin_transaction()
            for each in sent:
                producer.produce(topic.name, json.dumps({"id": each}), partition=each % 4)
            producer.flush(90)
            if turn in (7, 16):
                broker.kill()
                broker.start()
            if chance.random() < 0.3:
                producer.abort_transaction(90)
            else:
                producer.commit_transaction(90)
                committed += sent
            if turn % 3 == 2:
                # Sometimes in the middle of its work, and sometimes after it.
                if turn % 2:
                    project.wait_for_rows("select count(*) from ods.events", [(len(committed),)])
                process.kill()
                process = project.start()

        wait_until_equal(lambda: process.rows("select * from dws.total"), [(len(committed), sum(committed))])
        assert 0 < len(committed) < 24 * 500
        assert ids(project) == committed
        wait_until_equal(lambda: topic.mirrored(topic.name), topic.ends())
        process.stop()


def test_markers_and_open_transactions_do_not_keep_a_run_from_ending(project, topic):
    read(project, topic)
    producer = topic.broker.producer(transactional_id=topic.name)
    producer.init_transactions(90)
    for number, end in enumerate([producer.commit_transaction, producer.abort_transaction, producer.flush]):
        producer.begin_transaction()
        producer.produce(topic.name, json.dumps({"id": number}))
        producer.flush(90)
        end(90)
    project.run_once()
    assert ids(project) == [0]
    assert topic.mirrored(topic.name) == [4], "the position is past both markers"

    producer.commit_transaction(90)
    wait_until_equal(topic.ends, [6])
    project.run_once()
    assert ids(project) == [0, 2]
    topic.delete_before(6)
    snapshots = project.report("log")
    project.run_once()
    assert project.report("log") == snapshots


def test_start_applies_to_the_first_run_alone(project, broker):
    topic, now = Topic(broker, partitions=2), int(time.time() * 1000)
    topic.send(events([1]), timestamp=now - 60_000, partition=0)
    topic.send(events([2]), timestamp=now - 60_000, partition=1)
    topic.send(events([3]), timestamp=now, partition=0)
    recent = datetime.fromtimestamp(now / 1000 - 30, UTC).isoformat()
    starts = {"all": "earliest", "new": "latest", "recent": recent}
    project.settings(sources={name: topic.source(start=start) for name, start in starts.items()})
    project.run_once()
    topic.send(events([4]), partition=1)
    topic.grow(3)
    topic.send(events([5]), partition=2)
    project.run_once()
    found = {name: project.rows(f'select id from ods."{name}" order by id') for name in starts}
    assert {name: [each for (each,) in rows] for name, rows in found.items()} == {
        "all": [1, 2, 3, 4, 5],
        "new": [4, 5],
        "recent": [3, 4, 5],
    }


def test_a_running_source_reads_a_new_partition_from_its_beginning(project, topic):
    read(project, topic, start="latest", columns={"id": "bigint"})
    process = project.start()
    wait_until_equal(lambda: process.rows(IDS), [])
    topic.grow(2)
    topic.send(events([1, 2]), partition=1)
    wait_until_equal(lambda: process.rows(IDS), [(1,), (2,)])
    lag = "select lag_records from system.sources"
    wait_until_equal(lambda: process.rows(lag), [(0,)])


def accepted_gaps(failure):
    return json.loads(re.search(r"accept_gaps: (\[.*?\"\])", failure)[1])


def test_a_gap_stops_the_source_until_it_is_accepted(project, topic):
    read(project, topic)
    topic.send(events([0, 1]))
    project.run_once()
    topic.send(events(range(2, 8)))
    topic.delete_before(5)
    failure = project.run_once(status=1).stderr
    assert f"offsets 2 to 4 of {topic.name}[0] were deleted" in failure
    assert ids(project) == [0, 1]
    read(project, topic, accept_gaps=accepted_gaps(failure))
    project.run_once()
    assert ids(project) == [0, 1, 5, 6, 7]


def test_a_recreated_topic_stops_the_source(project, topic):
    read(project, topic)
    topic.send(events([0, 1]))
    process = project.start()
    project.wait_for_rows(IDS, [(0,), (1,)])
    topic.recreate()
    topic.send(events([10, 11, 12]))
    wait_for(lambda: "accept_gaps" in process.log, "the source to stop")
    process.stop()
    assert ids(project) == [0, 1]

    read(project, topic, accept_gaps=accepted_gaps(project.run_once(status=1).stderr))
    project.run_once()
    assert ids(project) == [0, 1, 10, 11, 12]
    project.run("resync", "ods.events", "--yes")
    project.run_once()
    assert ids(project) == [10, 11, 12]


def test_tombstones_and_late_events(project, topic):
    def event(number, version):
        return str(number), json.dumps({"id": number, "version": version})

    read(project, topic, key="id", keep={"latest_by": "version"})
    topic.send([event(1, 5), event(2, 5), event(1, 4), ("2", None), ("2", None), ("9", None)])
    project.run_once()
    topic.send([event(2, 4), event(1, 6), event(3, 1)])
    project.run_once()
    assert project.rows("select id, version from ods.events order by id") == [(1, 6), (3, 1)]
    assert project.value("select count(*) from system.dead_letters") == 0


def test_a_bad_message_is_kept_with_its_place(project, topic):
    read(project, topic)
    topic.send([*events([1]), b'{"id": 2, "oops', b"\xff\x00", *events([3])])
    project.run_once()
    assert ids(project) == [1, 3]
    assert project.rows("select position, raw, raw_encoding from system.dead_letters order by 1") == [
        (f"{topic.name}[0]@1", '{"id": 2, "oops', "text"),
        (f"{topic.name}[0]@2", "/wA=", "base64"),
    ]
    project.run("dead-letters", "discard")
    assert project.value("select count(*) from system.dead_letters") == 0


def test_json_behind_a_schema_id(project, topic):
    read(project, topic)
    topic.send([b'\0\0\0\0\x07{"id": 1}', *events([2])])
    project.run_once()
    assert ids(project) == [1, 2]


def test_one_debezium_topic_fills_several_tables(project, topic):
    def change(table, op, row):
        images = {"before": row, "after": None} if op == "d" else {"before": None, "after": row}
        return json.dumps({"id": row["id"]}), json.dumps(images | {"op": op, "source": {"table": table}})

    project.settings(sources={"shop": topic.source(format="debezium", tables=["orders", "users"])})
    topic.send([change("users", "c", {"id": 1, "name": "Ada"}), change("other", "c", {"id": 1})])
    topic.send(
        change("orders", op, {"id": n, "total": t}) for op, n, t in [("c", 1, 5), ("c", 2, 6), ("u", 1, 7)]
    )
    topic.send([change("orders", "d", {"id": 2}), ('{"id": 2}', None)])
    project.run_once()
    project.run("resync", "ods.users", "--yes")
    project.run_once()
    assert project.rows("select id, total from ods.orders") == [(1, 7)]
    assert project.rows("select id, name from ods.users") == [(1, "Ada")]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_compressed_batches(project, topic, codec):
    read(project, topic)
    producer = topic.broker.producer(compression_type=codec)
    for event in events(range(300)):
        producer.produce(topic.name, event)
    producer.flush(90)
    project.run_once()
    assert ids(project) == list(range(300))


def test_max_lag_warns_while_messages_wait(project, topic):
    read(project, topic, max_lag=10, properties={"queued.min.messages": 1, "fetch.queue.backoff.ms": 60_000})
    process = project.start()
    detail = "select detail from system.sources"

    def warns():
        topic.send(events(range(50)))
        return "over max_lag (10)" in str(process.rows(detail))

    wait_for(warns, "the warning")


def test_tls_and_sasl(project, topic):
    broker = topic.broker
    trusted = {"ca": str(broker.cert)}
    topic.send(events([1]))
    logins = {
        name: topic.source(
            brokers=broker.address_of("SASL_SSL"),
            tls=trusted,
            sasl={"mechanism": mechanism, "username": USER, "password": PASSWORD},
        )
        for name, mechanism in [("plain", "PLAIN"), ("scram", "SCRAM-SHA-512")]
    }
    own = {"cert": str(broker.cert), "key": str(broker.key)}
    project.settings(
        sources=logins | {"mutual": topic.source(brokers=broker.address_of("SSL"), tls=trusted | own)}
    )
    project.run_once()
    assert [project.value(f"select id from ods.{name}") for name in ["plain", "scram", "mutual"]] == [1, 1, 1]

    wrong = logins["plain"] | {"sasl": {"username": USER, "password": "not-the-password"}}
    project.settings(sources={"wrong": wrong, "untrusted": logins["plain"] | {"tls": True}})
    checked = project.run("check", status=None)
    output = checked.stdout + checked.stderr
    assert checked.returncode != 0
    assert "Authentication failed" in output
    assert "certificate verify failed" in output
    assert PASSWORD not in output
    assert "not-the-password" not in output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topic": "absent"}, "there is no topic absent"),
        ({"properties": {"isolation.level": "read_uncommitted"}}, "cannot set isolation.level"),
        ({"properties": {"fetch.min.bytes": "s3cret"}}, "the property fetch.min.bytes is not valid"),
        ({"format": "avro"}, "needs `registry` or `schema_file`"),
        ({"start": "yesterday"}, "is not earliest, latest or a time"),
    ],
)
def test_check_names_the_mistake(project, topic, settings, message):
    read(project, topic, **settings)
    checked = project.run("check", status=None)
    assert checked.returncode != 0
    assert message in checked.stdout + checked.stderr
    assert "s3cret" not in checked.stdout + checked.stderr
