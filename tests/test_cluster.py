"""TPC-H on a scheduler and two executors, over a bucket whose tables have deletes, renamed columns
and a tail. A process without `cluster` reads the same lake, and gives the answers to compare with."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from pyarrow import fs

import tpch_workload as tpch
from against_duckdb import assert_same_rows, columns, send_changes, wait_until_current
from harness import Project, wait_for, wait_until_equal
from harness.readers import duckdb_connection
from servers.cluster import Cluster, tasks_of
from servers.s3 import ACCESS_KEY, SECRET_KEY, Bucket, Proxy, Relay

IN_POSTGRES = ["nation", "supplier"]
LINES = """
    select o_orderkey, l_linenumber, o_orderdate, n_name, l_extendedprice * (1 - l_discount) as revenue
    from ods.lineitem join ods.orders on l_orderkey = o_orderkey
    join ods.supplier on l_suppkey = s_suppkey join ods.nation on s_nationkey = n_nationkey
    where o_orderdate >= date '1998-01-01'"""
REVENUE = """
    select l_suppkey, n_name, sum(l_extendedprice) as total, avg(l_quantity) as quantity
    from ods.lineitem join ods.supplier on l_suppkey = s_suppkey join ods.nation on s_nationkey = n_nationkey
    group by 1, 2"""
SHIPPED = """
    select l_shipdate, l_shipmode, sum(l_quantity) as quantity from ods.lineitem
    where l_shipdate >= cast({} as date) and l_shipdate < cast({} as date) group by 1, 2"""
BACKFILL = ["backfill", "dws.shipped", "--from", "1995-03-01", "--to", "1995-05-01", "--yes"]


class Trap(Proxy):
    """Passes on one executor's requests, but never answers from its first of one method on."""

    def __init__(self, upstream_port, method):
        super().__init__(upstream_port)
        self.caught = []

        def catch(relay):
            self.caught.append(unquote(relay.path).lstrip("/"))
            self.faults = {"stall": 1}
            relay.relay()

        self.RequestHandlerClass = type("Catching", (Relay,), {f"do_{method}": catch})


def serving(proxy):
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    return proxy


@pytest.fixture(scope="module")
def shop(tmp_path_factory, minio_port, postgres_server):
    folder = tmp_path_factory.mktemp("cluster")
    with (
        Project(folder / "project") as project,
        Project(folder / "alone") as alone,
        Proxy(minio_port) as proxy,
    ):
        bucket, db = Bucket(serving(proxy)), duckdb_connection("tpch")
        for each in [project, alone]:
            bucket.hold_lake_of(each)
            each.env["AWS_TIMEOUT"] = "60s"
        cluster = Cluster(project)
        cluster.start()
        writer = load(project, db, postgres_server.create_database())
        keys = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY, "region": "us-east-1"}
        objects = fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{minio_port}", **keys)
        yield SimpleNamespace(
            project=project,
            db=db,
            cluster=cluster,
            writer=writer,
            local=alone.start("run", "--read-only"),
            minio_port=minio_port,
            exists=lambda path: objects.get_file_info(path).is_file,
        )
        proxy.shutdown()
    for process in project.processes:
        print(process.log[-5000:])


def load(project, db, postgres):
    db.execute("call dbgen(sf = 0.012)")
    # At this scale some keys repeat.
    db.execute(
        "create or replace table partsupp as select distinct on (ps_partkey, ps_suppkey) * from partsupp"
    )
    posted = [table for table in tpch.KEYS if table not in IN_POSTGRES]
    sources = {
        table: {"type": "http", "format": "debezium", "key": tpch.KEYS[table], "columns": columns(db, table)}
        for table in posted
    }
    for table in IN_POSTGRES:
        listed = ", ".join(f"old_{name} {kind}" for name, kind in columns(db, table).items())
        postgres.execute(f"create table {table} ({listed}, primary key (old_{tpch.KEYS[table][0]}))")
        with postgres.connect() as session, session.cursor().copy(f"copy {table} from stdin") as copy:
            for row in db.table(table).fetchall():
                copy.write_row(row)
    sources["shop"] = {"type": "postgres", "url": postgres.url, "tables": IN_POSTGRES}
    project.settings(sources=sources, flush="1h", upkeep={"file_size": "1MB"})
    writer = project.start()
    for table in posted:
        send_changes(writer, db, table, "c", f"from {table}")
    wait_until_equal(lambda: writer.rows("select count(*) from ods.supplier, ods.nation"), [(120 * 25,)])
    project.run("flush")

    # The files of these tables keep the old names.
    for table in IN_POSTGRES:
        for name in columns(db, table):
            postgres.execute(f"alter table {table} rename column old_{name} to {name}")
    edits = """
        update supplier set s_acctbal = 1 where s_suppkey < 9;
        update nation set n_comment = 'x' where n_nationkey = 3"""
    postgres.execute(edits)
    db.execute(edits)
    edited = "select count(*) from ods.supplier, ods.nation where s_acctbal = 1 and n_comment = 'x'"
    wait_until_equal(lambda: writer.rows(edited), [(8,)])
    change(writer, db, 1)
    project.run("flush")
    change(writer, db, 2)
    return writer


def change(writer, db, number):
    """Updates 3% and deletes 1% of the larger tables."""
    for table in ["part", "customer", "orders", "lineitem"]:
        share = f"hash({', '.join(tpch.KEYS[table])}, {number}) % 100"
        db.execute(f"create or replace table changed as {tpch.changed_rows(db, table, f'{share} < 3')}")
        send_changes(writer, db, table, "u", "from changed")
        tpch.upsert(db, table, "changed")
        send_changes(writer, db, table, "d", f"from {table} where {share} = 99")
        db.execute(f"delete from {table} where {share} = 99")


def build(shop, name, sql):
    shop.project.model(name, sql)
    shop.project.run("apply")


def wait_for_models(shop):
    wait_until_current(shop.writer, len(list(shop.project.path.glob("models/*/*.sql"))))


def assert_equals_locally(shop, table, query):
    expected = shop.local.rows(query)
    assert expected
    assert Counter(shop.local.rows(f"select * from {table}")) == Counter(expected)


def assert_ran(shop, purpose, before):
    assert shop.cluster.tasks()[purpose] > before[purpose], f"no executor worked on {purpose}"


def test_the_tpch_queries_equal_the_local_answers_and_duckdb(shop):
    stored = shop.local.rows("select sum(rows) from system.files where table_name = 'ods.lineitem'")
    assert stored[0][0] > shop.db.sql("select count(*) from lineitem").fetchone()[0], "no row is dead"
    for name, query in tpch.queries(shop.db).items():
        sql, before = tpch.over_source_tables(query), shop.cluster.tasks()
        rows = shop.writer.rows(sql)
        assert_ran(shop, "a query", before)
        assert Counter(rows) == Counter(shop.local.rows(sql)), name
        assert_same_rows(name, rows, shop.db.sql(query).fetchall())
    assert all(tasks_of(executor)["a query"] > 0 for executor in shop.cluster.executors)


def test_executors_build_a_model_and_a_rebuild_changes_only_what_differs(shop):
    build(shop, "dwd.lines", LINES)
    assert shop.cluster.tasks()["the build of dwd.lines"] > 0
    assert_equals_locally(shop, "dwd.lines", LINES)

    before = shop.cluster.tasks()
    change(shop.writer, shop.db, 3)
    wait_for_models(shop)
    assert_equals_locally(shop, "dwd.lines", LINES)
    assert shop.cluster.tasks()["the build of dwd.lines"] == before["the build of dwd.lines"]

    shop.project.run("tag", "built")
    shop.project.run("rebuild", "dwd.lines", "--yes")
    assert_ran(shop, "the build of dwd.lines", before)
    assert shop.project.report("diff", "dwd.lines", "built") == []

    # Some rows stay, some go and some are new.
    moved = LINES.replace("date '1998-01-01'", "date '1997-10-01' and o_orderdate < date '1998-04-01'")
    build(shop, "dwd.lines", moved)
    assert_equals_locally(shop, "dwd.lines", moved)


def kill_an_executor_during(shop, method, work, expire=True):
    """Does the work on a lone executor, which is killed as it waits for its first `method` request.
    Gives the result, and the object that the request was for."""
    cluster = shop.cluster
    for executor in cluster.executors:
        executor.kill()
    # A new scheduler has forgotten them, which spares the wait until they are missed.
    cluster.scheduler.kill()
    cluster.start_scheduler()
    with serving(Trap(shop.minio_port, method)) as trap, ThreadPoolExecutor(1) as pool:
        victim = cluster.start_executor(env={"AWS_ENDPOINT_URL": trap.url})
        result = pool.submit(work)
        path = wait_for(lambda: trap.caught or (result.done() and [result.result()]), "the executor")[0]
        wait_for(lambda: shop.exists(path), path)
        # What it finishes beside the victim must not count twice.
        survivor = cluster.start_executor()
        wait_for(lambda: tasks_of(survivor), "a task on the other executor")
        # No file that the work has written so far may be taken for an orphan.
        if expire:
            shop.project.run("expire")
            assert shop.exists(path)
        assert not result.done()
        victim.kill()
        outcome = result.result()
        trap.shutdown()
    return outcome, path


def assert_is_cleaned_up(shop, orphan):
    assert not any(orphan.endswith(path) for (path,) in shop.local.rows("select path from system.files"))
    wait_for(lambda: shop.project.run("expire") and not shop.exists(orphan), "the orphan to go")


def test_a_query_outlasts_an_executor(shop):
    # Neither side of the union waits for the other, so each executor gets a task.
    query = f"{REVENUE} union all {REVENUE}"
    rows, _ = kill_an_executor_during(shop, "GET", lambda: shop.writer.rows(query))
    assert Counter(rows) == Counter(shop.local.rows(query))


def test_a_rebuild_outlasts_an_executor(shop):
    build(shop, "dws.revenue", REVENUE)
    _, orphan = kill_an_executor_during(
        shop, "PUT", lambda: shop.project.run("rebuild", "dws.revenue", "--yes")
    )
    assert_equals_locally(shop, "dws.revenue", REVENUE)
    assert_is_cleaned_up(shop, orphan)
    change(shop.writer, shop.db, 4)
    wait_for_models(shop)
    assert_equals_locally(shop, "dws.revenue", REVENUE)


def test_a_backfill_equals_the_local_answer_and_outlasts_an_executor(shop):
    build(shop, "dws.shipped", "/*---\ninterval: month\n---*/" + SHIPPED.format("$start", "$end"))
    both_months = SHIPPED.format("'1995-03-01'", "'1995-05-01'")
    before = shop.cluster.tasks()
    shop.project.run(*BACKFILL)
    assert_ran(shop, "a query", before)
    assert_equals_locally(shop, "dws.shipped", both_months)

    earlier = shop.local.rows("select * from dws.shipped")
    change(shop.writer, shop.db, 5)
    wait_for_models(shop)
    kill_an_executor_during(shop, "GET", lambda: shop.project.run(*BACKFILL))
    assert_equals_locally(shop, "dws.shipped", both_months)
    assert Counter(shop.local.rows("select * from dws.shipped")) != Counter(earlier)


def test_a_compaction_keeps_every_row_and_outlasts_an_executor(shop):
    def compact(table):
        every_row = f"select * exclude (_ingested_at) from ods.{table}"
        rows, before = Counter(shop.local.rows(every_row)), shop.cluster.tasks()
        assert shop.project.report("compact", f"ods.{table}")
        assert_ran(shop, f"the compaction of ods.{table}", before)
        assert Counter(shop.local.rows(every_row)) == rows
        stored = shop.local.rows(f"select sum(rows) from system.files where table_name = 'ods.{table}'")
        assert stored == [(rows.total(),)]

    compact("supplier")
    compact("orders")
    # Expiry would wait for the compaction.
    _, orphan = kill_an_executor_during(shop, "PUT", lambda: compact("lineitem"), expire=False)
    assert_is_cleaned_up(shop, orphan)
    shop.project.run("verify", "ods.lineitem", "ods.orders", "ods.supplier")
