"""The HTTP port: durable ingest, queries, tokens and limits."""

import gzip
import http.client
import itertools
import json
import random
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import requests

from harness import Project, wait_for, wait_until_equal

SETTINGS = """
    sources:
      events: {type: http, max_body: 100kB, columns: {id: bigint, price: "decimal(20,2)"}}
      salaries: {type: http, columns: {amount: bigint}}
    tokens:
      - {token: for-posting, ingest: [events]}
      - {token: for-reading, read: ["dws.*"]}
"""


@pytest.fixture
def server(project):
    project.settings(SETTINGS)
    project.model("dws.total", "select count(*) as events, count(distinct id) as ids from ods.events")
    return project.start()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One process for the tests that change nothing."""
    with Project(tmp_path_factory.mktemp("http") / "project") as project:
        project.settings(SETTINGS)
        project.model("dws.total", "select count(*) as events from ods.events")
        process = project.start()
        process.request("POST", "/v1/ingest/events", data='{"id": 1, "price": 123456789012345678.25}')
        process.post("salaries", [{"amount": 987654}])
        wait_until_equal(lambda: process.rows("select events from dws.total"), [(1,)])
        yield process


def bearer(token):
    return {"Authorization": token and f"Bearer {token}"}


def query(process, sql, headers=None, **body):
    return process.request("POST", "/v1/sql", headers, json={"query": sql, **body})


def test_each_shape_of_body_lands_before_the_reply(server):
    bodies = [
        (b'{"id": 1}', None, 1),
        (b'[{"id": 2}, {"id": 3}]', None, 2),
        (b'{"id": 4}\n{"id": 5}\n', None, 2),
        (gzip.compress(b'{"id": 6}'), "gzip", 1),
    ]
    total = 0
    for body, encoding, count in bodies:
        reply = server.request("POST", "/v1/ingest/events", {"Content-Encoding": encoding}, data=body).json()
        total += count
        assert (reply["accepted"], reply["rejected"]) == (count, 0)
        seen = query(server, "select count(*) from ods.events", at=reply["snapshot"]).json()
        assert (seen["snapshot"], seen["rows"]) == (reply["snapshot"], [[total]])


def test_a_bad_record_is_set_aside_and_its_neighbours_land(server):
    reply = server.request("POST", "/v1/ingest/events", data='{"id": 1}\n{"id": "x"}\n{"id": 3}').json()
    assert (reply["accepted"], reply["rejected"]) == (2, 1)
    assert server.rows("select id from ods.events order by id") == [(1,), (3,)]
    assert server.rows("select source from system.dead_letters") == [("events",)]


def test_kills_during_ingest_lose_nothing_acknowledged_and_double_nothing(project):
    """The table has no key, so only the commit protocol and `Idempotency-Key` prevent doubles."""
    project.settings(SETTINGS, flush="200ms")
    project.model("dws.total", "select count(*) as events, count(distinct id) as ids from ods.events")
    rng, numbers, size = random.Random(7), itertools.count(), 20
    acknowledged, unanswered = set(), set()

    def post(process, batch):
        events = [{"id": batch * size + offset} for offset in range(size)]
        reply = process.request("POST", "/v1/ingest/events", {"Idempotency-Key": str(batch)}, json=events)
        assert reply.status_code == 200, reply.text
        acknowledged.add(batch)

    def post_until_killed(process, killed):
        while True:
            batch = next(numbers)
            try:
                post(process, batch)
            except requests.RequestException:
                assert killed.is_set()
                unanswered.add(batch)
                return

    def batch_sizes(process):
        return dict(process.rows(f"select id / {size}, count(*) from ods.events group by 1"))

    process = project.start()
    for _ in range(6):
        goal, killed = len(acknowledged) + rng.randint(5, 60), threading.Event()
        with ThreadPoolExecutor(6) as pool:
            posters = [pool.submit(post_until_killed, process, killed) for _ in range(6)]
            try:
                wait_for(lambda goal=goal: len(acknowledged) >= goal, "replies", interval=0.001)
            finally:
                killed.set()
                process.kill()
            for poster in posters:
                poster.result()

        process = project.start()
        stored = batch_sizes(process)
        assert acknowledged <= stored.keys() <= acknowledged | unanswered
        assert set(stored.values()) == {size}
        for batch in [*unanswered, *rng.sample(sorted(acknowledged), 3)]:
            post(process, batch)
        unanswered.clear()

    assert batch_sizes(process) == dict.fromkeys(acknowledged, size)
    total = len(acknowledged) * size
    wait_until_equal(lambda: process.rows("select * from dws.total"), [(total, total)])


def test_a_query_answers_as_json_csv_or_arrow(shared):
    sql = "select id, price from ods.events where id = $1"
    reply = query(shared, sql, params=[1])
    assert reply.json()["columns"] == [
        {"name": "id", "type": "bigint"},
        {"name": "price", "type": "decimal(20,2)"},
    ]
    assert json.loads(reply.text, parse_float=str)["rows"] == [[1, "123456789012345678.25"]]
    assert (
        query(shared, sql, {"Accept": "text/csv"}, params=[1]).text == "id,price\n1,123456789012345678.25\n"
    )
    stream = query(shared, sql, {"Accept": "application/vnd.apache.arrow.stream"}, params=[1]).content
    assert str(pa.ipc.open_stream(stream).read_all()["price"][0]) == "123456789012345678.25"


def test_a_parameter_stays_text(shared):
    text = "'; drop table ods.events; --"
    assert query(shared, "select $1", params=[text]).json()["rows"] == [[text]]


def test_a_large_result_is_whole_or_visibly_broken(shared):
    assert len(shared.rows("select * from generate_series(1, 200000)")) == 200000
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        query(shared, "select repeat('x', 100), 1 / (value - 90000) from generate_series(1, 90000)")


ROUTES = [
    ("POST", "/v1/ingest/salaries", ["for-posting", "for-reading"]),
    ("POST", "/v1/ingest/events", ["for-reading"]),
    ("POST", "/v1/sql", ["for-posting"]),
    ("POST", "/v1/command", ["for-posting", "for-reading"]),
    ("GET", "/v1/changes/ods.salaries", ["for-posting", "for-reading"]),
    ("GET", "/v1/openapi.yaml", []),
    ("GET", "/iceberg/v1/config", ["for-posting"]),
    ("GET", "/iceberg/v1/namespaces", ["for-posting"]),
    ("GET", "/iceberg/v1/namespaces/ods", ["for-posting"]),
    ("GET", "/iceberg/v1/namespaces/ods/tables", ["for-posting"]),
    ("GET", "/iceberg/v1/namespaces/ods/tables/salaries", ["for-posting"]),
    ("GET", "/v1/console/project", ["for-posting"]),
    ("GET", "/v1/console/tables", ["for-posting"]),
    ("GET", "/v1/console/history/ods.salaries", ["for-posting", "for-reading"]),
    ("GET", "/v1/console/history/ods.salaries/1", ["for-posting", "for-reading"]),
    ("GET", "/metrics", ["for-posting", "for-reading"]),
]


@pytest.mark.parametrize(("method", "path", "too_narrow"), ROUTES)
def test_a_route_refuses_a_missing_wrong_or_narrow_token(shared, method, path, too_narrow):
    for token, status in [(None, 401), ("wrong", 401), *((token, 403) for token in too_narrow)]:
        assert shared.request(method, path, bearer(token)).status_code == status, token


def test_a_limited_token_reads_only_its_tables(shared):
    reader = bearer("for-reading")
    assert query(shared, "select events from dws.total", reader).json()["rows"] == [[1]]
    for sql in [
        "select * from ods.salaries",
        "select (select max(amount) from ods.salaries) from dws.total",
        "explain analyze select * from ods.salaries",
        "describe ods.salaries",
        "select * from system.dead_letters",
        "select * from system.files",
    ]:
        assert query(shared, sql, reader).status_code == 400, sql
    assert "salaries" not in query(shared, "select * from information_schema.columns", reader).text
    [table] = shared.request("GET", "/v1/console/tables", reader).json()
    assert (table["name"], "detail" in table) == ("dws.total", False)


def test_a_query_can_neither_write_nor_touch_files(shared, tmp_path):
    source, target = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text("a\n1\n")
    for sql in [
        f"select * from '{source}'",
        f"create external table t stored as csv location '{source}'",
        f"copy (select 1) to '{target}'",
        f"explain analyze copy (select 1) to '{target}'",
        "create table dws.mine as select 1",
        "insert into ods.salaries (amount) values (1)",
        "set datafusion.execution.batch_size = 1",
    ]:
        assert query(shared, sql).status_code == 400, sql
    assert not target.exists()


@pytest.mark.parametrize(
    ("path", "headers", "body", "status"),
    [
        ("/v1/ingest/events", {}, b" " * 100_001, 413),
        ("/v1/ingest/events", {"Content-Encoding": "gzip"}, gzip.compress(b" " * 10_000_000), 413),
        ("/v1/ingest/events", {"Content-Encoding": "gzip"}, b"not gzip", 400),
        ("/v1/ingest/events", {"Content-Encoding": "br"}, b"{}", 415),
        ("/v1/ingest/nowhere", {}, b"{}", 404),
        ("/v1/sql", {}, b'{"qurey": "select 1"}', 400),
        ("/v1/sql", {}, b'{"query": "select 1", "params": ' + b"[" * 50_000, 400),
        ("/v1/sql", {}, json.dumps({"query": "select " + "(" * 50_000 + "1" + ")" * 50_000}), 400),
        ("/v1/sql", {}, json.dumps({"query": "select 1" + "+1" * 300_000}), 400),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_request_past_a_limit_is_refused_and_harms_nothing(shared, path, headers, body, status):
    reply = shared.request("POST", path, headers, data=body)
    assert reply.status_code == status, reply.text
    assert reply.json()["error"]
    assert shared.rows("select count(*) from ods.events") == [(1,)]


def test_a_slow_query_is_ended_and_ingest_goes_on(project):
    project.settings(SETTINGS, query_timeout="1s")
    process = project.start()
    assert query(process, "select sum(value % 7) from range(1000000000000)").status_code == 504
    assert process.post("events", [{"id": 1}])["accepted"] == 1
    assert project.value("select count(*) from ods.events") == 1


def test_a_body_that_stops_arriving_is_refused(shared):
    connection = http.client.HTTPConnection(shared.url.removeprefix("http://"))
    headers = {**bearer(shared.token), "Content-Length": "100"}
    connection.request("POST", "/v1/ingest/events", b'{"id": 2}', headers)
    assert connection.getresponse().status == 408
    assert shared.rows("select count(*) from ods.events") == [(1,)]


def test_a_generated_token_is_private_and_stays_out_of_the_log(project):
    project.settings(SETTINGS)
    project.env["LAKEFEED_TOKEN"] = ""
    process = project.start()
    file = project.path / ".lakefeed/token"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert query(process, "select 1").status_code == 401
    process.token = file.read_text()
    assert process.rows("select 1") == [(1,)]
    assert process.token not in process.log
