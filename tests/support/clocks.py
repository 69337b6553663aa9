"""Keeping the wall clock and the machine's load out of a test's result."""

import time

import trio

_DAY = 86400


class SteadyClock(trio.abc.Clock):
    """A clock for Trio that runs at the real pace, for the sockets' sake, and can jump.

    It counts at most `LONGEST_STEP` between two readings. So the time for which a busy machine
    keeps the process waiting does not bring a deadline nearer: only jumps and idle waits do.
    """

    LONGEST_STEP = 0.01

    def __init__(self):
        #: 0 stops it, except for jumps.
        self.rate = 1
        self._now = 0.0
        self.start_clock()

    def start_clock(self):
        self._read_at = time.monotonic()

    def current_time(self):
        before, self._read_at = self._read_at, time.monotonic()
        self._now += min(self._read_at - before, self.LONGEST_STEP) * self.rate
        return self._now

    def deadline_to_sleep_time(self, deadline):
        return min(deadline - self.current_time(), self.LONGEST_STEP)

    def jump(self, seconds):
        self._now += seconds


def stay_clear_of_midnight(seconds=120):
    """If the UTC day ends within `seconds`, wait for the next. Quotas and usage go by that day."""
    if (left := _DAY - time.time() % _DAY) < seconds:
        time.sleep(left + 1)
