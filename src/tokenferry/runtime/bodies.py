"""Working on a large request or reply without holding up other streams."""

import sys
from collections.abc import Callable
from typing import Final, TypeVar

import trio
from trio.lowlevel import RunVar

from tokenferry.dialects.large.dumping import in_steps

T = TypeVar("T")
_TINY: Final = 4096
#: A body within all of these takes a few milliseconds at most, whatever it holds.
_MOST_BYTES: Final = 256 * 1024
_MOST_OBJECTS: Final = 600
_MOST_COMMAS: Final = 6000
#: Work on up to this much has a turn of its own, so that it never waits for a huge body.
_MODERATE: Final = 2 * 2**20
#: The event loop gives up the interpreter's lock at each system call, and then waits this long for
#: a busy thread to give it back. Python's own 5 ms would add up to pauses of half a second.
_SWITCH_SECONDS: Final = 0.0001

_turns: Final = RunVar[tuple[trio.Lock, trio.Lock] | None]("turns")


def is_light(body: bytes) -> bool:
    """Whether the event loop can afford to read it."""
    return len(body) <= _TINY or (
        len(body) <= _MOST_BYTES
        and _has_at_most(body, b"{", _MOST_OBJECTS)
        and _has_at_most(body, b",", _MOST_COMMAS)
    )


def _has_at_most(body: bytes, byte: bytes, most: int) -> bool:
    """`replace` skips from one to the next, which is several times quicker than `count`."""
    return len(body) - len(body.replace(byte, b"", most + 1)) <= most


def turn_for(size: int) -> trio.Lock:
    """Heavy work takes turns. More threads would end no sooner, and crowd out the event loop."""
    if (turns := _turns.get(None)) is None:
        _turns.set(turns := (trio.Lock(), trio.Lock()))
    return turns[size > _MODERATE]


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    """For work that computes, and that makes no long call into C. It is never abandoned."""

    def run() -> T:
        in_steps.set(True)  # in the thread's own copy of the context
        return work(*arguments)

    sys.setswitchinterval(_SWITCH_SECONDS)
    return await trio.to_thread.run_sync(run)


async def run_aside(size: int, work: Callable[..., T], *arguments: object) -> T:
    """Call `work`, which deals with about `size` bytes, in a thread when its turn comes."""
    async with turn_for(size):
        return await in_thread(work, *arguments)


async def read_aside(body: bytes, read: Callable[..., T], *arguments: object) -> T:
    """Call `read`, in a thread if `body` is heavy enough to be worth one."""
    if is_light(body):
        return read(*arguments)
    return await run_aside(len(body), read, *arguments)
