"""SQL means the same on executors. A process without `cluster` gives the answers to compare with."""

import io
import re
from collections import Counter
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from against_duckdb import send, wait_until_current
from harness import Project
from harness.readers import duckdb_connection
from servers.cluster import Cluster

# Enough for a scan to have two partitions.
ROWS = 70_000
EVENTS = """
    select i as id, nullif((i * 7919 + {0}) % 53, 7) as kind, 'u' || (i * 31 % 997) as name,
        case when i % 9001 = {0} then 'nan'::double else (i * 6151 % 9973 - 5000 + {0}) / 7e0 end as score,
        (i * 37 % 1000 / 4)::decimal(10,2) as price, [i % 3, i % 5] as tags, {{'a': i % 4}} as detail,
        timestamp '2026-03-27' + interval (i * 5) second as seen,
        (timestamp '2026-03-27' + interval (i * 5) second)::timestamptz as sent,
        '{{"n": ' || i % 11 || '}}' as body
    from range({1}) t(i)"""
TOP = "(select id, kind, price from ods.events order by price desc, id limit 40)"

QUERIES = {
    "exact sums": """
        select kind, sum(score), avg(price), sum(distinct price) from ods.events where id % 9001 > 9
        group by 1""",
    "dates in the zone": """
        select cast(sent as date), date_trunc('day', sent), count(*) from ods.events group by 1, 2""",
    "wall clocks": """
        select max(cast(sent as timestamp)), max(cast(seen as timestamptz)), max(date_part('hour',
        sent)), max(to_char(sent, 'YYYY-MM-DD HH24:MI')) from ods.events where id < 9000""",
    "our functions": """
        select tumble(sent, interval '6 hours'), max(body ->> 'n'), max(date_add(cast(seen as date), 2))
        from ods.events group by 1""",
    "nested values": """
        select tag, detail.a, count(*) from (select unnest(tags) as tag, detail from ods.events) group
        by 1, 2""",
    "computed join keys": """
        select count(*), sum(a.id - b.id) from ods.events a join ods.events b on a.id + 3 = b.id * 2""",
    "outer join of a small side": """
        select k.kind, count(e.id) from ods.kinds k left join ods.events e using (kind) group by 1""",
    "full join": """
        select count(*), count(e.id), count(k.label) from ods.kinds k full join ods.events e on k.kind =
        e.kind""",
    "unequal outer join": """
        select k.kind, count(e.id) from ods.kinds k left join (select id from ods.events where id % 9 =
        0) e on e.id < k.kind - 55 group by 1""",
    "not in": """
        select count(*) from ods.events where kind not in (select kind from ods.kinds where kind > 50)""",
    "not in with a null": """
        select count(*) from ods.kinds where kind not in (select kind from ods.events where id > 9)""",
    "not exists": """
        select kind from ods.kinds k where not exists (select 1 from ods.events e where e.kind = k.kind)""",
    "scalar subqueries": """select count(*), (select label from ods.kinds where kind = 99) from ods.events
        where price > (select avg(price) from ods.events where kind > (select min(kind) from ods.kinds))""",
    "cross join": """
        select count(*), sum(a.kind * b.id) from ods.kinds a, (select id from ods.events where id % 5000
        = 0) b""",
    "groups of a limit": f"select kind, count(*), sum(id) from {TOP} group by 1",
    "join of a limit": f"select count(*), sum(e.id) from {TOP} t join ods.events e using (kind)",
    "limit without order": """
        select count(*) from (select id from ods.events where price > 1 limit 50000) t join ods.events
        using (id)""",
    "union": f"""
        select kind, count(*) from (select kind from ods.events union all select kind from {TOP} union
        all select 1) group by 1""",
    "set operations": """
        select kind from ods.kinds except select kind from ods.events union select id from ods.events
        where id < 3""",
    "windows": """
        select kind, sum(place * id), sum(running) from (select id, kind, rank() over (partition by kind
        order by price) as place, sum(price) over (order by id rows 2 preceding) as running from
        ods.events) group by 1""",
    "ordered aggregates": """
        select kind, first_value(name order by id), last_value(name order by id desc), median(price)
        from ods.events group by 1""",
    "lists in order": """
        select kind, array_agg(id order by id desc), string_agg(name, '' order by id desc) from
        ods.events where id % 500 = 0 group by 1""",
    "rollup": """
        select kind, id % 2, count(distinct name), count(*) filter (where price > 9) from ods.events
        group by rollup (kind, id % 2)""",
    "no rows": "select count(*), max(id) from ods.events where price * 2 = -1",
    "recursion": """
        with recursive up as (select 1 as n union all select n + 1 from up where n < 4) select n, total
        from up join (select kind, sum(id) as total from ods.events group by 1) on kind = n""",
    "a past snapshot": "select kind, sum(id) from ods.events for system_time as of 'first' group by 1",
}
SORTED = [
    "select id, name from ods.events where kind < 9 order by name desc, id",
    "select id from ods.events order by price, id desc limit 20 offset 30000",
    "select name, max(id) from ods.events group by 1 order by 2 desc limit 7",
]
MODELS = {
    "sums": """
        select kind, count(*) as n, sum(score) as score, avg(price) as price, sum(id) filter (where id %
        2 = 0) as ids, min(score) as least, max(score) as most, max(name) as name from ods.events group
        by 1""",
    "distinct": """
        select count(distinct name) as names, sum(distinct price) as prices, avg(distinct price) as mean
        from ods.events""",
    "days": """
        select cast(sent as date) as day, median(price) as price from ods.events where id % 7 = 0 group
        by 1""",
    "ties": "select name, kind from ods.events order by kind limit 25 offset 5",
    "latest": """
        select name, id from (select *, row_number() over (partition by name order by kind) as n from
        ods.events) where n <= 2""",
    "running": """
        select id, lag(price) over (partition by kind % 5 order by name) as before from ods.events where
        id % 11 = 0""",
    "joined": """
        select e.tags, e.detail, k.label from ods.events e left join ods.kinds k on e.kind + 1 = k.kind
        where e.id % 13 = 0""",
    "full": "select * from (select kind, count(*) as n from ods.events group by 1) where n > random() - 1",
}


def post(process, source, query):
    body = io.BytesIO()
    pq.write_table(duckdb_connection().sql(query).to_arrow_table(), body)
    send(process, source, body.getvalue())


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster-sql")
    with Project(folder / "project") as project, Project(folder / "alone") as alone:
        source = {"type": "http", "format": "parquet"}
        project.settings(sources={"events": source | {"key": "id"}, "kinds": source | {"key": "kind"}})
        for each in [project, alone]:
            each.settings(lake=str(folder / "lake"), timezone="Europe/Berlin", flush="1h")
        project.settings(tokens=[{"token": "only-kinds", "read": "ods.kinds"}])
        project.env["LAKEFEED_LOG"] = "error,lakefeed=info,lakefeed_cluster=debug"
        cluster = Cluster(project)
        cluster.start()
        writer = project.start()
        post(writer, "kinds", "select i as kind, 'k' || i as label from range(3, 60) t(i)")
        for rows in [f"0, {ROWS // 2}", f"{ROWS // 2}, {ROWS}"]:
            post(writer, "events", EVENTS.format(0, rows))
            project.run("flush")
        project.run("tag", "first")
        post(writer, "events", EVENTS.format(1, f"0, {ROWS + 500}, 37"))
        local = alone.start("run", "--read-only")
        yield SimpleNamespace(project=project, cluster=cluster, writer=writer, local=local)
    print(writer.log)


def on_cluster(both, query):
    before = both.cluster.tasks()["a query"]
    rows = both.writer.rows(query)
    assert both.cluster.tasks()["a query"] > before, both.writer.log[-2000:]
    return rows


def multiset(rows):
    return Counter(map(repr, rows))


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_gives_the_local_answer(both, name):
    assert multiset(on_cluster(both, QUERIES[name])) == multiset(both.local.rows(QUERIES[name]))


def test_rows_come_back_in_order(both):
    for query in SORTED:
        assert on_cluster(both, query) == both.local.rows(query)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        (f"select max(id * 9223372036854775807) from ods.events where id = {ROWS - 1}", "verflow"),
        ("select sum(id + 9000000000000000000) from ods.events", "a sum does not fit"),
        ("select max(score / (id - 4)) from ods.events", "ivide by zero"),
        (
            "select max(id) from ods.events where id = (select id from ods.events where id < 2)",
            "more than one row",
        ),
    ],
)
def test_a_failing_expression_gives_the_local_error(both, query, cause):
    remote, local = (
        each.request("POST", "/v1/sql", json={"query": query}) for each in [both.writer, both.local]
    )
    assert cause in local.text
    assert (remote.status_code, remote.text) == (local.status_code, local.text)


def test_a_token_reads_only_its_tables(both):
    def ask(query):
        return both.writer.request(
            "POST", "/v1/sql", {"Authorization": "Bearer only-kinds"}, json={"query": query}
        )

    before = both.cluster.tasks()["a query"]
    refused = ask("select max(label) from ods.kinds where kind in (select kind from ods.events)")
    assert refused.status_code == 400
    assert "no table ods.events" in refused.text
    assert both.cluster.tasks()["a query"] == before
    assert ask("select max(kind) from ods.kinds").json()["rows"] == [[59]]
    assert both.cluster.tasks()["a query"] > before


def test_models_that_executors_built_follow_later_changes(both):
    for name, query in MODELS.items():
        both.project.model(
            f"m.{name}", ("/*---\nschedule: 0 0 1 1 *\n---*/" if name == "full" else "") + query
        )
    both.project.run("apply")
    built = " ".join(both.cluster.tasks())
    assert [name for name in MODELS if not re.search(f"m[.-]{name}", built)] == [], both.writer.log[-3000:]
    assert "is built here" not in both.writer.log

    # The same models, built and kept without a cluster from the same changes.
    with Project(both.project.path.with_name("twin")) as twin:
        twin.copy_from(both.project.path)
        twin.settings(lake="lake", cluster=None)
        process = twin.start()
        post(process, "kinds", "select i as kind, 'k' || i as label from range(3, 60) t(i)")
        post(process, "events", EVENTS.format(0, ROWS))
        post(process, "events", EVENTS.format(1, f"0, {ROWS + 500}, 37"))
        twin.run("rebuild", "m.full", "--yes")
        for change in [None, EVENTS.format(2, f"0, {ROWS}, 9001"), EVENTS.format(3, f"0, {ROWS}, 53")]:
            for each in [both.writer, process]:
                if change:
                    post(each, "events", change)
                wait_until_current(each, len(MODELS))
            for name in MODELS:
                stored = both.local.rows(f"select * from m.{name}")
                assert stored
                assert multiset(stored) == multiset(process.rows(f"select * from m.{name}")), name
