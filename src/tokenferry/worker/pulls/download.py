"""One pull under way: how far it is, whether it still fits, and why it failed."""

from typing import Final, NamedTuple

import trio

from tokenferry.link.pulls import MAX_BYTES, NO_SUCH_MODEL, Holding, gigabytes
from tokenferry.worker.pulls.library import PullLine

#: Ollama retries a stalled download for ever.
_STALL_SECONDS: Final = 600.0
#: By words in Ollama's error, what the relay is told. The error itself may hold the host's paths.
_CAUSES: Final = {
    ("no space left", "not enough space", "quota exceeded"): "the disk is full",
    ("manifest: file does not exist",): NO_SUCH_MODEL,
    ("newer version", "requires ollama"): "the model needs a newer Ollama",
    ("digest mismatch",): "the download was damaged",
    ("x509", "tls:", "https client"): "the registry has no certificate that Ollama trusts",
    ("unauthorized", "manifest: 401", "manifest: 403"): "the registry refused access",
    ("dial tcp", "proxyconnect", "max retries", "timeout"): "the registry cannot be reached",
    ("permission denied", "read-only file"): "Ollama may not write to its models folder",
}


def cause_of(error: str) -> str:
    found = (cause for words, cause in _CAUSES.items() if any(w in error.lower() for w in words))
    return next(found, "Ollama could not pull it; the worker's output says why")


class Space(NamedTuple):
    """In bytes, for one model."""

    disk: int
    #: Zero if it is not known.
    memory: int

    def objection(self, size: int, peak: int) -> str | None:
        """`peak` is the disk that it takes during the pull."""
        if 0 < self.memory < size:
            return f"it takes {gigabytes(size)}, and the memory is {gigabytes(self.memory)}"
        if (most := max(size, peak)) > self.disk:
            left = gigabytes(max(self.disk, 0))
            return f"it takes {gigabytes(most)}, and {left} is left of --pull-budget-gb"
        return None


class Download:
    def __init__(self, name: str, space: Space, old_stamp: str | None, old_size: int) -> None:
        """The old copy, if this is an update, stays on the disk until the new one is whole."""
        self.name, self.space, self.old_stamp, self._old_size = name, space, old_stamp, old_size
        self.scope = trio.CancelScope()
        self.succeeded = False
        self.problem: str | None = None
        #: Ollama's own words for it.
        self.error = ""
        #: Ollama is past the point where hanging up is sure to stop it.
        self.finishing = False
        #: Someone else has made a model of this name meanwhile.
        self.contested = False
        self._layers: dict[str, PullLine] = {}
        #: Those that were not on the disk already.
        self._fetched: set[str] = set()
        self._moved = trio.current_time()

    @property
    def total(self) -> int:
        return min(sum(layer.total for layer in self._layers.values()), MAX_BYTES)

    @property
    def fetched(self) -> dict[str, int]:
        return {digest: self._layers[digest].completed for digest in self._fetched}

    def holding(self) -> Holding:
        completed = sum(layer.completed for layer in self._layers.values())
        return Holding("pulling", min(max(completed, 0), self.total), self.total)

    def take(self, line: PullLine) -> None:
        if line.error:
            self.problem, self.error = self.problem or cause_of(line.error), line.error
        elif line.digest:
            if line != self._layers.get(line.digest):
                self._layers[line.digest], self._moved = line, trio.current_time()
            if line.completed < line.total:
                self._fetched.add(line.digest)
            peak = self._old_size + sum(self._layers[each].total for each in self._fetched)
            if objection := self.space.objection(self.total, peak):
                self.stop(objection)
        self.finishing |= line.status.startswith(("verifying", "writing", "success"))
        self.succeeded |= line.status == "success"

    def watch(self, stamp: str | None) -> None:
        """`stamp` is that of what Ollama now lists under this name."""
        if self.finishing:
            return
        if self.contested:  # a look later, so it was not this pull, with its last lines unread
            self.stop()
        elif trio.current_time() - self._moved > _STALL_SECONDS:
            self.stop("the download stalled")
        self.contested |= stamp != self.old_stamp

    def stop(self, problem: str | None = None) -> None:
        if not (self.finishing or self.scope.cancel_called):
            self.problem = problem
            self.scope.cancel()
