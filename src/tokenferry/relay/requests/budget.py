"""A bound on the memory that all requests' bodies and replies hold together."""

from types import TracebackType
from typing import Self

from tokenferry.turn.failure import Failure, Kind


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0


class Hold:
    """One request's share. It grows as bytes arrive, so a mere announcement takes none."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def grow(self, size: int, *, times: int = 1) -> None:
        """A reply may take the total to several `times` the limit, so uploads never end one."""
        if self._budget.held + size > self._budget.limit * times:
            message = "the relay is holding too many large requests; try again shortly"
            raise Failure(Kind.UNAVAILABLE, message, retry_after=2)
        self._budget.held += size
        self.size += size

    def shrink_to(self, size: int) -> None:
        self._budget.held -= self.size - size
        self.size = size

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.shrink_to(0)
