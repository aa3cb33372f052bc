"""Checks that other engines read from a table what `lakefeed sql` does."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

import pyarrow as pa

from .project import Project
from .readers import READERS, read_with_pyiceberg


def assert_readers_agree(
    project: Project, table: str, where: str = "true", readers: Iterable[str] = READERS
) -> int:
    """Compares columns, and rows as a multiset. Returns the number of rows."""
    path = project.table_path(table)
    schema = read_with_pyiceberg(path).schema
    ours = project.sql(f"select * from {table} where {where}", exact=True)
    assert all(list(row) == schema.names for row in ours), f"Iceberg has the columns {schema.names}"
    for reader in readers:
        theirs = READERS[reader](path, where)
        assert theirs.column_names == schema.names, f"{reader} finds other columns in {table}"
        assert_same_rows(theirs.to_pylist(), ours, schema, f"{reader} on {table} where {where}")
    return len(ours)


def assert_same_rows(got: list[Any], expected: list[Any], schema: pa.Schema, what: str) -> None:
    """Rows are dicts of Python or JSON values, and are read as `schema` says."""
    row_type = pa.struct(schema)
    found, wanted = (Counter(_comparable(row, row_type) for row in rows) for rows in (got, expected))
    if found != wanted:
        extra, missing = list(found - wanted)[:3], list(wanted - found)[:3]
        raise AssertionError(f"{what}: {len(got)} rows for {len(expected)}\n{extra=}\n{missing=}")


def _comparable(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return tuple(_comparable(value[field.name], field.type) for field in kind)
    if pa.types.is_map(kind):
        return frozenset((key, _comparable(item, kind.item_type)) for key, item in dict(value).items())
    if isinstance(value, list):
        return tuple(_comparable(item, kind.value_type) for item in value)
    if isinstance(value, bytes):
        return value.hex()
    if pa.types.is_timestamp(kind):
        moment = datetime.fromisoformat(str(value))
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    if pa.types.is_date(kind):
        return date.fromisoformat(str(value))
    if pa.types.is_time(kind):
        return time.fromisoformat(str(value))
    if pa.types.is_decimal(kind):
        return Decimal(value)
    if pa.types.is_floating(kind):
        # Twelve digits allow for sums that were added in another order.
        return f"{float(value):.12g}"
    return value


def assert_second_run_changes_no_rows(project: Project) -> None:
    def contents() -> dict[str, list[str]]:
        project.run_once()
        names = project.rows("select name from system.tables where kind <> 'view'")
        return {name: sorted(map(repr, project.rows(f"select * from {name}"))) for (name,) in names}

    for process in project.processes:
        process.kill()
    first = contents()
    assert any(first.values())
    assert contents() == first
