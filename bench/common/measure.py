"""Time and peak memory of a process."""

import contextlib
import multiprocessing
import re
import resource
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int
    stdout: str


def peak_memory(pid: int | str = "self") -> int:
    """The most resident bytes that a live process has held, mapped files included."""
    found = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def unreclaimable_bytes(pid: int) -> int:
    """The resident bytes of a live process, without mapped files."""
    [kilobytes] = re.findall(r"RssAnon:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024


def run_measured(command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Finished:
    """Runs a command, which must succeed, and measures it from start to exit."""
    peak_bytes = 0
    exited = threading.Event()

    # The figure that wait4 gives is no use: a child inherits its parent's peak.
    def watch(pid: int) -> None:
        nonlocal peak_bytes
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            while not exited.wait(0.02):
                peak_bytes = max(peak_bytes, peak_memory(pid))

    with tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
            threading.Thread(target=watch, args=[process.pid], daemon=True).start()
            stdout, _ = process.communicate()
        seconds = time.perf_counter() - started
        exited.set()
        if process.returncode != 0:
            stderr.seek(0)
            raise RuntimeError(f"{command[0]} exited with {process.returncode}:\n{stderr.read()}")
    return Finished(seconds, peak_bytes, stdout)


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a module-level function in a new interpreter, so that `peak_memory()` there is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def children_cpu_seconds() -> float:
    """A clock that counts the CPU time of the processes that this one has waited for."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
