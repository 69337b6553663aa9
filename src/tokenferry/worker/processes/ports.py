"""Where a child may listen."""

import socket


def free_port() -> int:
    """A loopback port that is free now. Engines take a number, so it cannot be held for them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
