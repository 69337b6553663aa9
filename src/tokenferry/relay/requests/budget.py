"""A bound on the memory that all requests' bodies and replies hold together."""

from typing import Self

from tokenferry.turn.failure import Failure, Kind


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0


class Hold:
    """One request's share. It grows as bytes arrive, so a Content-Length alone takes none."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def grow(self, size: int, *, times: int = 1) -> None:
        """Raises above `times` the limit. Replies get more than 1, so uploads cannot end them."""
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

    def __exit__(self, *_: object) -> None:
        self.shrink_to(0)
