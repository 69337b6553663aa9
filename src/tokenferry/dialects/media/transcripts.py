"""An engine's transcript, put into the format that the client asked for."""

import math
from typing import Any, Final

import msgspec
from msgspec import Struct

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.framing import ServerSentEvents
from tokenferry.dialects.large.dumping import dump
from tokenferry.dialects.media.transcription import DONE, TEXT_TYPES
from tokenferry.dialects.wire import dumps, loads, objects, section
from tokenferry.turn.events import Done, Event, Extra, Opaque, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.request import Json, Request

_DELTA: Final = "transcript.text.delta"


class _Span(Struct):
    start: float
    end: float
    text: str = ""
    word: str = ""
    words: "list[_Span] | None" = None


def no_such_format(name: str, formats: str) -> Failure:
    """Another engine of the model may have it, so the fault is not the client's."""
    message = f"`response_format` {name} cannot be honoured: this engine gives only {formats}"
    return Failure(Kind.UNABLE, message, field="response_format")


def engine_json(data: bytes) -> Any:
    try:
        value = loads(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise Failure(Kind.ENGINE_ERROR, "the engine's reply is not valid JSON") from None
    if isinstance(value, dict) and value.get("error"):
        if "failed to read" in str(value["error"]):  # whisper.cpp 1.8.3, with status 200
            raise Failure(Kind.UNABLE, "the engine cannot read this recording", field="file")
        raise read_error(value)
    return value


def read_whole(request: Request, data: bytes, is_json: bool) -> list[Event]:
    wanted = request.reply_options["format"]
    plain = wanted in TEXT_TYPES and not is_json
    value = data.decode(errors="replace") if plain else engine_json(data)
    fields = value if isinstance(value, dict) else {"text": value}
    if not isinstance(text := fields.get("text"), str):
        raise Failure(Kind.ENGINE_ERROR, "the engine's reply holds no transcript")
    if request.stream:
        delta = Extra(request.dialect, dumps({"type": _DELTA, "delta": text}))
        return [delta, _done(request, fields)]
    if wanted == "text" or (wanted in TEXT_TYPES and isinstance(value, str)):
        data = text.encode()
    elif wanted != "json" and text.strip() and not fields.keys() & {"segments", "words"}:
        raise no_such_format(wanted, "json and text")
    elif wanted in TEXT_TYPES:
        data = _subtitles(_segments(fields), wanted).encode()
    elif wanted == "verbose_json" and request.reply_options["words"] and not fields.get("words"):
        data = dump(fields | {"words": _words(_segments(fields))})
    else:
        data = dump(fields)
    return [Opaque(data), Done(usage=_usage(fields))]


def _done(request: Request, fields: Json) -> Done:
    return Done(usage=_usage(fields), extra=Extra(request.dialect, dump(fields)))


def _usage(fields: Json) -> Usage | None:
    try:
        seconds = float(section(fields, "usage").get("seconds") or fields["duration"])
        return Usage(units=min(max(math.ceil(seconds), 1), 2**31))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def _segments(fields: Json) -> list[_Span]:
    try:
        return [msgspec.convert(each, _Span) for each in objects(fields.get("segments"))]
    except msgspec.ValidationError:
        raise Failure(Kind.UNABLE, "the engine's transcript has no timestamps") from None


def _words(segments: list[_Span]) -> list[Json]:
    """whisper.cpp times tokens, inside each segment. One without a leading space goes on a word."""
    words: list[Json] = []
    for token in (token for segment in segments for token in segment.words or ()):
        if words and token.word[:1] < "\u0e00" and not token.word.startswith(" "):
            words[-1] |= {"word": words[-1]["word"] + token.word, "end": token.end}
        else:  # Thai, Chinese and most scripts between them have no spaces
            words.append({"word": token.word.strip(), "start": token.start, "end": token.end})
    return words


def _subtitles(segments: list[_Span], form: str) -> str:
    def clock(seconds: float) -> str:
        whole, ms = divmod(round(seconds * 1000), 1000)
        point = "," if form == "srt" else "."
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{ms:03}"

    cues = [f"{clock(s.start)} --> {clock(s.end)}\n{s.text.strip()}\n\n" for s in segments]
    if form == "srt":
        return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))
    return "".join(["WEBVTT\n\n", *cues])


class StreamedTranscript:
    """OpenAI's events pass as they are. vLLM's, which look like a chat's, become OpenAI's."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._frames = ServerSentEvents()
        self._text: list[str] = []

    def feed(self, data: bytes) -> list[Event]:
        """Empty `data` means the end."""
        payloads = self._frames.feed(data) if data else self._frames.end()
        return [event for payload in payloads if (event := self._read(payload))]

    def _read(self, payload: bytes) -> Event | None:
        fields = {"type": DONE} if payload == b"[DONE]" else engine_json(payload)
        if not isinstance(fields, dict):
            return None
        if fields.get("type") == DONE:
            return _done(self._request, {"text": "".join(self._text)} | fields)
        if "choices" in fields:
            texts = (section(each, "delta").get("content") for each in objects(fields["choices"]))
            if not (text := next(texts, None)):
                return None
            fields = {"type": _DELTA, "delta": text}
        self._text.append(str(fields.get("delta", "")))
        return Extra(self._request.dialect, dumps(fields))
