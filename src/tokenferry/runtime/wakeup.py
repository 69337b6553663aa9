"""Waking one task from plain code."""

import trio
from trio.lowlevel import Abort, Task


class Wakeup:
    """A channel with room for one signal: any number of calls wake the waiter once.

    Each request makes several, and Trio's memory channel is far dearer to make and to wait on.
    """

    def __init__(self) -> None:
        self._pending = False
        self._waiters: list[Task] = []

    def __call__(self) -> None:
        if self._waiters and not self._pending:
            trio.lowlevel.reschedule(self._waiters.pop(0))
        self._pending = True

    async def wait(self) -> None:
        """If this is cancelled, a signal that has come stays for the next call."""
        if self._pending:
            await trio.lowlevel.checkpoint()
        else:
            task = trio.lowlevel.current_task()

            def abort(_: object) -> Abort:
                self._waiters.remove(task)
                return Abort.SUCCEEDED

            self._waiters.append(task)
            await trio.lowlevel.wait_task_rescheduled(abort)
        self._pending = False
