"""Whether a failed request is tried again, and where not."""

import hashlib
from collections import OrderedDict
from typing import Final

import trio

from tokenferry.scheduler import Engine
from tokenferry.turn.failure import Failure, Fault, Kind

#: However much progress each makes.
_MOST_ATTEMPTS: Final = 16
#: One engine's death may be chance. After two, the request is the likelier cause.
_MOST_DEATHS: Final = 2
_QUARANTINE_SECONDS: Final = 60.0
_QUARANTINE_SIZE: Final = 1024
_LOST: Final = (Kind.WORKER_LOST, Kind.WORKER_SILENT)
#: After these the same engine may soon be well again, so it is worth waiting for.
_PASSING: Final = (*_LOST, Kind.ENGINE_DIED, Kind.ENGINE_UNREACHABLE, Kind.DECLINED)


class Quarantine:
    """Bodies that have just crashed engines. SDKs resend on a 5xx, which would crash the rest."""

    def __init__(self) -> None:
        self._until: OrderedDict[bytes, float] = OrderedDict()

    def add(self, body: bytes) -> None:
        self._until[hashlib.sha256(body).digest()] = trio.current_time() + _QUARANTINE_SECONDS
        if len(self._until) > _QUARANTINE_SIZE:
            self._until.popitem(last=False)

    def check(self, body: bytes) -> None:
        while self._until and next(iter(self._until.values())) <= trio.current_time():
            self._until.popitem(last=False)
        if self._until and hashlib.sha256(body).digest() in self._until:
            message = "this request has just crashed two engines, so it is refused for a minute"
            raise Failure(Kind.QUARANTINED, message)


class Retries:
    def __init__(self, attempts: int) -> None:
        self._fruitless_left: float = attempts
        self._deaths = 0
        self._silent_deaths = 0
        self.count = 0
        self.last: Failure | None = None
        self._failed_at = 0.0
        self.avoid: frozenset[int] = frozenset()

    def allow(self, failure: Failure, engine: Engine, *, progress: bool) -> bool:
        """Note a failed attempt. `progress` is whether it had produced any tokens.

        An untrusted worker's word that the request is bad, or crashed its engine, is not taken.
        """
        self.count += 1
        self.last, self._failed_at = failure, trio.current_time()
        self.avoid |= {engine.id}
        died = failure.kind is Kind.ENGINE_DIED and engine.trusted
        self._deaths += died
        self._silent_deaths += died and not progress
        fault = failure.kind.fault
        # A worker that vanishes mid-answer or declines outright says nothing about the request.
        if not (failure.kind is Kind.DECLINED or (progress and failure.kind in _LOST)):
            # A frozen worker draws requests until it is found, so most of those it held came later.
            self._fruitless_left -= 0.5 if failure.kind is Kind.WORKER_SILENT else 1
        return (
            (fault is Fault.WORKER or (fault is Fault.CLIENT and not engine.trusted))
            and self._fruitless_left > 0
            and self._deaths < _MOST_DEATHS
            and self.count < _MOST_ATTEMPTS
        )

    def discount_wait(self, failure: Failure) -> None:
        """The time since the engine asked for a wait has been waited already."""
        if failure is self.last and failure.retry_after:
            waited = int(trio.current_time() - self._failed_at)
            failure.retry_after = max(failure.retry_after - waited, 1)

    @property
    def poisonous(self) -> bool:
        return self._silent_deaths >= _MOST_DEATHS

    @property
    def may_come_back(self) -> bool:
        return self.last is not None and self.last.kind in _PASSING
