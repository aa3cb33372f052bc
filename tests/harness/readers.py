"""Other engines reading a lake's Iceberg tables, without Lakefeed."""

import importlib.util
from pathlib import Path

import duckdb
import pyarrow as pa


def duckdb_connection(*extensions: str) -> duckdb.DuckDBPyConnection:
    """DuckDB in UTC, with extensions from their pinned PyPI packages."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("set timezone = 'UTC'; set enable_progress_bar = false")
    for name in extensions:
        package = importlib.util.find_spec(f"duckdb_extension_{name}")
        if package is None or package.origin is None:
            raise ModuleNotFoundError(f"duckdb-extension-{name} is not installed")
        connection.load_extension(str(next(Path(package.origin).parent.rglob("*.duckdb_extension"))))
    return connection


def read_with_duckdb(table: Path, where: str = "true") -> pa.Table:
    with duckdb_connection("avro", "iceberg") as connection:
        return connection.sql(f"from iceberg_scan('{table}') where {where}").to_arrow_table()


def read_with_pyiceberg(table: Path, where: str = "true") -> pa.Table:
    from pyiceberg.table import StaticTable

    return StaticTable.from_metadata(str(table)).scan(row_filter=where).to_arrow()


def read_with_clickhouse(table: Path, where: str = "true") -> pa.Table:
    import chdb

    return chdb.query(f"select * from icebergLocal('{table}') where {where}", "ArrowTable")


READERS = {"duckdb": read_with_duckdb, "pyiceberg": read_with_pyiceberg, "clickhouse": read_with_clickhouse}
