"""A caller's limits: requests at once, requests a minute and tokens a day.

A request reserves its prompt and its longest answer before it runs, and is held to that. So a quota
holds however many requests run at once, give or take the error in estimating their prompts.
"""

import time
from collections import Counter
from types import TracebackType
from typing import Final, Self

from tokenferry.pipeline.request import ClientRequest
from tokenferry.relay.access.caller import Caller
from tokenferry.relay.access.window import Windows
from tokenferry.relay.store.usage import day_of
from tokenferry.turn.failure import Failure, Kind

#: A request that sets no limit of its own may have this much of what is left of the quota, or this
#: many tokens if that is more. Reserving it all would allow one request at a time.
OPEN_ENDED_PART: Final = 32
OPEN_ENDED_TOKENS: Final = 4096


def too_many_at_once(limit: int) -> Failure:
    return Failure(Kind.RATE_LIMITED, f"your limit is {limit} requests at once", retry_after=1)


def too_many_a_minute(limit: int, seconds: int) -> Failure:
    return Failure(
        Kind.RATE_LIMITED, f"your limit is {limit} requests a minute", retry_after=seconds
    )


def out_of_tokens(limit: int, *, only_reserved: bool) -> Failure:
    if only_reserved:
        message = f"your running requests hold the rest of your {limit} tokens a day"
        return Failure(Kind.RATE_LIMITED, message, retry_after=5)
    message = f"too little is left of your {limit} tokens a day; the day ends at 00:00 UTC"
    return Failure(Kind.RATE_LIMITED, message, retry_after=86400 - int(time.time()) % 86400)


class Allowance:
    """One request's part of its caller's limits. Leaving the block returns what is unused."""

    def __init__(self, meter: "Meter", caller: Caller) -> None:
        self._meter = meter
        self.caller = caller
        self.entered = False
        self.reserved = 0
        self.used = 0
        self._left = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave()

    def _leave(self) -> None:
        if not self._left:
            self._left = True
            self._meter.leave(self)

    async def settle(self, used: int) -> None:
        """Leave before the reply's last byte, as the client may ask again the moment it has it."""
        self.used = used
        self._leave()
        await self._meter.settle(self.caller.id)

    async def enter(self) -> None:
        """Count the request, before its body is read."""
        await self._meter.enter(self)

    async def fit(self, ask: ClientRequest, most_output: int | None) -> None:
        """Lower the request's token limit to what the relay and the caller's quota allow."""
        generating = ask.operation == "generate" and ask.max_tokens != 0  # 0 only scores a prompt
        if generating and most_output:
            ask.max_tokens = min(ask.max_tokens or most_output, most_output)
        if self.caller.terms.tokens_per_day and ask.operation != "count":
            wanted = (ask.max_tokens and ask.max_tokens * ask.choices) if generating else 0
            granted = await self._meter.reserve(self, ask.measure.tokens, wanted)
            if generating:
                ask.max_tokens = min(max(granted // ask.choices, 1), 2**31)


class Meter:
    """Counts in this process. The day's tokens start from what the store holds."""

    def __init__(self, spent_today: dict[str, int]) -> None:
        self._running: Counter[str] = Counter()
        self._reserved: Counter[str] = Counter()
        self._day = day_of(time.time())
        self._spent = Counter(spent_today)
        self._minutes = Windows()

    def allowance(self, caller: Caller) -> Allowance:
        return Allowance(self, caller)

    async def enter(self, allowance: Allowance) -> None:
        id, terms = allowance.caller.id, allowance.caller.terms
        if terms.concurrent and self._running[id] >= terms.concurrent:
            raise too_many_at_once(terms.concurrent)
        if (limit := terms.requests_per_minute) and (seconds := self._minutes.wait(id, limit)):
            raise too_many_a_minute(limit, seconds)
        self._count_entry(allowance)

    def _count_entry(self, allowance: Allowance) -> None:
        if allowance.caller.terms.requests_per_minute:
            self._minutes.add(allowance.caller.id)
        self._running[allowance.caller.id] += 1
        allowance.entered = True

    async def reserve(self, allowance: Allowance, prompt: int, output: int | None) -> int:
        """Reserve a prompt and up to `output` tokens more. Returns how many more."""
        id, limit = allowance.caller.id, allowance.caller.terms.tokens_per_day or 0
        unspent = limit - self._today()[id] - prompt
        left, least = unspent - self._reserved[id], int(output != 0)
        if left < least:
            raise out_of_tokens(limit, only_reserved=unspent >= least)
        if output is None:
            output = max(left // OPEN_ENDED_PART, OPEN_ENDED_TOKENS)
        if min(output, unspent) > left:  # rather than cut this answer short for others' sake
            raise out_of_tokens(limit, only_reserved=True)
        self._count_reserved(allowance, prompt + min(output, left))
        return min(output, left)

    def _count_reserved(self, allowance: Allowance, tokens: int) -> None:
        allowance.reserved = tokens
        self._reserved[allowance.caller.id] += tokens

    def leave(self, allowance: Allowance) -> None:
        id = allowance.caller.id
        if allowance.used and (allowance.caller.key or allowance.reserved):
            self._today()[id] += allowance.used
        for counts, amount in (
            (self._running, allowance.entered),
            (self._reserved, allowance.reserved),
        ):
            counts[id] -= amount
            if not counts[id]:
                del counts[id]

    async def settle(self, caller: str) -> None:
        """Return once every relay would count the caller's requests as this one does."""

    def _today(self) -> Counter[str]:
        if (day := day_of(time.time())) != self._day:
            self._day, self._spent = day, Counter()
        return self._spent
