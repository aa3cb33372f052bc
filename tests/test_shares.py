"""Several writers that share a topic, and one that merges their lakes."""

import json
import random
import re
from contextlib import ExitStack

import pytest

from harness import Project, wait_until_equal
from servers.kafka import Topic

COLUMNS = {"id": "bigint", "shop": "int", "amount": "decimal(9,2)"}
SALES = "select shop, count(*) as orders, sum(amount) as amount from ods.orders group by shop"
MERGED = """
    select shop, sum(orders) as orders, sum(amount) as amount
    from (select * from one.sales union all select * from two.sales) group by shop"""
RESULT = "select shop, orders, amount from dws.sales order by shop"


@pytest.fixture
def projects(tmp_path):
    with ExitStack() as stack:
        yield lambda name: stack.enter_context(Project(tmp_path / name))


def read(project, topic, **settings):
    group = f"{topic.name}-{project.path.name}"
    project.settings(sources={"orders": topic.source(columns=COLUMNS, group=group, **settings)})


def send(topic, ids):
    for partition in range(topic.partitions):
        own = [json.dumps({"id": each}) for each in ids if each % topic.partitions == partition]
        topic.send(own, partition=partition)


def ids(*writers):
    return sorted(each for writer in writers for (each,) in writer.rows("select id from ods.orders"))


def test_two_writers_and_a_third_that_merges_them_equal_one_writer_through_kills(projects, broker):
    topic, chance = Topic(broker, partitions=3), random.Random(1)
    one, two, merger, alone = map(projects, ["one", "two", "merger", "alone"])
    for writer, share in [(one, "1/2"), (two, "2/2"), (alone, "1/1")]:
        read(writer, topic, share=share, key="id")
        writer.settings(flush="1s")
        writer.model("dws.sales", SALES)
    merger.settings(
        sources={
            name: {"type": "lakefeed", "lake": f"../{name}/lake", "schema": name, "tables": ["dws.sales"]}
            for name in ["one", "two"]
        }
    )
    merger.model("dws.sales", MERGED)
    running = {project: project.start() for project in [one, two, merger]}

    orders = {}
    for turn in range(12):
        if turn == 6:
            topic.grow(5)
        for partition in range(topic.partitions):
            messages = []
            for _ in range(100):
                # A key stays in its partition, where it is added, changed and deleted.
                id = partition * 1000 + chance.randrange(150)
                order = {"id": id, "shop": chance.randrange(40), "amount": chance.randrange(9999) / 100}
                orders[id] = order if chance.random() < 0.8 else None
                messages.append((str(id), orders[id] and json.dumps(order)))
            topic.send(messages, partition=partition)
        live = sum(order is not None for order in orders.values())
        # Sometimes in the middle of the work, and sometimes after it.
        if turn % 4 == 0:
            merger.wait_for_rows("select sum(orders) from dws.sales", [(live,)])
        victim = [one, two, merger][turn % 3]
        running[victim].kill()
        running[victim] = victim.start()

    alone.run_once()
    assert ids(alone) == sorted(id for id, order in orders.items() if order)
    wait_until_equal(lambda: merger.rows(RESULT, exact=True), alone.rows(RESULT, exact=True))
    assert {id // 1000 for id in ids(one)} == {0, 2, 4}
    assert ids(one, two) == ids(alone)
    merger.run("verify")


def handovers_asked_by(writer):
    error = writer.run_once(status=1).stderr
    assert "`share` has changed" in error
    entries = re.search(r"`handovers: (\[.*?\])`", error)
    return json.loads(entries[1]) if entries else []


def test_a_changed_share_stops_until_its_partitions_are_handed_over(projects, broker):
    topic = Topic(broker, partitions=6)
    writers, handovers = [projects(name) for name in ["one", "two", "three"]], []
    send(topic, range(60))
    read(writers[0], topic)
    writers[0].run_once()

    for turn, (before, now) in enumerate([(1, 2), (2, 3)], 1):
        send(topic, range(turn * 60, turn * 60 + 60))
        for number, writer in enumerate(writers[:before], 1):
            read(writer, topic, share=f"{number}/{now}", handovers=handovers)
            handovers = handovers + handovers_asked_by(writer)
        for number, writer in enumerate(writers[:now], 1):
            read(writer, topic, share=f"{number}/{now}", handovers=handovers)
            writer.run_once()
        assert ids(*writers[:now]) == list(range(turn * 60 + 60))

    for writer in writers:
        held = ids(writer)
        writer.run("resync", "ods.orders", "--yes")
        writer.run_once()
        assert ids(writer) == held


def test_a_writer_that_began_without_its_handovers_stops_when_it_gets_them(projects, broker):
    topic, one, two = Topic(broker, partitions=2), projects("one"), projects("two")
    send(topic, range(10))
    read(one, topic)
    one.run_once()
    send(topic, range(10, 20))
    read(two, topic, share="2/2")
    two.run_once()
    read(one, topic, share="1/2")
    handovers = handovers_asked_by(one)
    read(one, topic, share="1/2", handovers=handovers)
    read(two, topic, share="2/2", handovers=handovers)
    one.run_once()
    assert "lost or doubled" in two.run_once(status=1).stderr
    two.run("resync", "ods.orders", "--yes")
    two.run_once()
    assert ids(one, two) == list(range(20))


def test_a_resync_takes_up_a_changed_share_and_an_empty_share_waits(project, broker):
    topic = Topic(broker, partitions=2)
    send(topic, range(10))
    read(project, topic, share="1/2")
    project.run_once()
    read(project, topic, share="3/3")
    assert handovers_asked_by(project) == [f"{topic.name}[0]@5 to 1/3"]
    assert ids(project) == [0, 2, 4, 6, 8]

    project.run("resync", "ods.orders", "--yes")
    project.start()
    wait_until_equal(lambda: ids(project), [])
    topic.grow(3)
    send(topic, range(12, 18))
    wait_until_equal(lambda: ids(project), [14, 17])

    read(project, topic, share="4/3")
    assert "is not a share" in project.run("check", status=2).stderr
