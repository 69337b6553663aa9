"""Benchmarks of failover and scheduling: `chaos`, `fleet` and `decisions`."""
