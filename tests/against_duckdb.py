"""Feeds DuckDB's tables to a running project, and compares its models with DuckDB's answers."""

import math
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import duckdb

from harness import wait_for
from harness.process import Process


def debezium_sources(db: duckdb.DuckDBPyConnection, keys: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    return {
        table: {"type": "http", "format": "debezium", "key": list(key), "columns": columns(db, table)}
        for table, key in keys.items()
    }


def columns(db: duckdb.DuckDBPyConnection, table: str) -> dict[str, str]:
    return {name: kind.lower() for name, kind, *_ in db.sql(f"describe {table}").fetchall()}


def send_changes(process: Process, db: duckdb.DuckDBPyConnection, table: str, op: str, rows: str) -> None:
    """Sends the result of the query `rows` as Debezium records: `c` or `u` to upsert, `d` to delete."""
    side = "before" if op == "d" else "after"
    lines = db.sql(f"select json_object('op', '{op}', '{side}', r) from ({rows}) r").fetchall()
    for start in range(0, len(lines), 20_000):
        send(process, table, "\n".join(line for (line,) in lines[start : start + 20_000]).encode())


def send(process: Process, source: str, body: bytes) -> None:
    reply = process.request("POST", f"/v1/ingest/{source}", data=body)
    assert reply.json().get("rejected") == 0, reply.text


def wait_until_current(process: Process, models: int) -> None:
    def current() -> bool:
        states = process.rows("select refresh, state from system.tables")
        assert all(state != "held" for _, state in states), f"{states}\n{process.log}"
        return sum(bool(refresh) and state == "current" for refresh, state in states) == models

    wait_for(current, "the models", timeout=300, interval=0.005)


def assert_same_answer(process: Process, model: str, expected: Sequence[Sequence[Any]]) -> None:
    assert_same_rows(model, process.rows(f"select * from {model}"), expected)


def assert_same_rows(label: str, stored: Sequence[Sequence[Any]], expected: Sequence[Sequence[Any]]) -> None:
    """Compares as multisets. An average of decimals is a float in DuckDB, so it may differ a little."""
    assert len(stored) == len(expected), f"{label} has {len(stored)} rows for {len(expected)}"
    samples = [next((v for v in column if v is not None), None) for column in zip(*expected, strict=True)]

    def ordered(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
        typed = [[_like(value, sample) for value, sample in zip(row, samples, strict=True)] for row in rows]
        return sorted(typed, key=lambda row: ([repr(v) for v in row if type(v) is not float], repr(row)))

    for ours, theirs in zip(ordered(stored), ordered(expected), strict=True):
        pairs = zip(ours, theirs, strict=True)
        same = (
            a == b or (type(a) is type(b) is float and math.isclose(a, b, abs_tol=1e-5)) for a, b in pairs
        )
        assert all(same), f"{label} has {ours} for {theirs}"


def _like(value: Any, sample: Any) -> Any:
    if value is None:
        return None
    if isinstance(sample, date):
        return datetime.fromisoformat(str(value))
    return float(value) if isinstance(sample, float | Decimal) else value
