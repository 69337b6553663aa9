"""A runner's replies, read into events."""

from typing import Any, Final

from msgspec import Struct, json

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.framing import Lines, WholeBody
from tokenferry.dialects.mlx.keys import decode_folded, fold
from tokenferry.dialects.mlx.markup import Markup, Piece
from tokenferry.dialects.reader import Reader
from tokenferry.dialects.stops import Scanner
from tokenferry.turn.events import Count, Usage
from tokenferry.turn.request import Request, Text, Thinking

_LENGTH: Final = 1


class _Line(Struct, rename=fold, gc=False):
    content: str = ""
    done: bool = False
    done_reason: int = 0
    prompt_eval_count: Count = 0
    prompt_cached_count: Count = 0
    eval_count: Count = 0
    eval_duration: int = 0
    error: Any = None

    def usage(self) -> Usage | None:
        if not (self.prompt_eval_count or self.eval_count):
            return None
        return Usage(self.prompt_eval_count, self.eval_count, self.prompt_cached_count)


class CompletionReader(Reader):
    """At a stop string it finishes while the runner still writes; hanging up stops the runner."""

    dialect = "mlx.completions"
    framing = Lines

    def __init__(self, request: Request, *, early: bool, prompt: str) -> None:
        super().__init__(request)
        self._early = early
        self._stops = Scanner(request.stop)
        self._markup = Markup(request, prompt)
        self._last = _Line()
        self._count = 0

    def read(self, payload: bytes) -> None:
        self._last = _Line()  # counts that are followed by a broken line were not the end
        line = decode_folded(payload, _Line)
        if line.error:
            raise read_error(line.error)
        self._last = line
        text, stop, _ = self._stops.feed(line.content)
        self._pass_on(self._markup.feed(text))
        if stop:
            self._pass_on(self._markup.end(cut=False))
            self.finish("stop", line.usage(), stop_sequence=stop)
        elif line.done:
            self._finish(line)

    def closed(self) -> None:
        """The early version never says `done`, but only its last line has counts."""
        if self._early and (self._last.usage() or self._last.eval_duration):
            self._finish(self._last)

    def _finish(self, line: _Line) -> None:
        cut = line.done_reason == _LENGTH
        self._pass_on(self._markup.feed(self._stops.held) + self._markup.end(cut=cut))
        self.finish("length" if cut else "stop", line.usage())

    def _pass_on(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if isinstance(piece, Text):
                self.say(None, piece.text)
            elif isinstance(piece, Thinking):
                self.say(piece.text, None)
            elif self._count == 0 or self.request.parallel_calls is not False:
                self._count += 1
                self.calls.add(self._count, None, piece.name, piece.arguments)
                self.calls.flush(ended=True)


class TokenizeReader(Reader):
    dialect = "mlx.tokenize"
    framing = WholeBody

    def read(self, payload: bytes) -> None:
        tokens = json.decode(payload, type=list[int] | None)  # Go writes an empty list as null
        self.finish("stop", Usage(input=len(tokens or ())))
