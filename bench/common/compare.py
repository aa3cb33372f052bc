"""Runs Lakefeed and its peers in turn, checks that they agree, and prints the figures."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    """One run of one system."""

    seconds: float
    peak_bytes: int
    answer: object
    """A summary of what the system computed. It must be equal in every run of every system."""


def parser(description: str | None, runs: int = 3, warmups: int = 1) -> argparse.ArgumentParser:
    """The options that `compare` needs. A benchmark may add its own."""
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("--runs", type=int, default=runs, help=f"timed runs of each (default {runs})")
    options.add_argument("--warmups", type=int, default=warmups, help=f"runs before (default {warmups})")
    options.add_argument("--scale", type=float, default=1, help="size of the input (default 1)")
    options.add_argument("--only", nargs="+", metavar="SYSTEM", help="run only these, such as `lakefeed`")
    options.add_argument("--keep", action="store_true", help="leave each run's folder, and print where")
    return options


def compare(
    systems: Mapping[str, Callable[[Path], Result]],
    options: argparse.Namespace,
    amount: int,
    unit: str = "rows",
    expected: object = None,
) -> None:
    """Gives each system an empty folder for each run. Ratios are against the first system.

    `amount` is the work in one run, in `unit`. Answers must equal `expected`, or else the first one.
    """
    names = options.only or list(systems)
    if unknown := set(names) - set(systems):
        sys.exit(f"no system is named {', '.join(unknown)}; choose from {', '.join(systems)}")

    timed: dict[str, list[Result]] = {name: [] for name in names}
    for run in range(-options.warmups, options.runs):
        for name in names:
            result = _run_once(systems[name], options.keep)
            label = f"run {run + 1}" if run >= 0 else "warm-up"
            print(f"{name}, {label}: {result.seconds:.3f} s", file=sys.stderr)
            expected = result.answer if expected is None else expected
            if result.answer != expected:
                sys.exit(
                    f"{name} disagrees:\n  got      {result.answer!r:.900}\n  expected {expected!r:.900}"
                )
            if run >= 0:
                timed[name].append(result)
    if options.runs > 0:
        _report(timed, amount, unit)


def _run_once(system: Callable[[Path], Result], keep: bool) -> Result:
    # Otherwise one system's unwritten pages would be charged to the next one's fsync.
    os.sync()
    if keep:
        kept = tempfile.mkdtemp(prefix="lakefeed-bench-")
        print(f"keeping {kept}", file=sys.stderr)
        return system(Path(kept))
    with tempfile.TemporaryDirectory(prefix="lakefeed-bench-") as folder:
        return system(Path(folder))


def _report(timed: Mapping[str, list[Result]], amount: int, unit: str) -> None:
    medians = {name: statistics.median(run.seconds for run in runs) for name, runs in timed.items()}
    first = next(iter(timed))
    print(f"\n| System | Median | Range | {unit}/s | Peak memory | Time against {first} |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, runs in timed.items():
        seconds = [run.seconds for run in runs]
        print(
            f"| {name} | {medians[name]:.3f} s | {min(seconds):.3f} to {max(seconds):.3f} s "
            f"| {amount / medians[name]:,.0f} | {max(run.peak_bytes for run in runs) / 1e6:,.0f} MB "
            f"| {medians[name] / medians[first]:.2f}x |"
        )
    print(f"\n{amount:,} {unit} a run, on {len(os.sched_getaffinity(0))} cores. All answers agree.")
