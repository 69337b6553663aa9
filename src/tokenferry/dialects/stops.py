"""Stop sequences applied to a stream, for engines that cannot be given them."""


class StopScanner:
    """Holds back the end of the text for as long as it could be the start of a stop sequence."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """Return the text that is safe to send. Once `found` is set, the answer is over."""
        text, self._held = self._held + text, ""
        # The sequence that ends first wins, as it would have with any other cut of the text.
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            _, start, self.found = min(hits)
            return text[:start]
        safe = min((_opening(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held


def _opening(text: str, stop: str) -> int:
    """Where the longest end of `text` that opens `stop` begins."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
