"""Real servers for the tests and benchmarks, one module for each."""
