"""Finding stop sequences and tags in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class Scanner:
    """The first needle to be completed wins, so the result is the same however text is divided."""

    def __init__(self, needles: Iterable[str]) -> None:
        self._needles = sorted(set(filter(None, needles)))
        self._longest = max(map(len, self._needles), default=0)
        #: The end of the text so far, which may yet turn out to begin a needle.
        self.held = ""

    def feed(self, piece: str) -> tuple[str, str | None, str]:
        """Like `str.partition`: text that is safe to pass on, the needle found, what follows it."""
        text, self.held = self.held + piece, ""
        found = [(at + len(n), at) for n in self._needles if (at := text.find(n)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if self._begins_needle(text[start:]):
                self.held = text[start:]
                return text[:start], None, ""
        return text, None, ""

    def _begins_needle(self, text: str) -> bool:
        at = bisect_left(self._needles, text)
        return at < len(self._needles) and self._needles[at].startswith(text)


class StopScanner:
    """Applies the stop sequences that an engine cannot be given."""

    def __init__(self, stops: list[str]) -> None:
        self._scanner = Scanner(stops)
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """Return the text that is safe to send. Once `found` is set, the answer is over."""
        safe, stop, _ = self._scanner.feed(text)
        self.found = stop or self.found
        return safe

    def release(self) -> str:
        held, self._scanner.held = self._scanner.held, ""
        return held
