"""Many relays as one, on Valkey. See docs/cluster.md."""
