"""A field that changes its type or its name must not change a dashboard in silence."""

import json

import pytest

from harness import wait_until_equal
from serializers import avro, record

SALES = "select region, count(*) as orders, sum({price}) as revenue from ods.orders group by region"
DASHBOARD = "select region, orders, revenue from ads.sales order by region"


def orders(ids, field="price", spell=float):
    return [{"id": each, "region": "ab"[each % 2], field: spell(each + 0.25)} for each in ids]


def clean(count):
    """What the dashboard shows for so many well-formed orders."""
    halves = {region: range(first, count, 2) for first, region in enumerate("ab")}
    return [(region, len(ids), sum(ids) + len(ids) / 4) for region, ids in halves.items()]


class Shop:
    """Orders on a topic, with 200 of them on the dashboard."""

    def __init__(self, project, topic, registry):
        self.project, self.topic, self.registry = project, topic, registry
        self.configure()
        project.model("ads.sales", SALES.format(price="price"))
        self.send(orders(range(200)))
        project.run_once()
        assert project.rows(DASHBOARD) == clean(200)

    def configure(self, **settings):
        decoding = {"format": "avro", "registry": self.registry.url} if self.registry else {}
        self.project.settings(sources={"orders": self.topic.source(key="id", **decoding, **settings)})

    def send(self, rows):
        write = json.dumps
        if self.registry:
            kinds = {int: "long", str: "string", float: "double"}
            schema = record("Order", **{name: kinds[type(value)] for name, value in rows[0].items()})
            write = avro(self.registry.url, self.topic.name, schema)
        self.topic.send(map(write, rows))


@pytest.fixture(params=["json", "avro"])
def shop(request, project, topic):
    return Shop(project, topic, request.getfixturevalue("registry") if request.param == "avro" else None)


def test_a_price_that_turns_into_text_holds_the_dashboard_until_it_is_replayed(project, shop):
    shop.send(orders(range(200, 250), spell=str))
    shop.send([{"id": 200, "region": "a", "price": 1000.25}, *orders(range(250, 260))])
    held = project.run_once(status=3).stderr
    assert "`price`" in held
    assert f"{shop.topic.name}[0]@200" in held
    assert project.rows(DASHBOARD) == clean(200)
    assert project.value("select count(*) from ods.orders") == 211, "good records keep landing"
    project.run("dead-letters", "replay", status=None)
    project.run_once(status=3)

    shop.configure(columns={"price": "decimal(12,2)"})
    for _ in range(2):
        project.run("dead-letters", "replay")
    project.run_once()
    (region, count, revenue), other = clean(260)
    assert project.rows(DASHBOARD) == [(region, count, revenue + 800), other], (
        "order 200 keeps its newer price"
    )
    assert project.report("dead-letters", "list") == []


def test_a_renamed_price_holds_the_dashboard_until_the_model_follows(project, shop):
    shop.send(orders(range(200, 250), field="unit_price"))
    held = project.run_once(status=3).stderr
    assert "`price`" in held
    assert "renamed to `unit_price`" in held
    assert project.rows(DASHBOARD) == clean(200)
    assert project.value("select count(*) from ods.orders") == 250
    project.run_once(status=3)

    project.model("ads.sales", SALES.format(price="coalesce(price, unit_price)"))
    project.run("dead-letters", "replay")
    project.run_once()
    assert project.rows(DASHBOARD) == clean(250)


def test_a_stray_holds_nothing_and_accept_lets_a_jump_through(project, topic):
    shop = Shop(project, topic, None)
    process = project.start()
    shop.send([*orders([900], spell=str), *orders(range(200, 300))])
    wait_until_equal(lambda: process.rows(DASHBOARD), clean(300))

    shop.send([*orders(range(901, 950), spell=str), *orders(range(300, 310))])
    wait_until_equal(lambda: process.rows("select count(*) from ods.orders"), [(310,)])
    project.wait_for_rows("select state from system.tables where name = 'ads.sales'", [("held",)])
    assert process.rows(DASHBOARD) == clean(300)
    project.run("accept", "ods.orders")
    wait_until_equal(lambda: process.rows(DASHBOARD), clean(310))


def test_on_schema_change_hold_waits_for_accept(project, topic):
    shop = Shop(project, topic, None)
    shop.configure(on_schema_change="hold")
    shop.send([order | {"coupon": "x"} for order in orders(range(200, 210))])
    assert "coupon added" in project.run_once(status=3).stderr
    assert project.rows(DASHBOARD) == clean(200)
    project.run("accept", "ods.orders")
    project.run_once()
    assert project.rows(DASHBOARD) == clean(210)
    versions = "select version, column_name from system.schema_changes where version > 1"
    assert project.rows(versions) == [(2, "coupon")]


def test_rows_without_their_key_are_replayed_under_a_mended_one(project):
    source = {"type": "files", "path": "data/*.jsonl"}
    project.write_jsonl("data/1.jsonl", [{"order_id": 1, "at": "2026-03-01T10:00:00Z", "price": 1.25}] * 2)
    project.settings(sources={"orders": source | {"key": "orderid"}})
    assert "no record has; the nearest is `order_id`" in project.run_once(status=1).stderr
    project.settings(sources={"orders": source | {"key": "id", "columns": {"id": "bigint"}}})
    project.run_once()
    assert (
        project.rows("select reason from system.dead_letters") == [("the key `id` is missing or NULL",)] * 2
    )
    project.settings(sources={"orders": source | {"key": "order_id"}})
    project.run("dead-letters", "replay")
    assert project.rows("select order_id, extract(hour from at), price from ods.orders") == [(1, 10, 1.25)]
    assert project.report("dead-letters", "list") == []
