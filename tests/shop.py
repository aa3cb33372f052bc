"""Orders and users that a test changes, as files for `run --once` or as posts to a running process."""

import itertools

from harness import wait_until_equal

COLUMNS = {
    "orders": {"id": "int", "user_id": "int", "amount": "int", "placed_at": "timestamp"},
    "users": {"id": "int", "city": "varchar"},
}


class Shop:
    def __init__(self, project, posted=False, **options):
        """`options` adds settings to the source of that name."""
        self.project = project
        self._numbers = itertools.count()
        sources = {
            table: {"format": "debezium", "key": "id", "columns": columns}
            | ({"type": "http"} if posted else {"type": "files", "path": f"data/{table}-*.jsonl"})
            | options.get(table, {})
            for table, columns in COLUMNS.items()
        }
        project.settings(sources=sources)

    def change(self, status=0, **tables):
        """Writes these changes and runs once."""
        for table, changes in tables.items():
            self.project.write_jsonl(f"data/{table}-{next(self._numbers):03}.jsonl", changes)
        return self.project.run_once(status)


def with_header(sql, *lines):
    return "/*---\n" + "\n".join(lines) + f"\n---*/\n{sql}"


def states(project):
    return {row["name"]: row["state"] for row in project.report("status")}


def newest(project):
    return project.report("log", "--limit", 1)[0]["snapshot_id"]


def expect(process, query, rows):
    """Waits until a running process answers with these rows."""
    wait_until_equal(lambda: process.rows(query), rows)
