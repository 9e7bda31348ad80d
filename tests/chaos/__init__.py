"""Faults on the real graph, with no client retries. `make chaos` runs them in full, and the test suite in short."""
