"""Free ports, and waiting for conditions."""

import socket
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_ports_given: set[int] = set()


def free_port() -> int:
    """A loopback port that nothing listens on and that this process has not been given before."""
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def wait_for(
    condition: Callable[[], T], what: str = "a condition", timeout: float = 90, interval: float = 0.1
) -> T:
    """Calls `condition` until its result is true, and returns that result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(interval)
    return result


def wait_until_equal(read: Callable[[], T], expected: T, timeout: float = 90) -> None:
    """Calls `read` until it returns `expected`. A failed assertion in `read` counts as "not yet"."""
    last: object = None

    def matches() -> bool:
        nonlocal last
        try:
            last = read()
        except AssertionError as error:
            last = error
        return last == expected

    try:
        wait_for(matches, timeout=timeout)
    except TimeoutError:
        raise AssertionError(f"after {timeout} s\n  expected: {expected!r}\n  got:      {last!r}") from None


def wait_for_port(port: int, timeout: float = 90) -> None:
    """Waits until a loopback port accepts connections."""

    def accepts() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(accepts, f"port {port}", timeout)
