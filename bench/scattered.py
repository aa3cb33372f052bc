"""A keyed table of orders that takes scattered upserts by HTTP, for the long and the large runs."""

import io
import time

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq

from harness import Project
from harness.process import Process

LOAD_BATCH = 1_000_000
TOTAL = "select count(*), sum(amount) from ods.orders"


class Orders:
    """Keeps each order's amount, so that the table's total is always known."""

    def __init__(self, project: Project, rows: int) -> None:
        project.settings(sources={"orders": {"type": "http", "format": "parquet", "key": "id"}})
        self.random = np.random.default_rng(1)
        self.amounts = np.zeros(rows, np.int16)

    def send(self, process: Process, ids: npt.NDArray[np.int64]) -> float:
        """Gives these orders new values, and returns the seconds until that was durable."""
        self.amounts[ids] = self.random.integers(0, 30_000, len(ids))
        columns = {"id": ids, "user_id": ids * 7919 % 1_000_003, "amount": self.amounts[ids].astype(np.int64)}
        body = io.BytesIO()
        pq.write_table(pa.table(columns), body, use_dictionary=False)
        started = time.perf_counter()
        process.request("POST", "/v1/ingest/orders", data=body.getvalue()).raise_for_status()
        return time.perf_counter() - started

    def load(self, process: Process) -> float:
        starts = range(0, len(self.amounts), LOAD_BATCH)
        return sum(
            self.send(process, np.arange(at, min(at + LOAD_BATCH, len(self.amounts)))) for at in starts
        )

    def upsert(self, process: Process, count: int) -> float:
        return self.send(process, np.unique(self.random.integers(0, len(self.amounts), count)))

    def check(self, process: Process) -> float:
        """Scans the whole table, and returns the seconds that took."""
        started = time.perf_counter()
        answer = process.rows(TOTAL)
        seconds = time.perf_counter() - started
        assert answer == [(len(self.amounts), self.amounts.sum(dtype=np.int64))], answer
        return seconds
