"""Benchmarks of many relays on one Valkey: `chaos` and `hop`."""
