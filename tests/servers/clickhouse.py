"""ClickHouse's engine (chdb) behind the part of its HTTP interface that the sink uses.

Run as a program, this is that front. It parses and executes nothing itself.
"""

import base64
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, quote, urlsplit

import pytest
import requests

from harness import free_port, wait_for_port

USER, PASSWORD = "lakefeed", "click/house@password"

_numbers = itertools.count(1)


class ClickHouse:
    """As a context manager, it runs for the length of the block."""

    def __init__(self) -> None:
        self.port = free_port()
        self.url = f"http://{USER}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}"
        self.folder = Path(tempfile.mkdtemp(prefix="lakefeed-clickhouse-"))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder)

    def start(self) -> None:
        self._process = subprocess.Popen([sys.executable, "-m", __name__, self.folder, str(self.port)])
        wait_for_port(self.port)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def new_database_name(self) -> str:
        return f"db_{next(_numbers)}"

    def execute(self, statement: str) -> str:
        reply = requests.post(self.url, statement.encode(), timeout=120)
        assert reply.ok, reply.text
        return reply.text

    def sql(self, query: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.execute(f"{query} FORMAT JSONEachRow").splitlines()]

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return [tuple(row.values()) for row in self.sql(query)]

    def lose_replies(self, count: int) -> None:
        """The next inserts are stored, and their connections then break."""
        requests.put(f"{self.url}/{count}", timeout=120).raise_for_status()


class Front(ThreadingHTTPServer):
    def __init__(self, folder: Path, port: int) -> None:
        from chdb.session import Session

        self.session, self.lock = Session(str(folder / "data")), threading.Lock()
        self.rows_file, self.replies_to_lose = folder / "rows", 0
        super().__init__(("127.0.0.1", port), Handler)

    def run(self, statement: str) -> bytes:
        with self.lock:
            return self.session.query(statement, "TabSeparated").bytes()

    def insert(self, statement: str, settings: dict[str, str], rows: bytes) -> bytes:
        """chdb takes no bytes after a statement, so they go through a file."""
        head, form = statement.rsplit(" FORMAT ", 1)
        listed = ", ".join(f"{name} = '{value}'" for name, value in settings.items())
        with self.lock:
            self.rows_file.write_bytes(rows)
            self.session.query(f"{head} FROM INFILE '{self.rows_file}' SETTINGS {listed} FORMAT {form}")
        return b""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Front

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        settings = dict(parse_qsl(urlsplit(self.path).query))
        # This one belongs to the HTTP interface, and not to the engine.
        settings.pop("wait_end_of_query", None)
        if (
            self.headers["Authorization"]
            != f"Basic {base64.b64encode(f'{USER}:{PASSWORD}'.encode()).decode()}"
        ):
            return self.answer(
                403, b"Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)"
            )
        insert = settings.pop("query", None)
        try:
            result = self.server.insert(insert, settings, body) if insert else self.server.run(body.decode())
        except Exception as error:
            return self.answer(500, str(error).encode())
        if insert and self.server.replies_to_lose:
            self.server.replies_to_lose -= 1
            self.close_connection = True
            return None
        return self.answer(200, result)

    def do_PUT(self) -> None:
        self.server.replies_to_lose = int(self.path.strip("/"))
        self.answer(200, b"")

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", "text/plain; charset=UTF-8")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


@pytest.fixture(scope="session")
def clickhouse() -> Iterator[ClickHouse]:
    with ClickHouse() as running:
        yield running


if __name__ == "__main__":
    Front(Path(sys.argv[1]), int(sys.argv[2])).serve_forever()
