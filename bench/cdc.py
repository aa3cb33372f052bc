"""Drains a backlog of 2 million changes to a table of 1 million rows from the database's log.

Each transaction inserts 60 rows, updates 30 scattered ones and deletes 10. Lakefeed is timed from
the start of `run --once` until the Iceberg table is flushed. The server's own log client, which is
the limit, and Debezium's embedded engine both throw the changes away. Debezium is timed from its
first change to its last.
"""

import contextlib
import random
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from common import Result, compare, databases, parser, run_measured
from harness import Project, conda_package, maven_jars
from servers.mysql import MYSQL_VERSION, MySqlDatabase
from servers.postgres import PASSWORD, PostgresDatabase

CHANGES = 2_000_000
INSERTS, UPDATES, DELETES = 60, 30, 10
DEBEZIUM = "3.3.1.Final"

System = Callable[[Path], Result]


def write_changes(database: databases.Database, rows: int, changes: int) -> None:
    chance = random.Random(1)
    transactions = changes // (INSERTS + UPDATES + DELETES)
    # The oldest rows are deleted, so updates keep clear of them.
    lasting = transactions * DELETES
    with database.connect() as connection:
        cursor = connection.cursor()
        for number in range(transactions):
            ids = f"select n + {rows} as id from block where n < {INSERTS}"
            updated = ",".join(map(str, chance.sample(range(lasting, rows), UPDATES)))
            cursor.execute("begin")
            cursor.execute(databases.insert_orders(database, ids))
            cursor.execute(f"update orders set status = 'paid', amount = amount + 1 where id in ({updated})")
            cursor.execute(
                f"delete from orders where id between {number * DELETES} and {(number + 1) * DELETES - 1}"
            )
            cursor.execute("commit")
            rows += INSERTS


def lakefeed(projects: list[Project], _: Path) -> Result:
    project = projects.pop()
    finished = run_measured(project.command("run", "--once"), project.env)
    return Result(finished.seconds, finished.peak_bytes, databases.summary_in_lake(project))


def run_debezium(
    connector: str, settings: dict[str, object], changes: int, folder: Path
) -> tuple[float, int]:
    """Returns its seconds and peak memory."""
    jars = maven_jars(
        *(f"io.debezium:debezium-{name}:{DEBEZIUM}" for name in ("embedded", f"connector-{connector}"))
    )
    tuned = {
        "name": "bench",
        "topic.prefix": "bench",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "snapshot.mode": "no_data",
        "tombstones.on.delete": "false",
        "max.batch.size": 20_000,
        "max.queue.size": 80_000,
        "poll.interval.ms": 10,
    }
    properties = folder / "debezium.properties"
    properties.write_text("".join(f"{key}={value}\n" for key, value in (tuned | settings).items()))
    runner = Path(__file__).with_name("common") / "RunDebezium.java"
    java = ["java", "-Xms2g", "-Xmx2g", "-XX:+UseParallelGC", "-cp", f"{jars}/*"]
    finished = run_measured([*java, runner, properties, str(changes)])
    [milliseconds] = re.findall(r"^milliseconds: (\d+)$", finished.stdout, re.MULTILINE)
    return int(milliseconds) / 1000, finished.peak_bytes


class PostgresPeers:
    """Made before the changes. Each run reads its own copy of one slot."""

    def __init__(self, database: PostgresDatabase) -> None:
        self.database = database
        database.execute("create publication peers for table orders")
        database.execute("select pg_create_logical_replication_slot('start', 'pgoutput')")

    def systems(self, changes: int, answer: object) -> dict[str, System]:
        database, server = self.database, self.database.server
        [(end,)] = database.execute("select pg_current_wal_lsn()")

        def on_new_slot(run: Callable[[Path], tuple[float, int]], folder: Path) -> Result:
            database.execute(
                "select pg_drop_replication_slot(slot_name) "
                "from pg_replication_slots where slot_name = 'peer'"
            )
            database.execute("select pg_copy_logical_replication_slot('start', 'peer')")
            return Result(*run(folder), answer)

        def log_client(_: Path) -> tuple[float, int]:
            options = ["--slot=peer", "--start", f"--endpos={end}", "--file=/dev/null", "--fsync-interval=0"]
            options += [
                "--no-loop",
                "-oproto_version=1",
                "-opublication_names=peers",
                f"--dbname={database.url}",
            ]
            finished = run_measured([server.programs / "pg_recvlogical", *options])
            return finished.seconds, finished.peak_bytes

        settings: dict[str, object] = {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": "127.0.0.1",
            "database.port": server.port,
            "database.user": "lakefeed",
            "database.password": PASSWORD,
            "database.dbname": database.name,
            "plugin.name": "pgoutput",
            "slot.name": "peer",
            "publication.name": "peers",
            "publication.autocreate.mode": "disabled",
        }
        debezium = partial(run_debezium, "postgres", settings, changes)
        return {
            "pg_recvlogical": partial(on_new_slot, log_client),
            "debezium": partial(on_new_slot, debezium),
        }


class MySqlPeers:
    """Made before the changes, which then have the only binlog file to themselves."""

    def __init__(self, database: MySqlDatabase) -> None:
        self.database = database
        self.file = database.server.purge_binlogs()
        # Debezium learns a table's columns from the statements in the log.
        [(_, definition)] = database.execute("show create table orders")
        database.execute(definition.replace("CREATE TABLE", "CREATE TABLE IF NOT EXISTS"))

    def systems(self, changes: int, answer: object) -> dict[str, System]:
        port = self.database.server.port
        if self.database.flavour != "mysql":
            return {}

        def log_client(_: Path) -> Result:
            """It prints row events in base64 and does not decode them."""
            options = ["--no-defaults", "--read-from-remote-server", "--host=127.0.0.1", f"--port={port}"]
            options += ["--user=root", "--to-last-log", "--result-file=/dev/null", self.file]
            finished = run_measured(
                [conda_package(f"mysql-client={MYSQL_VERSION}") / "bin/mysqlbinlog", *options]
            )
            return Result(finished.seconds, finished.peak_bytes, answer)

        settings: dict[str, object] = {
            "connector.class": "io.debezium.connector.mysql.MySqlConnector",
            "database.hostname": "127.0.0.1",
            "database.port": port,
            "database.user": "root",
            "database.password": "",
            "database.server.id": 1000,
            "table.include.list": f"{self.database.name}.orders",
            "snapshot.mode": "never",
            "include.schema.changes": "false",
            "schema.history.internal": "io.debezium.relational.history.MemorySchemaHistory",
        }
        return {
            "mysqlbinlog": log_client,
            "debezium": lambda folder: Result(*run_debezium("mysql", settings, changes, folder), answer),
        }


def main() -> None:
    options = databases.add_option(parser(__doc__)).parse_args()
    changes = int(CHANGES * options.scale)
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(databases.shop(options.database))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        databases.load(database, changes // 2)
        runs = options.warmups + options.runs if "lakefeed" in (options.only or ["lakefeed"]) else 0
        projects = [Project(folder / str(run)) for run in range(runs)]
        for project in projects:
            databases.select_orders(project, database)
            project.run_once()
        peers = PostgresPeers(database) if isinstance(database, PostgresDatabase) else MySqlPeers(database)
        write_changes(database, changes // 2, changes)
        answer = databases.summary_in_database(database)
        systems: dict[str, System] = {
            "lakefeed": partial(lakefeed, projects),
            **peers.systems(changes, answer),
        }
        compare(systems, options, changes, "changes", answer)


if __name__ == "__main__":
    main()
