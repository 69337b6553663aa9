"""The parts of `benchmarks.stress`."""
