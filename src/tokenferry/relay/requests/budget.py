"""Bounds on the memory that requests hold, kept so that nobody can use up another's part."""

from typing import Final, Self

from tokenferry.turn.failure import Failure, Kind

#: Once this much of a pool is in use, the rest is for those who hold no more than `_MODEST` of it.
_CROWDED: Final = 3 / 4
_MODEST: Final = 1 / 8


class MemoryPool:
    def __init__(self) -> None:
        self.limit = self.held = 0
        #: By whoever is answerable for them: a caller, or an untrusted worker.
        self.holds: dict[str, set[Hold]] = {}


class Budget:
    """Three pools, so that neither uploads nor strangers' workers can end others' answers."""

    def __init__(self, limit: int) -> None:
        self.bodies, self.replies, self.untrusted_replies = (MemoryPool() for _ in range(3))
        self.limit = limit

    @property
    def limit(self) -> int:
        return self.bodies.limit

    @limit.setter
    def limit(self, limit: int) -> None:
        self.bodies.limit = self.replies.limit = limit
        self.untrusted_replies.limit = limit // 2

    @property
    def held(self) -> int:
        return self.bodies.held + self.replies.held + self.untrusted_replies.held


class Hold:
    """One request's share. It grows as bytes arrive, so a Content-Length alone takes none."""

    def __init__(self, budget: Budget, party: str = "", pool: MemoryPool | None = None) -> None:
        self.budget = budget
        self.pool = pool or budget.bodies
        self.size = 0
        self._party = party

    def grow(self, size: int, *, times: int = 1) -> None:
        """Raises above `times` the limit, or sooner for a party that already holds much."""
        pool = self.pool
        if not self.size:
            pool.holds.setdefault(self._party, set()).add(self)
        if pool.held + size > pool.limit * times * _CROWDED and not self._may_crowd(size, times):
            message = "the relay is holding too many large requests; try again shortly"
            raise Failure(Kind.UNAVAILABLE, message, retry_after=2)
        pool.held += size
        self.size += size

    def count(self, size: int) -> None:
        """As `grow`, for a little more that is held already and so cannot be refused."""
        self.pool.held += size
        self.size += size

    def _may_crowd(self, size: int, times: int) -> bool:
        limit, own = self.pool.limit * times, self.pool.holds[self._party]
        modest = len(own) == 1 or sum(hold.size for hold in own) + size <= limit * _MODEST
        return modest and self.pool.held + size <= limit

    def shrink_to(self, size: int) -> None:
        self.pool.held -= self.size - size
        self.size = size
        if not size and (own := self.pool.holds.get(self._party)):
            own.discard(self)
            if not own:
                del self.pool.holds[self._party]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shrink_to(0)
