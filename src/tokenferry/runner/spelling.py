"""Tokens turned into text as they come."""

from collections.abc import Callable
from typing import Final

_CONTEXT: Final = 4  # a character is at most four bytes, so at most four tokens


class Speller:
    """Decodes each token after those before it, and never gives out part of a character.

    mlx-lm's own detokenizers drop a leading space, which glues a continued answer to its start.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        self._window = prompt[-_CONTEXT:]
        self._said = len(decode(self._window))
        self._shorten()

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip("\ufffd")
        new = whole[self._said :]
        self._said += len(new)
        if whole == text:
            self._shorten()
        return new

    def _shorten(self) -> None:
        """Cut at a character's edge, since a byte-fallback decoder garbles a run cut elsewhere."""
        for size in range(1, len(self._window)):
            if (kept := self._decode(self._window[-size:])) and "\ufffd" not in kept:
                self._window, self._said = self._window[-size:], len(kept)
                return
