"""Counting a JSON text's values without making them."""

import re
from typing import Final

from msgspec import DecodeError

STEP: Final = 2**17
#: Room for 2,048 inputs of 1,200 token ids each.
MAX_VALUES: Final = 2_500_000
#: Strings, names, arrays and objects cost far more than numbers. An agent's history has about 15
#: of them a message.
MAX_NON_NUMBERS: Final = 500_000
#: Far enough below Python's recursion limit that whatever was read can be walked and written.
MAX_DEPTH: Final = 128
#: Bytes of memory for each, with its part of the neutral request.
_VALUE_COST: Final = 48
_NON_NUMBER_COST: Final = 160

_NOT_STRUCTURE: Final = bytes(set(range(256)).difference(b'"[]{},'))
_WIDE_ESCAPE: Final = re.compile(rb"\\u(?!00)")


class OverLimit(DecodeError):
    """Its message completes "the JSON has ..."."""


def step_from(text: bytes, start: int, size: int) -> bytes:
    """The next bytes, with escaped quotes and backslashes blanked, so that any quote is a real one.

    It may be a byte short, so as not to part a backslash from what it escapes.
    """
    step = text[start : start + size]
    if b"\\" in step:
        step = step.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        if start + size < len(text):
            step = step.removesuffix(b"\\")
    return step


def structure_of(step: bytes, in_string: bool = False) -> tuple[bytes, int]:
    """A step's commas and brackets that are outside strings, and its number of quotes."""
    parts = step.translate(None, _NOT_STRUCTURE).split(b'"')
    return b"".join(parts[in_string::2]), len(parts) - 1


class Census:
    """Each method raises `OverLimit` as soon as there are too many values."""

    def __init__(self, most_non_numbers: int = MAX_NON_NUMBERS) -> None:
        self._most_non_numbers = most_non_numbers
        self._values = self._containers = self._quotes = self._text = 0

    @property
    def parsed_size(self) -> int:
        """About how many bytes of memory all that was added takes once it is parsed."""
        non_numbers = self._containers + self._quotes // 2
        return self._text + self._values * _VALUE_COST + non_numbers * _NON_NUMBER_COST

    def add(self, text: bytes) -> None:
        at, in_string = 0, False
        # One emoji makes Python keep its whole string in four bytes a character.
        unbroken, width = 0, 1
        while step := step_from(text, at, STEP):
            at, unbroken = at + len(step), unbroken + len(step)
            if not step.isascii() or (b"\\" in step and _WIDE_ESCAPE.search(step)):
                width = 4
            if not in_string or b'"' in step:
                structure, quotes = structure_of(step, in_string)
                self.count(structure, quotes)
                in_string ^= quotes % 2 == 1
                self._text, unbroken, width = self._text + unbroken * width, 0, 1
        self._text += unbroken * width

    def count(self, structure: bytes, quotes: int) -> None:
        containers = structure.count(b"[") + structure.count(b"{")
        self._containers += containers
        self._quotes += quotes
        self._values += containers + structure.count(b",")  # one or the other precedes each value
        if self._containers + self._quotes // 2 > self._most_non_numbers:
            raise OverLimit(f"more than {self._most_non_numbers:,} strings, arrays and objects")
        if self._values > MAX_VALUES:
            raise OverLimit(f"more than {MAX_VALUES:,} values")
