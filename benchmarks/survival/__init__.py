"""Benchmarks of failover and scheduling: `chaos`, `slow_links`, `fleet` and `decisions`."""
