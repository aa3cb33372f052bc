"""A project with one database source, and comparisons between the two."""

import contextlib
import socket
import threading
from collections import Counter

from harness import wait_for, wait_until_equal


class Mirror:
    def __init__(self, project, database):
        self.project = project
        self.database = database
        self.execute = database.execute
        self.process = None

    def select(self, tables, **options):
        self.project.env["SHOP_URL"] = options.pop("url", self.database.url)
        source = {"type": self.database.type, "url": "${SHOP_URL}", "tables": tables, **options}
        self.project.settings(sources={"shop": source})

    def start(self):
        self.process = self.project.start()
        return self.process

    def rows(self, query):
        """From the running process if there is one."""
        running = self.process and self.process.popen.poll() is None
        return (self.process if running else self.project).rows(query)

    def expect(self, query, rows):
        wait_until_equal(lambda: self.rows(query), rows)

    def stored(self, table, columns):
        return Counter(self.rows(f"select {columns} from ods.{table}"))

    def original(self, table, columns):
        return Counter(self.execute(f"select {columns} from {table}"))

    def wait_until_equal(self, table, columns):
        wait_until_equal(lambda: self.stored(table, columns), self.original(table, columns))

    def sync(self, table, columns):
        """One run, after which the table must equal the database's. Returns the run's log."""
        log = self.project.run_once().stderr
        assert self.stored(table, columns) == self.original(table, columns)
        return log

    def columns(self, table):
        return [name for name in self.project.sql(f"select * from ods.{table} limit 1")[0] if name[0] != "_"]

    def status(self):
        """All that is reported of the source, as text."""
        return str(self.rows("select * from system.sources"))

    def wait_for_status(self, text):
        wait_for(lambda: text in self.status(), f"{text!r} in the source's status")


def numbers(count):
    """A query for `n` from 0 up to `count`, a power of ten, that every database can run."""
    digits = "(" + " union all ".join(f"select {digit} as d" for digit in range(10)) + ")"
    places = range(len(str(count)) - 1)
    total = " + ".join(f"t{place}.d * {10**place}" for place in places)
    return f"(select {total} as n from {', '.join(f'{digits} t{place}' for place in places)}) numbers"


class Relay:
    """A loopback port in front of a test server's, whose connections can be made to go silent."""

    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._silenced = set()
        self._allowance = None
        self._released = threading.Event()
        self.holding = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._released.set()
        for each in [self._listener, *self._sockets]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def url(self, database):
        return database.url.replace(f":{database.server.port}/", f":{self.port}/")

    def silence(self):
        """Open connections stay open and carry nothing more. New ones work."""
        self._silenced.update(self._sockets)

    def hold_after(self, byte_count):
        """Pauses the first connection to carry this many more bytes, as a copy does, until `release`."""
        self.holding.clear()
        self._released = threading.Event()
        self._allowance = Counter(), byte_count

    def release(self):
        self._allowance = None
        self._released.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, server]
                for ends in [(client, server), (server, client)]:
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if allowance := self._allowance:
                    carried, limit = allowance
                    carried[source] += len(data)
                    if carried[source] > limit:
                        self._allowance, released = None, self._released
                        self.holding.set()
                        released.wait()
                if source not in self._silenced:
                    destination.sendall(data)
        if source not in self._silenced:
            with contextlib.suppress(OSError):
                destination.shutdown(socket.SHUT_RDWR)
