"""The lake's tables in a real Iceberg REST catalog and in real Hive Metastores."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pyarrow as pa
import pytest
import requests
from pyiceberg.catalog.rest import RestCatalog

from harness import free_port, wait_until_equal
from harness.agreement import assert_same_rows
from harness.changes import delete, insert, update
from servers.spark import to_arrow

NUMBERS = itertools.count()


@pytest.fixture
def database():
    return f"sales_{next(NUMBERS)}"


def use(project, kind, url, database, **sink):
    source = {"type": "files", "path": "data/*.jsonl", "format": "debezium", "key": "id"}
    project.settings(
        sources={"sales": source | {"partition_by": ["bucket(2, id)"]}},
        sinks={"outside": {"type": kind, "url": url, "tables": ["*"], "database": database, **sink}},
    )


def load(project, records, status=0):
    project.write_jsonl(f"data/{next(NUMBERS):05}.jsonl", records)
    return project.run_once(status)


def assert_equals_table(theirs, project, table):
    ours = project.sql(f"select * from {table}", exact=True)
    assert theirs.column_names == list(ours[0])
    assert_same_rows(theirs.to_pylist(), ours, theirs.schema, table)


def newest_metadata(project, table):
    folder = project.table_path(table).resolve() / "metadata"
    return f"file://{folder}/v{(folder / 'version-hint.text').read_text()}.metadata.json"


def follow_schema_changes(project, read):
    """`read` takes the name of an entry."""
    project.model("dwd.copy", "select id, shop, id * 2 as twice from ods.sales")
    load(project, [insert(id=id, shop="north") for id in range(10)])
    assert_equals_table(read("sales"), project, "ods.sales")
    assert_equals_table(read("copy"), project, "dwd.copy")

    # The source gains columns. The model loses one from its middle, and another changes its type.
    project.model("dwd.copy", "select cast(id as varchar) as id, id * 2 as twice from ods.sales")
    load(project, [update(id=1, shop="south", price=1.5, tags=["a"], place={"floor": 2}), delete(id=2)])
    assert "price" in read("sales").column_names
    assert_equals_table(read("sales"), project, "ods.sales")
    assert_equals_table(read("copy"), project, "dwd.copy")


def drop_model(project, table):
    (project.path / f"models/{table.replace('.', '/')}.sql").unlink()
    project.run_once(status=None)
    project.run("drop", table, "--yes")
    project.run_once(status=None)


def test_a_rest_catalog_follows_rows_columns_and_drops(project, rest_catalog, database):
    use(project, "iceberg_rest", rest_catalog.url, database)
    catalog = RestCatalog("outside", uri=rest_catalog.url)
    follow_schema_changes(project, lambda name: catalog.load_table((database, name)).scan().to_arrow())
    assert catalog.load_table((database, "sales")).metadata_location == newest_metadata(project, "ods.sales")
    # Moving the entry deleted nothing, not even the version that it left.
    assert (project.table_path("ods.sales") / "metadata/v1.metadata.json").exists()
    project.run("verify")

    drop_model(project, "dwd.copy")
    assert catalog.list_tables(database) == [(database, "sales")]


def test_a_table_of_the_same_name_in_a_rest_catalog_is_left_alone(project, rest_catalog, database):
    catalog = RestCatalog("outside", uri=rest_catalog.url)
    catalog.create_namespace(database)
    theirs = catalog.create_table((database, "copy"), pa.schema({"x": pa.int64()}))
    use(project, "iceberg_rest", rest_catalog.url, database)
    project.model("dwd.copy", "select id from ods.sales")
    done = load(project, [insert(id=1)], status=None)
    assert f"already has a table {database}.copy" in done.stderr
    assert catalog.load_table((database, "sales")).scan().to_arrow().num_rows == 1

    drop_model(project, "dwd.copy")
    assert catalog.load_table((database, "copy")).metadata_location == theirs.metadata_location


def test_a_rest_catalog_catches_up_after_an_outage_that_outlasts_history(project, rest_catalog, database):
    def rows():
        entry = requests.get(f"{rest_catalog.url}/v1/namespaces/{database}/tables/sales", timeout=60)
        assert entry.ok
        return entry.json()["metadata"]["snapshots"][0]["summary"]["total-records"]

    use(project, "iceberg_rest", rest_catalog.url, database)
    project.settings(flush="200ms")
    load(project, [insert(id=1)])
    registered = project.table_path("ods.sales") / newest_metadata(project, "ods.sales").split("sales/")[-1]
    rest_catalog.stop()
    try:
        project.write_jsonl("data/later.jsonl", [insert(id=2)])
        project.start()
        project.wait_for_rows("select count(*) from ods.sales", [(2,)])
        project.run("flush")
        # As expiry would.
        registered.unlink()
    finally:
        rest_catalog.start()
    wait_until_equal(rows, "2")


class Gate(BaseHTTPRequestHandler):
    """What hosted catalogs add to the reference server: tokens, a prefix and overwriting."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls.append((self.command, self.path))
        status, reply = self.route(body)
        content = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def route(self, body):
        if self.path == "/api/v1/oauth/tokens":
            is_known = parse_qs(body.decode())["client_secret"] == ["s3cret&="]
            return (200, {"access_token": "granted"}) if is_known else (401, {"error": body.decode()})
        if self.headers["Authorization"] != "Bearer granted":
            return 401, {"error": {"message": "who are you"}}
        if self.path == "/api/v1/config?warehouse=main":
            return 200, {"defaults": {}, "overrides": {"prefix": "houses/main"}}
        url = f"{self.server.upstream}/v1/{self.path.removeprefix('/api/v1/houses/main/')}"
        if body and (request := json.loads(body)).get("overwrite"):
            requests.delete(url.replace("/register", f"/tables/{request['name']}"), timeout=60)
        reply = requests.request(self.command, url, data=body, timeout=60)
        return reply.status_code, reply.json() if reply.content else {}

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


def test_tokens_a_prefix_and_overwriting_in_one_call(project, rest_catalog, database):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as gate:
        gate.upstream, gate.calls = rest_catalog.url, []
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        place = ["iceberg_rest", f"http://127.0.0.1:{gate.server_port}/api/", database]
        for login, message in [
            ({"token": "wrong-secret"}, "401 Unauthorized who are you"),
            ({"oauth": {"client_id": "me", "client_secret": "wrong-secret"}}, "gave no token"),
        ]:
            use(project, *place, warehouse="main", **login)
            done = project.run("check", status=1)
            assert message in done.stdout + done.stderr
            assert "wrong-secret" not in done.stdout + done.stderr
        logins = [{"token": "granted"}, {"oauth": {"client_id": "me", "client_secret": "s3cret&="}}]
        for id, login in enumerate(logins):
            use(project, *place, warehouse="main", **login)
            load(project, [insert(id=id)])
        gate.shutdown()
    assert "DELETE" not in dict(gate.calls)
    table = RestCatalog("outside", uri=rest_catalog.url).load_table((database, "sales"))
    assert_equals_table(table.scan().to_arrow(), project, "ods.sales")


def test_a_metastore_that_cannot_be_reached(project):
    use(project, "hive", "metastore:9083", "sales")
    assert "write it as thrift://host:9083" in project.run("check", status=2).stderr
    use(project, "hive", f"thrift://127.0.0.1:{free_port()}", "sales")
    done = project.run("check", status=1)
    assert "cannot reach the metastore at 127.0.0.1" in done.stdout + done.stderr


def spark_catalog(spark, metastore, name):
    prefix = f"spark.sql.catalog.{name}"
    spark.conf.set(prefix, "org.apache.iceberg.spark.SparkCatalog")
    for key, value in {"type": "hive", "uri": metastore.url, "cache-enabled": "false"}.items():
        spark.conf.set(f"{prefix}.{key}", value)


def hive_client(metastore):
    from pyiceberg.catalog.hive import _HiveClient

    return _HiveClient(metastore.url)


@pytest.mark.slow
@pytest.mark.parametrize("metastore", ["2.3"], indirect=True)
def test_spark_reads_through_a_metastore_before_and_after_a_schema_change(
    project, metastore, spark, database
):
    use(project, "hive", metastore.url, database)
    spark_catalog(spark, metastore, "hive")
    follow_schema_changes(project, lambda name: to_arrow(spark.table(f"hive.{database}.{name}")))

    with pytest.raises(Exception, match="GC is disabled"):
        spark.sql(f"drop table hive.{database}.sales purge")
    spark.sql(f"drop table hive.{database}.sales")
    project.run("verify")
    project.run_once()
    assert_equals_table(to_arrow(spark.table(f"hive.{database}.sales")), project, "ods.sales")


@pytest.mark.slow
def test_a_metastore_follows_columns_and_keeps_what_others_own(project, metastore, database):
    from hive_metastore.ttypes import GetTableRequest
    from pyiceberg.table import StaticTable

    def entry(name):
        return client.get_table_req(GetTableRequest(dbName=database, tblName=name)).table

    def read(name):
        rows = StaticTable.from_metadata(entry(name).parameters["metadata_location"]).scan().to_arrow()
        assert [column.name for column in entry(name).sd.cols] == rows.column_names
        return rows

    use(project, "hive", metastore.url, database)
    with hive_client(metastore) as client:
        follow_schema_changes(project, read)
        types = {column.name: column.type for column in entry("sales").sd.cols}
        assert (types["id"], types["_ingested_at"]) == ("bigint", "timestamp")

        annotated = entry("sales")
        annotated.parameters["team"], annotated.sd.cols[0].comment = "finance", "the key"
        client.alter_table(database, "sales", annotated)
        load(project, [insert(id=99)])
        assert entry("sales").parameters["metadata_location"] == newest_metadata(project, "ods.sales")
        assert (entry("sales").parameters["team"], entry("sales").sd.cols[0].comment) == (
            "finance",
            "the key",
        )

        # The metastore is asked outright to delete the files.
        client.drop_table(database, "sales", True)
        project.run("verify")

        theirs = entry("copy")
        theirs.tableName, theirs.parameters, theirs.id = "taken", {"EXTERNAL": "TRUE"}, None
        theirs.sd.location = f"file://{project.path}/theirs"
        client.create_table(theirs)
        theirs = entry("taken")
        project.model("dwd.taken", "select id from ods.sales")
        assert f"already has a table {database}.taken" in project.run_once(status=None).stderr
        drop_model(project, "dwd.taken")
        drop_model(project, "dwd.copy")
        assert sorted(client.get_all_tables(database)) == ["sales", "taken"]
        assert entry("taken") == theirs
