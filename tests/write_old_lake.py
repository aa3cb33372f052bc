"""Adds a project that this version wrote to tests/old_lakes, for every later version to open.

LAKEFEED_BIN=target/debug/lakefeed scripts/python tests/write_old_lake.py
"""

import json
import shutil
from pathlib import Path

from harness import REPOSITORY, Project
from harness.changes import delete, insert, update
from servers.postgres import PostgresServer
from shop import expect, with_header

OLD_LAKES = REPOSITORY / "tests/old_lakes"
# A lake records where it was written, so this must say nothing of the machine.
PLACE = Path("/tmp/fixture")
TAG = "first"
TABLES = ["ods.orders", "ods.users", "ods.visits", "dws.cities", "dws.largest", "ref.notes"]
SOURCES = {
    "orders": {
        "type": "http",
        "format": "debezium",
        "key": "id",
        "columns": {"id": "int", "user_id": "int", "amount": "decimal(9,2)", "day": "date"},
        "partition_by": ["month(day)"],
    },
    "visits": {"type": "files", "path": "data/*.jsonl"},
}
CITIES = """select city, count(distinct user_id) as buyers, sum(amount) as revenue, max(amount) as most
from ods.orders join ods.users on user_id = users.id
group by 1"""
LARGEST = """select user_id, id, amount from ods.orders
qualify row_number() over (partition by user_id order by amount desc) = 1"""


def order(id, amount):
    return {"id": id, "user_id": id % 3, "amount": amount, "day": f"2026-0{1 + id % 2}-01"}


def contents(project, *options):
    return {table: project.sql(f"select * from {table} order by 1, 2", *options) for table in TABLES}


def write(project, database):
    database.execute("create table users (id int primary key, town text)")
    database.execute("insert into users values (0, 'Oslo'), (1, 'Lima'), (2, 'Oslo')")
    shop = {"type": "postgres", "url": database.url, "tables": ["users"]}
    project.settings(sources=SOURCES | {"shop": shop})
    project.write("data/visits.jsonl", '{"id": 1, "page": {"tags": ["é"]}}\n{"id": "two"}\n')
    project.run_once()
    database.execute("alter table users rename town to city; insert into users values (3, 'Pune')")
    project.run_once()

    project.settings(sources=SOURCES)
    project.model("dws.cities", with_header(CITIES, "checks: [not_null: city]"))
    project.model("dws.largest", LARGEST)
    project.run("sql", "create table ref.notes as select 1 as id, 'kept' as note")
    process = project.start()
    process.post("orders", [insert(**order(id, id + 0.5)) for id in range(20)])
    project.run("flush")
    process.post("orders", [delete(id=19), update(**order(3, 99))])
    expect(process, "select max(most) from dws.cities", [(99,)])
    project.run("flush")
    project.run("tag", TAG)
    # The kill leaves these in the tail.
    process.post("orders", [delete(id=3), update(**order(4, 77)), insert(**order(20, 1))])
    expect(process, "select max(most) from dws.cities", [(77,)])
    process.kill()


def main():
    shutil.rmtree(PLACE, ignore_errors=True)
    with PostgresServer() as server, Project(PLACE / "project") as project:
        project.settings(flush="1h")
        write(project, server.create_database())
        expected = {"newest": contents(project), TAG: contents(project, "--at", TAG)}
        project.write("expected.json", json.dumps(expected))
        version = project.run("--version").stdout.split()[-1]
        shutil.copytree(project.path, OLD_LAKES / version, ignore=shutil.ignore_patterns(".lakefeed"))
    shutil.rmtree(PLACE)


if __name__ == "__main__":
    main()
