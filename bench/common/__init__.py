"""What the benchmarks share: options, measurement and the report."""

from .compare import Result, compare, parser
from .measure import Finished, in_fresh_process, peak_memory, run_measured

__all__ = ["Finished", "Result", "compare", "in_fresh_process", "parser", "peak_memory", "run_measured"]
