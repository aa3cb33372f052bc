"""A project's scheduler and executors, each a process of its own."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from harness import Process, Project, free_port, wait_for


class Cluster:
    """Sets `cluster` so that all work goes there. The processes end with the project's block."""

    def __init__(self, project: Project, **settings: Any) -> None:
        self.project = project
        self.port = free_port()
        self.settings = {"scheduler": f"127.0.0.1:{self.port}", "min_rows": 0} | settings
        self.executors: list[Process] = []
        project.settings(cluster=self.settings)

    def start(self, executors: int = 2) -> None:
        self.start_scheduler()
        for _ in range(executors):
            self.start_executor()

    def start_scheduler(self) -> None:
        self.scheduler = self._start(["scheduler"], "is listening")

    def start_executor(
        self, *options: str, env: Mapping[str, str] | None = None, prefix: Sequence[str] = ()
    ) -> Process:
        """With one thread. `prefix` is a command to run it under."""
        arguments = ["executor", "--threads", "1", *options]
        self.executors.append(self._start(arguments, "joined the cluster", env, prefix))
        return self.executors[-1]

    def _start(
        self,
        arguments: Sequence[str],
        ready: str,
        env: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
    ) -> Process:
        project = self.project
        log_path = project.path.with_name(f"{project.path.name}-{len(project.processes)}.log")
        command = [*prefix, *project.command("cluster", *arguments)]
        process = Process(command, {**project.env, **(env or {})}, log_path, url="")
        project.processes.append(process)
        wait_for(lambda: ready in process.log or process.popen.poll() is not None, ready, interval=0.02)
        assert ready in process.log, process.log
        return process

    def tasks(self) -> Counter[str]:
        """How many tasks the executors have finished, by purpose, such as `a query`."""
        return sum(map(tasks_of, self.executors), Counter())


def tasks_of(executor: Process) -> Counter[str]:
    return Counter(re.findall(r"ran task \S+ of (.+) \(job", executor.log))
