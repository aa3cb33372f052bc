"""A database server with a table of orders, for the benchmarks that read one."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Project
from harness.readers import duckdb_connection
from mirror import numbers
from servers.mysql import MySqlDatabase, MySqlServer
from servers.postgres import PostgresDatabase, PostgresServer

Database = PostgresDatabase | MySqlDatabase
BLOCK = 10_000
# Every engine computes this alike.
SUMMARY = """
    select count(*), sum(id), sum(user_id), sum(amount), sum(quantity), sum(length(note) + length(status)),
        max(created_at)
    from {}"""


def add_option(options: argparse.ArgumentParser) -> argparse.ArgumentParser:
    options.add_argument("--database", choices=["postgres", "mysql", "mariadb"], default="postgres")
    return options


@contextlib.contextmanager
def shop(flavour: str) -> Iterator[Database]:
    """A database with an empty table `orders`, on a server whose cache can hold all of it."""
    with contextlib.ExitStack() as stack:
        server: PostgresServer | MySqlServer
        if flavour == "postgres":
            server = PostgresServer(shared_buffers="2GB", max_wal_size="8GB", autovacuum="off")
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            options = ["--innodb-buffer-pool-size=3G", "--innodb-doublewrite=0", "--innodb-log-file-size=1G"]
            options.append("--innodb-redo-log-capacity=2G")
            server = MySqlServer(flavour, folder, [f"--loose-{option[2:]}" for option in options])
        stack.enter_context(server)
        database = server.create_database()
        clock = "timestamp" if flavour == "postgres" else "datetime(6)"
        database.execute(f"""
            create table orders (
                id bigint primary key, user_id bigint, product_id int, quantity int, amount decimal(12,2),
                status varchar(12), note varchar(60), created_at {clock});
            create table block (n bigint primary key);
            insert into block select n from {numbers(BLOCK)}""")
        yield database


def insert_orders(database: Database, ids: str) -> str:
    """The statement that inserts an order for each `id` that the query gives."""
    start = "timestamp '2026-03-01 00:00:00'"
    later = "id * interval '1 second'" if database.type == "postgres" else "interval id second"
    return f"""
        insert into orders
        select id, id * 7919 % 1000003, id * 104729 % 100003, 1 + id % 7, id * 6151 % 99991 / 100.0,
            case id * 31 % 97 % 4 when 0 then 'new' when 1 then 'paid' when 2 then 'shipped' else 'done' end,
            concat('note ', id * 2654435761 % 4294967291), {start} + {later}
        from ({ids}) ids"""


def first_ids(count: int) -> str:
    return f"select a.n * {BLOCK} + b.n as id from block a, block b where a.n < {count // BLOCK} order by 1"


def load(database: Database, rows: int) -> None:
    unlogged = "" if database.type == "postgres" else "set sql_log_bin = 0;"
    database.execute(unlogged + insert_orders(database, first_ids(rows)))
    if isinstance(database, PostgresDatabase):
        database.execute("vacuum (freeze, analyze) orders")
        database.administer("checkpoint")
    else:
        database.execute("analyze table orders")


def select_orders(project: Project, database: Database) -> None:
    project.settings(sources={"shop": {"type": database.type, "url": database.url, "tables": ["orders"]}})


def summary_in_database(database: Database) -> object:
    return database.execute(SUMMARY.format("orders"))


def summary_in_lake(project: Project) -> object:
    """As DuckDB reads it from the Iceberg table."""
    with duckdb_connection("avro", "iceberg") as db:
        return db.sql(SUMMARY.format(f"iceberg_scan('{project.table_path('ods.orders')}')")).fetchall()
