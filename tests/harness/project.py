"""A project folder, and the commands run on it."""

import json
import os
import shutil
import subprocess
import textwrap
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

import yaml

from .process import Process
from .waiting import free_port, wait_until_equal

REPOSITORY = Path(__file__).resolve().parents[2]


def binary() -> Path:
    """The binary under test: LAKEFEED_BIN, or else the dev build."""
    return Path(os.environ.get("LAKEFEED_BIN", REPOSITORY / "target/debug/lakefeed")).resolve()


class Project:
    """As a context manager, it kills the processes that it started when the block ends."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.env = {**os.environ, "LAKEFEED_TOKEN": "token-for-tests-only"}
        self.processes: list[Process] = []
        listen = {"http": f"127.0.0.1:{free_port()}", "postgres": "127.0.0.1:0"}
        self._settings: dict[str, Any] = {"name": "test", "listen": listen}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()

    def settings(self, text: str = "", **keys: Any) -> None:
        """Sets top-level keys of lakefeed.yaml from YAML text or keywords. Other keys stay."""
        self._settings |= (yaml.safe_load(textwrap.dedent(text)) or {}) | keys
        self.write("lakefeed.yaml", yaml.safe_dump(self._settings, sort_keys=False, allow_unicode=True))

    def model(self, name: str, sql: str) -> None:
        """Writes the model `schema.name`."""
        self.write(f"models/{name.replace('.', '/')}.sql", textwrap.dedent(sql).strip() + "\n")

    def copy_from(self, folder: Path) -> None:
        """Takes the files of another project, such as an example, and keeps this one's free port."""
        ignored = shutil.ignore_patterns("lake", ".lakefeed", ".env")
        shutil.copytree(folder, self.path, ignore=ignored, dirs_exist_ok=True)
        self.settings((folder / "lakefeed.yaml").read_text(), listen=self._settings["listen"])

    def write(self, name: str, content: str | bytes) -> Path:
        """Writes a file in one step, so that a running process never sees half of it."""
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path / ".partial"
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        return partial.replace(target)

    def write_jsonl(self, name: str, records: Iterable[Any]) -> Path:
        return self.write(name, "".join(json.dumps(record) + "\n" for record in records))

    def command(self, *arguments: object) -> list[str]:
        return [str(binary()), "-C", str(self.path), *map(str, arguments)]

    def run(
        self, *arguments: object, status: int | None = 0, stdin: str = "", timeout: float = 300
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command to its end. It must exit with `status`, unless that is None."""
        command = self.command(*arguments)
        done = subprocess.run(
            command, env=self.env, input=stdin, capture_output=True, text=True, timeout=timeout
        )
        assert status in (None, done.returncode), (
            f"{' '.join(command)} exited with {done.returncode}, not {status}:\n{done.stdout}{done.stderr}"
        )
        return done

    def run_once(self, status: int | None = 0) -> subprocess.CompletedProcess[str]:
        return self.run("run", "--once", status=status)

    def report(self, *arguments: object, status: int | None = 0, exact: bool = False) -> list[dict[str, Any]]:
        """A command's `--format json` output. With `exact`, fractions are Decimals instead of floats."""
        output = self.run(*arguments, "--format", "json", status=status).stdout
        return json.loads(output, parse_float=Decimal if exact else float)

    def sql(self, query: str, *options: object, exact: bool = False) -> list[dict[str, Any]]:
        """The result of `lakefeed sql`, one dict for each row."""
        return self.report("sql", query, *options, exact=exact)

    def rows(self, query: str, *options: object, exact: bool = False) -> list[tuple[Any, ...]]:
        """The result of `lakefeed sql`, one tuple for each row."""
        return [tuple(row.values()) for row in self.sql(query, *options, exact=exact)]

    def value(self, query: str, *options: object) -> Any:
        """The result of a query that has one row and one column."""
        [(value,)] = self.rows(query, *options)
        return value

    def wait_for_rows(self, query: str, expected: list[tuple[Any, ...]], timeout: float = 90) -> None:
        """Waits until the query gives these rows. Its tables need not exist yet."""
        wait_until_equal(lambda: self.rows(query), expected, timeout)

    def table_path(self, table: str) -> Path:
        """The folder of the Iceberg table `schema.name`."""
        return self.path / "lake/tables" / table.replace(".", "/")

    def start(self, *arguments: object, wait: bool = True) -> Process:
        """Starts `lakefeed run`, or another command, and waits until it is ready."""
        log_path = self.path.with_name(f"{self.path.name}-{len(self.processes)}.log")
        url = f"http://{self._settings['listen']['http']}"
        process = Process(self.command(*(arguments or ["run"])), self.env, log_path, url)
        self.processes.append(process)
        if wait:
            process.wait_until_ready()
        return process
