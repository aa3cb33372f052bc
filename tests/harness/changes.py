"""Debezium change records, the simplest way for a test to update and delete rows."""

from typing import Any

Row = dict[str, Any]


def insert(**row: Any) -> Row:
    return {"op": "c", "before": None, "after": row}


def update(**row: Any) -> Row:
    """Replaces the row that has the same key."""
    return {"op": "u", "before": None, "after": row}


def delete(**key: Any) -> Row:
    return {"op": "d", "before": key, "after": None}
