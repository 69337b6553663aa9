"""Letting workers in."""

import contextlib
from collections.abc import Callable, Iterator

from tokenferry.relay.access.caller import Caller
from tokenferry.relay.fleet import Worker


class Entry:
    def __init__(self, caller: Caller) -> None:
        self.trusted = True

    def admit(self, worker: Worker) -> None:
        """The handshake is over, and this is the worker that it made."""


class Door:
    def __init__(self, check_capacity: Callable[[], None]) -> None:
        self._check_capacity = check_capacity

    @contextlib.contextmanager
    def entering(self, caller: Caller) -> Iterator[Entry]:
        """Hold this for the life of a worker's socket. Raises `Failure` to turn it away."""
        self._check_capacity()
        yield Entry(caller)
