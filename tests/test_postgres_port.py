"""The Postgres port, through psql, psycopg and the JDBC driver."""

import subprocess
import threading
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import psycopg
import pytest
import requests

from harness import REPOSITORY, Project, conda_package, free_port, maven_jars, wait_until_equal

SETTINGS = """
    sources:
      items: {type: http, key: [id], columns: {id: bigint, name: varchar, price: "decimal(12,2)", day: date}}
      ticks: {type: http, columns: {n: bigint}}
    tokens:
      - {token: for-posting, ingest: [items]}
      - {token: for-reading, read: ["dws.*"]}
"""
ITEMS = [
    {"id": 1, "name": "it's", "price": 12.5, "day": "2026-03-01"},
    {"id": 2, "name": "tea", "price": -0.05, "day": "2026-03-02"},
]


class Server:
    def __init__(self, project, **settings):
        self.port, self.http_port = free_port(), free_port()
        listen = {"http": f"127.0.0.1:{self.http_port}", "postgres": f"127.0.0.1:{self.port}"}
        project.settings(SETTINGS, listen=listen, **settings)
        project.model("dws.total", "select count(*) as items, max(price) as dearest from ods.items")
        self.process = project.start(wait=False)
        self.token = self.process.token

    def url(self, token=None):
        return f"postgresql://lakefeed:{token or self.token}@127.0.0.1:{self.port}/lakefeed"

    def connect(self, token=None, autocommit=True, **options):
        return psycopg.connect(self.url(token), autocommit=autocommit, **options)

    def psql(self, command, token=None):
        psql = conda_package("postgresql=18") / "bin/psql"
        done = subprocess.run([psql, "-XAt", "-c", command, self.url(token)], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.splitlines()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("postgres-port") / "project") as project:
        server = Server(project)
        server.process.wait_until_ready()
        server.process.post("items", ITEMS)
        wait_until_equal(lambda: server.process.rows("select items from dws.total"), [(2,)])
        yield server


VALUES = {
    "true": True,
    "cast(-7 as smallint)": -7,
    "cast(2147483647 as int)": 2147483647,
    "-9223372036854775807": -9223372036854775807,
    "row_number() over ()": 1,
    "cast(1.5 as real)": 1.5,
    "cast('1e300' as double)": 1e300,
    "cast('-Infinity' as double)": float("-inf"),
    "cast('-12345678901234567890.00001' as decimal(38,5))": Decimal("-12345678901234567890.00001"),
    "cast(0 as decimal(5,2))": Decimal("0.00"),
    "'größe'": "größe",
    "decode('00ff', 'hex')": b"\x00\xff",
    "date '1969-12-31'": date(1969, 12, 31),
    "time '23:59:59.5'": time(23, 59, 59, 500000),
    "timestamp '2026-03-01 10:00:00.123456'": datetime(2026, 3, 1, 10, 0, 0, 123456),
    "cast('2026-03-01T10:00:00+02:00' as timestamptz)": datetime(2026, 3, 1, 8, tzinfo=UTC),
    "interval '2 days 90 minutes'": timedelta(days=2, minutes=90),
    "['a,\"b', '', 'null', null]": ['a,"b', "", "null", None],
    "[1, null]": [1, None],
    "named_struct('a', [[1]])": {"a": [[1]]},
    "cast(null as int)": None,
}


@pytest.mark.parametrize("binary", [False, True])
def test_every_type_arrives_exactly(server, binary):
    columns = ", ".join(f"{sql} as c{number}" for number, sql in enumerate(VALUES))
    with server.connect() as connection:
        assert connection.execute(f"select {columns}", binary=binary).fetchone() == tuple(VALUES.values())


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
def test_parameters_keep_their_type_and_value(server, placeholder):
    values = [value for value in VALUES.values() if not isinstance(value, bytes | list | dict)]
    with server.connect() as connection:
        for value in [*values, "'; drop table ods.items; -- $1"]:
            assert connection.execute(f"select {placeholder}", [value]).fetchone() == (value,)
        query = f"select id from ods.items where day >= {placeholder} order by id limit {placeholder}"
        for day, found in [(date(2026, 3, 1), 1), ("2026-03-02", 2)]:
            assert connection.execute(query, [day, 1], prepare=True).fetchall() == [(found,)]


def test_a_transaction_sees_one_snapshot(server):
    with server.connect(autocommit=False) as connection:
        [before] = connection.execute("select count(*) from ods.ticks").fetchone()
        server.process.post("ticks", [{"n": 1}])
        assert connection.execute("select count(*) from ods.ticks").fetchone() == (before,)
        connection.commit()
        assert connection.execute("select count(*) from ods.ticks").fetchone() == (before + 1,)


def test_a_session_outlives_errors_and_a_cancel(server):
    with server.connect(autocommit=False) as connection:
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            connection.execute("delete from ods.items where id = %s", [1])
        with pytest.raises(psycopg.errors.InFailedSqlTransaction):
            connection.execute("select 1")
        connection.rollback()

        ended = threading.Event()

        def cancel_until_ended():
            while not ended.wait(0.1):
                connection.cancel_safe()

        connection.autocommit = True
        canceller = threading.Thread(target=cancel_until_ended)
        canceller.start()
        try:
            with pytest.raises(psycopg.errors.QueryCanceled, match="cancelled"):
                connection.execute("select sum(value % 7) from range(1000000000000)")
        finally:
            ended.set()
            canceller.join()
        assert connection.execute("select count(*) from ods.items").fetchone() == (2,)


def test_the_token_decides_what_a_session_sees(server):
    for token, reason in [("wrong", "token is wrong"), ("for-posting", "may not read")]:
        with pytest.raises(psycopg.OperationalError, match=reason):
            server.connect(token)
    with server.connect("for-reading") as connection:
        assert connection.execute("select items from dws.total").fetchall() == [(2,)]
        for hidden in ["ods.items", "ods.items, pg_catalog.pg_class", "pg_class join ods.items on true"]:
            with pytest.raises(psycopg.ProgrammingError):
                connection.execute(f"select * from {hidden}")
    assert server.psql(r"\dt", "for-reading") == ["dws|total|table|lakefeed"]


def test_psql_lists_and_describes(server):
    assert {"dws|total|table|lakefeed", "ods|items|table|lakefeed"} <= set(server.psql(r"\d"))
    assert server.psql(r"\d dws.total") == ["items|bigint|||", "dearest|numeric(12,2)|||"]
    assert server.psql(r"\d+ dws.total")[0].startswith("items|bigint|")
    assert server.psql(r"\dt+ dws.*")[0].startswith("dws|total|")
    assert server.psql(r"\l")[0].startswith("lakefeed|lakefeed|UTF8|")
    assert server.psql(r"select E'a\';b' -- ;") == ["a';b"]
    assert "dws|lakefeed" in server.psql(r"\dn")
    assert server.psql("select name from ods.items order by id; show server_version") == [
        "it's",
        "tea",
        "15.0",
    ]
    columns = "select data_type from information_schema.columns where table_name = 'total' order by 1"
    assert server.psql(columns) == ["bigint", "numeric"]


def test_the_jdbc_driver_lists_and_queries(server):
    jars = maven_jars("org.postgresql:postgresql:42.7.7", transitive=False)
    url = f"jdbc:postgresql://127.0.0.1:{server.port}/lakefeed"
    command = ["java", "-cp", f"{jars}/*", REPOSITORY / "tests/clients/JdbcClient.java", url, server.token]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    assert lines == ["dws", "total", "items int8", "dearest numeric", "1 12.50 it's", "2 -0.05 tea"]


def test_tls_covers_both_ports_and_nothing_is_served_without_it(project):
    cert, key = project.path / "cert.pem", project.path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    project.settings(tls={"cert": "key.pem", "key": "key.pem"})
    assert "certificate" in project.run("run", status=1).stderr

    server = Server(project, tls={"cert": "cert.pem", "key": "key.pem"})
    wait_until_equal(lambda: "listening on https://" in server.process.log, True)
    assert requests.get(f"https://127.0.0.1:{server.http_port}/v1/sql", verify=cert).status_code == 405
    with pytest.raises(requests.ConnectionError):
        server.process.request("GET", "/healthz")
    with server.connect(sslmode="verify-full", sslrootcert=cert) as connection:
        assert connection.execute("select 1").fetchone() == (1,)
    with pytest.raises(psycopg.OperationalError, match="needs TLS"):
        server.connect(sslmode="disable")
    project.run("flush")
