"""turngym beside its peers. `python -m benchmarks --help` lists the suites; docs/performance.md has the method."""
