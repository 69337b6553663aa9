"""The frames between relay and worker, their limits and their credit. See docs/link.md."""
