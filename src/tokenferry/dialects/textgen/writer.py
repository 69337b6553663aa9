"""Events written as the classic API's replies. A stream is a line of JSON per WebSocket message."""

from typing import Final

from tokenferry.dialects.textgen.request import Exchange
from tokenferry.dialects.wire import HOLE, dumps, ndjson, template
from tokenferry.dialects.writer import StreamWriter, Writer
from tokenferry.turn.events import Done, Event, TextDelta, Usage
from tokenferry.turn.failure import Failure
from tokenferry.turn.reply import Reply, joined
from tokenferry.turn.request import Json, Request

#: A chat message repeats the whole history, so one is sent only when the new text has paid for
#: it: at most this many bytes go out per character of the answer. Below 4 KB, that is each token.
BYTES_PER_CHARACTER: Final = 1024
_TOKEN: Final = template(ndjson({"event": "text_stream", "message_num": HOLE, "text": HOLE}))


def error_body(failure: Failure) -> Json:
    return {"error": {"message": failure.message, "code": failure.kind.value}}


class _Writer(StreamWriter):
    content_type = "application/x-ndjson"

    def __init__(self, request: Request, id: str, created: float) -> None:
        super().__init__(request, id, created)
        self._sent = 0

    def _number(self) -> int:
        self._sent += 1
        return self._sent - 1

    def _end(self, **more: str) -> bytes:
        return ndjson({"event": "stream_end", "message_num": self._number(), **more})


class GenerateWriter(_Writer):
    def _text(self, text: str) -> bytes:
        return _TOKEN % (b"%d" % self._number(), dumps(text))

    def write(self, event: Event) -> bytes:
        if isinstance(event, TextDelta):
            return self._text(event.text)
        return self._end() if isinstance(event, Done) else b""

    def keep_alive(self) -> bytes:
        return self._text("")

    def fail(self, failure: Failure) -> bytes:
        return self._end(error=failure.message)  # clients leave their loop only on `stream_end`

    def whole(self, reply: Reply) -> Json:
        return {"results": [{"text": joined(reply.blocks, "text")}]}


class ChatWriter(_Writer):
    def __init__(self, request: Request, id: str, created: float) -> None:
        super().__init__(request, id, created)
        self._pieces: list[str] = []
        self._unsent = 0
        self._cost = 0

    def _history(self, text: str) -> Json:
        past: Exchange = self.options["exchange"]
        return {
            "internal": [*past.internal, (past.last_internal[0], past.last_internal[1] + text)],
            "visible": [*past.visible, (past.last_visible[0], past.last_visible[1] + text)],
        }

    def _update(self) -> bytes:
        self._pieces = ["".join(self._pieces)]
        history = self._history(self._pieces[0])
        out = ndjson({"event": "text_stream", "message_num": self._number(), "history": history})
        self._unsent, self._cost = 0, len(out)
        return out

    def write(self, event: Event) -> bytes:
        if isinstance(event, TextDelta):
            self._pieces.append(event.text)
            self._unsent += len(event.text)
            return self._update() if self._unsent * BYTES_PER_CHARACTER >= self._cost else b""
        if isinstance(event, Done):
            return (self._update() if self._unsent or not self._sent else b"") + self._end()
        return b""

    def keep_alive(self) -> bytes:
        return self._update()

    def fail(self, failure: Failure) -> bytes:
        return (self._update() if self._unsent else b"") + self._end(error=failure.message)

    def whole(self, reply: Reply) -> Json:
        return {"results": [{"history": self._history(joined(reply.blocks, "text"))}]}


class CountWriter(Writer):
    def whole(self, reply: Reply) -> Json:
        return {"results": [{"tokens": (reply.done.usage or Usage()).input}]}
