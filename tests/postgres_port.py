"""A small project whose Postgres port the tests connect to."""

import subprocess

import psycopg

from harness import Project, conda_package, free_port, wait_until_equal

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
        self.project = project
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


def server_with_items(folder):
    with Project(folder / "project") as project:
        server = Server(project)
        server.process.wait_until_ready()
        server.process.post("items", ITEMS)
        wait_until_equal(lambda: server.process.rows("select items from dws.total"), [(2,)])
        yield server
