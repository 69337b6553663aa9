"""Reading a request's body without holding up other streams."""

from collections.abc import Callable
from typing import Final, TypeVar

import trio

T = TypeVar("T")
_INLINE: Final = 256 * 1024


async def read_aside(body: bytes, read: Callable[..., T], *arguments: object) -> T:
    """Call `read`, in a thread if `body` is large enough to be worth one."""
    if len(body) <= _INLINE:
        return read(*arguments)
    return await trio.to_thread.run_sync(read, *arguments)
