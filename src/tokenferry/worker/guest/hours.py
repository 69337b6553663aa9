"""The hours in which a worker shares its machine, read from what its owner wrote.

They are compared with the clock on the wall, so they need no rule for summer time.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from itertools import groupby
from typing import Final

from tokenferry.runtime.settings import UsageError

_DAY: Final = 24 * 60
_WEEK: Final = 7 * _DAY
_LONGEST_TEXT: Final = 2000
_NAMES: Final = "monday tuesday wednesday thursday friday saturday sunday".split()
_GROUPS: Final = {"weekday": range(5), "weekend": range(5, 7), "daily": range(7)}
#: Other ways to write a thing, each with the way that the patterns below expect.
_SPELLINGS: Final = {
    r"\s*(?:[-\u2010-\u2015]|\b(?:to|until|till|through)\b)\s*": "-",
    r"\s*([ap])\.?m\b\.?": r"\1m",
    r"\bnoon\b": "12pm",
    r"\bmidnight\b": "12am",
    r"\ball[ -]day\b": "0:00-24:00",
    r"\bevery ?day\b": "daily",
    r"\b(?:and|on|from)\b|[,&]|(?<=[a-z])[:.]": " ",
}
_TIME: Final = re.compile(r"([0-9]{1,2})(?:[:.]?([0-5][0-9]))?(am|pm)?")
_EXAMPLE: Final = "write them like 'mon-fri 18:00-08:00; weekends'"


class Hours:
    """A range that passes midnight belongs to the day on which it begins."""

    def __init__(self, text: str) -> None:
        self._open = bytearray(_WEEK)  # a flag for each minute from Monday's first
        try:
            if len(text) > _LONGEST_TEXT:
                raise ValueError(f"they may be {_LONGEST_TEXT} characters long at most")
            for part in re.split(r"[;\n]", text.lower()):
                for days, ranges in _rules(part):
                    self._add(days, ranges)
            if not any(self._open):
                raise ValueError(f"they name no time; {_EXAMPLE}")
        except ValueError as problem:
            raise UsageError(f"cannot read `hours`: {problem}") from None

    def _add(self, day_words: list[str], range_words: list[str]) -> None:
        days = {day for word in day_words for day in _days(word)} or range(7)
        for start, length in set(map(_range, range_words)) or [(0, _DAY)]:
            for first in (day * _DAY + start for day in days):
                for minute in range(first, first + length):
                    self._open[minute % _WEEK] = True

    def include(self, now: datetime) -> bool:
        return bool(self._open[_minute_of_week(now)])

    def next_change(self, now: datetime) -> str | None:
        """When they next begin or end, like `Mon 08:00`. None if they never end."""
        found = (self._open * 2).find(not self.include(now), _minute_of_week(now))
        return None if found < 0 else _written(found)

    def __str__(self) -> str:
        """Each stretch of the week, so that the owner can see how they were read."""
        starts = [at for at in range(_WEEK) if self._open[at] and not self._open[at - 1]]
        twice = self._open * 2
        stretches = (f"{_written(at)} to {_written(twice.find(False, at))}" for at in starts)
        return ", ".join(stretches) or "always"


def _minute_of_week(now: datetime) -> int:
    return now.weekday() * _DAY + now.hour * 60 + now.minute


def _written(minute: int) -> str:
    return f"{_NAMES[minute // _DAY % 7][:3].title()} {minute // 60 % 24:02}:{minute % 60:02}"


def _rules(text: str) -> Iterator[tuple[list[str], list[str]]]:
    """The words for days and for times of each rule. Either may come first, or be left out."""
    for pattern, usual in _SPELLINGS.items():
        text = re.sub(pattern, usual, text)
    runs = [list(run) for _, run in groupby(text.split(), lambda word: word[0].isdigit())]
    if len(runs) > 2 and len(runs) % 2 and runs[0][0][0].isdigit():
        raise ValueError(f"put ';' before or after {runs[1][0]!r}, to show which times it has")
    for at in range(0, len(runs), 2):
        first, second = [*runs[at : at + 2], []][:2]
        yield (second, first) if first[0][0].isdigit() else (first, second)


def _days(word: str) -> list[int]:
    if group := _GROUPS.get(word.removesuffix("s")):
        return list(group)
    first, dash, last = word.partition("-")
    start, end = _day(first), _day(last if dash else first)
    return [(start + step) % 7 for step in range((end - start) % 7 + 1)]


def _day(word: str) -> int:
    for number, name in enumerate(_NAMES):
        if len(stem := word.removesuffix("s")) >= 2 and name.startswith(stem):
            return number
    raise ValueError(f"{word!r} is not a day or a range of times; {_EXAMPLE}")


def _range(word: str) -> tuple[int, int]:
    """Its first minute, and its length. One that ends when it begins lasts a whole day."""
    first, _, last = word.partition("-")
    start, end = _minute(first, word), _minute(last, word)
    doubtful = [bool(re.fullmatch(r"([1-9]|1[0-2])([:.]..)?", time)) for time in (first, last)]
    if (all(doubtful) and end <= start) or (any(doubtful) and "m" in word):
        raise ValueError(
            f"{word!r} can be read in two ways; give both times am or pm, or write 24-hour times"
            " like 09:00-17:00"
        )
    if start == _DAY:
        start = 0
    return start, (end - start) % _DAY or _DAY


def _minute(time: str, word: str) -> int:
    if found := _TIME.fullmatch(time):
        hour, minute, half = int(found[1]), int(found[2] or 0), found[3]
        if half and 1 <= hour <= 12:
            return (hour % 12 + 12 * (half == "pm")) * 60 + minute
        if not half and hour * 60 + minute <= _DAY:
            return hour * 60 + minute
    raise ValueError(f"{word!r} is not a range of times; {_EXAMPLE}")
