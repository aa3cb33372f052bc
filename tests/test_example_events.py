"""examples/events, as its README uses it."""

import json
import subprocess
import sys
from collections import Counter
from csv import DictReader

from harness import REPOSITORY, wait_until_equal
from harness.agreement import assert_second_run_changes_no_rows
from servers.kafka import Topic

EXAMPLE = REPOSITORY / "examples/events"
DASHBOARD = "select cast(dt as varchar), category, cast(gmv as double) from ads.categories order by 1, 2"


def make_events(*arguments):
    command = [sys.executable, EXAMPLE / "make_events.py", *map(str, arguments)]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def dashboard(events):
    with open(EXAMPLE / "data/products.csv") as products:
        categories = {int(product["product_id"]): product["category"] for product in DictReader(products)}
    gmv = Counter()
    for event in {event["event_id"]: event for event in events}.values():
        amount = float(event.get("price") or event["unit_price"]) * event["quantity"]
        gmv[event["event_time"][:10], categories[event["product_id"]]] += amount * (
            event["event_type"] == "order"
        )
    return sorted((*group, total) for group, total in gmv.items())


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_posted_events_reach_the_dashboard_and_faults_do_not(project):
    project.copy_from(EXAMPLE)
    process = project.start()
    sent = make_events(3000)
    process.post("events", sent)
    wait_until_equal(lambda: process.rows(DASHBOARD), dashboard(sent))

    def post_faulty(fault):
        faulty = make_events(300, "--fault", fault)
        process.post("events", faulty)
        project.wait_for_rows("select state from system.tables where name = 'ads.categories'", [("held",)])
        assert process.rows(DASHBOARD) == dashboard(sent)
        sent.extend(faulty)

    post_faulty("text")
    edit(project.path / "lakefeed.yaml", "price: double", "price: decimal(12,2)")
    process.stop()
    process = project.start()
    project.run("dead-letters", "replay")
    wait_until_equal(lambda: process.rows(DASHBOARD), dashboard(sent))

    post_faulty("rename")
    edit(project.path / "models/dwd/events.sql", "e.price", "coalesce(e.price, e.unit_price)")
    project.run("apply")
    wait_until_equal(lambda: process.rows(DASHBOARD), dashboard(sent))
    process.stop()


def test_the_same_events_from_a_topic(project, broker):
    topic, sent = Topic(broker, partitions=12), make_events(3000)
    topic.send((str(event["user_id"]), json.dumps(event)) for event in sent)
    project.copy_from(EXAMPLE)
    project.env |= {"KAFKA_BROKERS": broker.address, "KAFKA_TOPIC": topic.name}
    project.run("run", "--once", "--env", "kafka")
    assert project.rows(DASHBOARD, "--env", "kafka") == dashboard(sent)
    assert_second_run_changes_no_rows(project)
