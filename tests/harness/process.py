"""A running `lakefeed` process and its HTTP port."""

import json
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import requests

from .waiting import wait_for


class Process:
    """Started by `Project.start`."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], log_path: Path, url: str) -> None:
        self.url = url
        self.token = env.get("LAKEFEED_TOKEN")
        self._log_path = log_path
        with log_path.open("wb") as log:
            self.popen = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    @property
    def log(self) -> str:
        """All that it has written to stdout and stderr."""
        return self._log_path.read_text(errors="replace")

    def wait_until_ready(self) -> None:
        def ready() -> bool:
            assert self.popen.poll() is None, f"lakefeed exited with {self.popen.returncode}:\n{self.log}"
            try:
                return self.request("GET", "/healthz").ok
            except requests.ConnectionError:
                return False

        wait_for(ready, "/healthz to answer", interval=0.02)

    def request(
        self, method: str, path: str, headers: Mapping[str, str | None] | None = None, **options: Any
    ) -> requests.Response:
        """Sends a request with the token. `headers={"Authorization": None}` leaves the token out."""
        sent = {"Authorization": f"Bearer {self.token}", **(headers or {})}
        present = {name: value for name, value in sent.items() if value is not None}
        return requests.request(method, self.url + path, headers=present, timeout=120, **options)

    def post(self, source: str, events: Sequence[Any]) -> dict[str, Any]:
        """Posts events as JSON lines, and returns the reply, which must be a 200."""
        body = "\n".join(json.dumps(event) for event in events).encode()
        reply = self.request("POST", f"/v1/ingest/{source}", data=body)
        assert reply.status_code == 200, f"{reply.status_code}: {reply.text}"
        return reply.json()

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        """The result of a query through `POST /v1/sql`, which costs no new process."""
        reply = self.request("POST", "/v1/sql", json={"query": query})
        assert reply.status_code == 200, f"{reply.status_code}: {reply.text}"
        return [tuple(row) for row in reply.json()["rows"]]

    def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        """Asks it to stop, and requires a clean exit."""
        self.popen.send_signal(how)
        status = self.popen.wait(timeout=120)
        assert status == 0, f"lakefeed exited with {status}:\n{self.log}"

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()
