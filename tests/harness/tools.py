"""Programs and data that are fetched once and kept under LAKEFEED_TOOLS, outside the checkout."""

import fcntl
import getpass
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path


def cached(name: str, fill: Callable[[Path], object]) -> Path:
    """The folder `name`, which `fill` fills on first use. An interrupted attempt is started afresh."""
    tools = Path(os.environ["LAKEFEED_TOOLS"]).resolve()
    folder = tools / re.sub(r"[^\w.-]+", "-", name)
    done = folder.with_name(f"{folder.name}.done")
    with open(folder.with_name(f"{folder.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and folder.exists()):
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            done.touch()
    return folder


def conda_package(*specs: str) -> Path:
    """Installs conda-forge packages, such as `postgresql=17`, and returns the prefix that holds `bin/`."""

    def install(prefix: Path) -> None:
        # micromamba makes the prefix itself and refuses one that exists.
        prefix.rmdir()
        root = prefix.parent / "conda"
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        _run(_program("micromamba"), "create", *options, "--root-prefix", root, "--prefix", prefix, *specs)

    return cached("-".join(specs), install)


def debian_packages(*names: str) -> Path:
    """Unpacks Debian packages without installing them, which needs no root, and returns their `usr/`."""

    def unpack(folder: Path) -> None:
        downloads = folder / "apt"
        for part in ("lists", "archives"):
            (downloads / part / "partial").mkdir(parents=True)
        apt = [
            "apt-get",
            "-qq",
            "-oDebug::NoLocking=1",
            f"-oAPT::Sandbox::User={getpass.getuser()}",
        ]
        apt += [f"-oDir::State::Lists={downloads}/lists", f"-oDir::Cache={downloads}"]
        _run(*apt, "update")
        _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *names)
        for package in downloads.glob("archives/*.deb"):
            _run("dpkg", "--extract", package, folder)
        shutil.rmtree(downloads)

    return cached("-".join(names), unpack) / "usr"


def maven_jars(*coordinates: str, transitive: bool = True) -> Path:
    """A folder with the jars of each `group:artifact:version`, for a class path of `folder/*`."""

    def download(folder: Path) -> None:
        dependencies = "".join(
            "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>"
            "</dependency>".format(*coordinate.split(":"))
            for coordinate in coordinates
        )
        pom = folder / "pom.xml"
        pom.write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>lakefeed</groupId><artifactId>tools"
            f"</artifactId><version>1</version><dependencies>{dependencies}</dependencies></project>"
        )
        _run(
            _program("mvn"),
            "--batch-mode",
            "--quiet",
            f"--file={pom}",
            "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies",
            f"-DoutputDirectory={folder}",
            f"-DexcludeTransitive={str(not transitive).lower()}",
        )

    digest = hashlib.sha256(repr((coordinates, transitive)).encode()).hexdigest()[:8]
    return cached(f"{coordinates[0].split(':', 1)[1]}-{digest}", download)


def maven_file(coordinate: str) -> Path:
    """The one file `group:artifact:version:type:classifier`, such as a program or an archive."""
    copy = ["--batch-mode", "--quiet", "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy"]
    folder = cached(
        coordinate.split(":", 1)[1],
        lambda folder: _run(
            _program("mvn"), *copy, f"-Dartifact={coordinate}", f"-DoutputDirectory={folder}"
        ),
    )
    [file] = folder.iterdir()
    return file


def pypi_package(requirement: str) -> Path:
    """A folder with one PyPI package and none of its dependencies, for the files that it carries."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    return cached(requirement, lambda folder: _run(*install, "--target", folder, requirement))


def _program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise FileNotFoundError(f"this test fetches its server with `{name}`; install it and put it in PATH")
    return path


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
