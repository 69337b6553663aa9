"""The reply of llama.cpp's `/infill`, read from an engine and written for a client."""

import re
from typing import Any, Final

from msgspec import Struct, convert, json

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.extras import others
from tokenferry.dialects.openai.common import error_body
from tokenferry.dialects.reader import Reader
from tokenferry.dialects.wire import objects, section, sse
from tokenferry.dialects.writer import StreamWriter, all_extras, extra_fields, merge_extra
from tokenferry.turn.events import Count, Done, Event, Extra, TextDelta, Usage
from tokenferry.turn.failure import Failure
from tokenferry.turn.reply import Reply, joined
from tokenferry.turn.request import Json, Request

#: The writer's own. The engine's `model` may be a path.
_WRITTEN: Final = ("index", "content", "stop", "model")
_LINE_START: Final = re.compile(r"\n([ \t]*)(?=[^ \t])")


class _Timings(Struct):
    cache_n: int = 0


class _Chunk(Struct):
    content: str
    stop: bool
    stop_type: str = ""
    stopping_word: str = ""
    tokens_evaluated: Count = 0
    tokens_predicted: Count = 0
    timings: _Timings | None = None


class InfillReader(Reader):
    dialect = "llama.infill"

    def read(self, payload: bytes) -> None:
        fields = json.decode(payload, type=Json)
        if fields.get("error"):
            raise read_error(fields)
        chunk, request = convert(fields, _Chunk), self.request
        if request.dialect != self.dialect:
            self.say_logprobs(objects(fields.get("completion_probabilities")))
        elif chunk.stop:  # its `prompt` is all that the model read, which is seldom wanted
            wanted = {path.partition("/")[0] for path in request.reply_options["fields"]}
            unwanted = fields.keys() - wanted if wanted else ()
            self.ride_along(others(fields, (*_WRITTEN, *unwanted)), incidental=True)
        elif request.stream:
            self.ride_along(others(fields, _WRITTEN), incidental=True)
        self.say(None, chunk.content)
        if chunk.stop:
            cached = max(chunk.timings.cache_n, 0) if chunk.timings else 0
            self.finish(
                "length" if chunk.stop_type == "limit" else "stop",
                Usage(chunk.tokens_evaluated, chunk.tokens_predicted, cached),
                stop_sequence=chunk.stopping_word or None,
            )


class InfillWriter(StreamWriter):
    def __init__(self, request: Request, id: str, created: float) -> None:
        super().__init__(request, id, created)
        #: The engine's other fields for the next chunk, which arrive before its text.
        self._held: Json = {}

    def write(self, event: Event) -> bytes:
        if isinstance(event, Extra):
            merge_extra(self._held, extra_fields(event))
            return self._chunk("") if "prompt_progress" in self._held else b""
        if isinstance(event, Done):
            return sse(self._ending("", self._held, event))
        return self._chunk(event.text) if isinstance(event, TextDelta) else b""

    def _chunk(self, text: str) -> bytes:
        held, self._held = self._held, {}
        return sse(held | {"index": 0, "content": text, "stop": False})

    def fail(self, failure: Failure) -> bytes:
        return sse(error_body(failure))

    def whole(self, reply: Reply) -> Json:
        """llama-server takes back a line with less indentation than `n_indent`, but only from a
        whole reply. It is asked for a stream, which ends sooner when the editor cancels.
        """
        text = joined(reply.blocks, "text")
        starts = _LINE_START.finditer(text)
        end = next((at.end() for at in starts if len(at[1]) < self.options.get("indent", 0)), None)
        return self._ending(text[:end], all_extras(reply.blocks), reply.done)

    def _ending(self, text: str, native: Json, done: Done) -> Json:
        usage = done.usage or Usage()
        stopped = "word" if done.stop_sequence else "eos"
        estimated = {
            "truncated": False,
            "stop_type": "limit" if done.reason == "length" else stopped,
            "stopping_word": done.stop_sequence or "",
            "tokens_cached": usage.input + usage.output,
            "timings": _timings("prompt", usage.input - usage.cached, done.wait_ns)
            | _timings("predicted", usage.output, done.write_ns),
        }
        own = {"index": 0, "content": text, "stop": True, "model": self.model}
        counts = {"tokens_evaluated": usage.input, "tokens_predicted": usage.output}
        fields = estimated | native | own | counts
        if paths := self.options.get("fields"):
            return {path: value for path in paths if (value := _at(fields, path)) is not None}
        return fields


def _timings(phase: str, tokens: int, nanoseconds: int) -> Json:
    ms = max(nanoseconds / 1e6, 0.001)
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": ms,
        f"{phase}_per_token_ms": ms / max(tokens, 1),
        f"{phase}_per_second": tokens * 1000 / ms,
    }


def _at(fields: Json, path: str) -> Any:
    """The value at a path such as `timings/prompt_n`."""
    *outer, last = path.split("/")
    for name in outer:
        fields = section(fields, name)
    return fields.get(last)
