"""The lines of `/api/pull`, from which Ollama's clients draw their progress bars."""

import hashlib
import itertools

from tokenferry.turn.request import Json


class PullProgress:
    """A client fixes a bar's length when it first sees it, so a total that grows gets a new bar."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._ends = [0]

    def lines(self, completed: int, total: int) -> list[Json]:
        if total > self._ends[-1]:
            self._ends.append(total)
        bars = [self._bar(start, end, completed) for start, end in itertools.pairwise(self._ends)]
        return bars or [{"status": "pulling manifest"}]

    def last_lines(self, total: int) -> list[Json]:
        return [*self.lines(max(total, self._ends[-1]), total), {"status": "success"}]

    def _bar(self, start: int, end: int, completed: int) -> Json:
        digest = hashlib.sha256(f"{self._model} {start}".encode()).hexdigest()
        return {
            "status": f"pulling {digest[:12]}",
            "digest": f"sha256:{digest}",
            "total": end - start,
            "completed": min(max(completed, start), end) - start,
        }
