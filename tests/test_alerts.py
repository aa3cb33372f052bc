"""Webhooks hear of a trouble when it starts, while it lasts and when it ends."""

import json

import pytest

from harness import wait_for
from harness.changes import insert, update
from servers.webhook import SECRET
from shop import Shop, with_header


@pytest.fixture(autouse=True)
def model(project):
    project.model(
        "dwd.orders", with_header("select id, amount from ods.orders", "checks: [expect: amount >= 0]")
    )


def test_each_format_is_told_once_at_the_start_and_once_at_the_end(project, hook):
    shop = Shop(project)
    formats = ["json", "slack", "alertmanager", "dingtalk", "feishu"]
    project.settings(alerts=[{"webhook": f"{hook.url}/{name}", "format": name} for name in formats])
    hook.status = 500
    failed = shop.change(status=3, users=[insert(id=1)], orders=[insert(id=1, amount=-1)]).stderr
    assert "cannot send the alert" in failed
    assert SECRET not in failed

    hook.status = 200
    shop.change(status=3)
    shop.change(status=3)
    shop.change(orders=[update(id=1, amount=1)])
    shop.change()
    assert {name: len(bodies) for name, bodies in hook.heard.items()} == dict.fromkeys(formats, 2)
    start, end = hook.heard["json"]
    assert (start["status"], end["status"], start["subject"]) == ("firing", "resolved", "dwd.orders")
    assert start["next"].startswith("lakefeed ")
    assert "amount &gt;= 0" in hook.heard["slack"][0]["text"]
    assert "resolved" in hook.heard["dingtalk"][1]["text"]["content"]
    assert "lakefeed accept dwd.orders" in hook.heard["feishu"][0]["content"]["text"]
    [[firing], [ended]] = hook.heard["alertmanager"]
    assert firing["labels"] == ended["labels"]
    assert ended["endsAt"] < firing["endsAt"]
    assert not any(SECRET.encode() in path.read_bytes() for path in (project.path / "lake/log").iterdir())


def test_a_running_process_reminds(project, hook):
    Shop(project, posted=True)
    project.settings(alerts=[{"webhook": f"{hook.url}/json", "remind": "1s"}])
    process = project.start()

    def heard():
        return [body["status"] for body in hook.heard.get("json", [])]

    process.post("orders", [insert(id=1, amount=-1)])
    wait_for(lambda: len(heard()) > 1, "a reminder")
    process.post("orders", [update(id=1, amount=1)])
    wait_for(lambda: heard()[-1] == "resolved", "the end")
    assert heard()[0] == "firing"
    assert set(heard()[1:-1]) == {"reminder"}


def test_a_topic_that_lags_raises_an_alert(project, hook, topic):
    slow = {"queued.min.messages": 1, "fetch.queue.backoff.ms": 60_000}
    project.settings(
        sources={"orders": topic.source(max_lag=10, properties=slow)},
        alerts=[{"webhook": f"{hook.url}/json"}],
    )
    project.start()

    def is_heard():
        topic.send([json.dumps({"id": id, "amount": 1}) for id in range(50)])
        return "over max_lag (10)" in str(hook.heard)

    wait_for(is_heard, "the alert")
