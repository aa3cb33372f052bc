from pathlib import Path

import pytest

from harness import Project

# Each module in servers/ offers fixtures for one outside system.
pytest_plugins = [f"servers.{path.stem}" for path in sorted(Path(__file__).parent.glob("servers/[!_]*.py"))]


@pytest.fixture
def project(tmp_path):
    """An empty project. Its processes are killed when the test ends, and their logs are shown."""
    with Project(tmp_path / "project") as project:
        yield project
    for process in project.processes:
        print(process.log)
