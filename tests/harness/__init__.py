"""What end-to-end tests and benchmarks use to drive the `lakefeed` binary as a user would."""

from .process import Process
from .project import REPOSITORY, Project, binary
from .tools import cached, conda_package, debian_packages, maven_file, maven_jars, pypi_package
from .waiting import free_port, wait_for, wait_for_port, wait_until_equal

__all__ = [
    "REPOSITORY",
    "Process",
    "Project",
    "binary",
    "cached",
    "conda_package",
    "debian_packages",
    "free_port",
    "maven_file",
    "maven_jars",
    "pypi_package",
    "wait_for",
    "wait_for_port",
    "wait_until_equal",
]
