"""An engine's error, in whatever shape, read into a failure with the right party at fault."""

import re
from typing import Any, Final

import msgspec

from tokenferry.turn.failure import Failure, Kind, too_long

# Engines give no common code for these, so their wording is all there is to go by.
_OVERFLOW: Final = re.compile(
    r"exceed_context_size|context_length_exceeded|prompt is too long|maximum context length"
    r"|exceeds? the (available |maximum |model's )?context|context (length|window) of only"
    r"|input .{0,40}is too large to process|input token count .{0,20}exceeds"
    r"|input length .{0,40}exceeds|longer than the maximum model length",
    re.IGNORECASE,
)
_SIZES: Final = (
    re.compile(r"(?P<tokens>\d{1,10}) tokens > (?P<limit>\d{1,10})"),
    re.compile(r"length is (?P<limit>\d{1,10}) tokens\D{0,60}(?P<tokens>\d{1,10})"),
    re.compile(r"\((?P<tokens>\d{1,10})( tokens)?\)\D{0,80}(?P<limit>\d{1,10})"),
)
# llama-server answers these bad requests with 500.
_BAD_REQUEST: Final = re.compile(
    r"json\.exception|is not supported|jinja|raise_exception|failed to (parse|load|initialize) "
    r"(messages|tools|grammar|image|samplers|tool call arguments)|unsupported (param|content)"
    r"|invalid (tool_choice|url|'content')|missing (tool|'role'|function)|schema conversion failed"
    r"|param requires|prefill is incompatible",
    re.IGNORECASE,
)
_RUNNER_DIED: Final = re.compile(
    r"while running the model|runner (process )?has (terminated|unexpectedly stopped)"
)
_BAD_KEY: Final = re.compile(r"API key (not valid|expired)")
_STATUS_OF_TYPE: Final = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}


class NoSuchRoute(Failure):
    """A 404 that is not about a model: the engine lacks this API."""


def refuses_key(status: int, said: str) -> bool:
    """Gemini's status for a wrong key is 400."""
    return status in (401, 403) or (status == 400 and _BAD_KEY.search(said) is not None)


def read_error_body(status: int, body: bytes) -> Failure:
    try:
        value = msgspec.json.decode(body)
    except (ValueError, RecursionError, msgspec.DecodeError):
        value = body[:500].decode(errors="replace").strip()
    return read_error(value, status)


def read_error(value: Any, status: int | None = None) -> Failure:
    """`status` is None for an error inside a stream, which may carry its own."""
    if isinstance(value, list) and value:  # Gemini, on a streaming route
        value = value[0]
    if isinstance(value, dict) and isinstance(value.get("error"), dict):
        value = value["error"]
    fields = value if isinstance(value, dict) else {"message": value}
    said = next((fields[key] for key in ("message", "error", "detail") if fields.get(key)), "")
    message = str(said)[:2000] or f"no reason given (HTTP {status})"
    if status is None:
        code = fields.get("code", fields.get("StatusCode"))
        status = (
            code if isinstance(code, int) else _STATUS_OF_TYPE.get(str(fields.get("type")), 500)
        )

    if _OVERFLOW.search(f"{fields.get('type')} {fields.get('code')} {message}"):
        found = next(filter(None, (pattern.search(message) for pattern in _SIZES)), None)
        tokens, limit = fields.get("n_prompt_tokens"), fields.get("n_ctx")
        if isinstance(tokens, int) and isinstance(limit, int):
            return too_long(tokens, limit)
        return (
            too_long(int(found["tokens"]), int(found["limit"])) if found else too_long(None, None)
        )
    if refuses_key(status, message):  # the message may quote part of the key
        return Failure(Kind.ENGINE_ERROR, "the engine refused the worker's --engine-key")
    if status in (404, 405):
        cause = Failure if "model" in message.lower() else NoSuchRoute
        return cause(Kind.ENGINE_ERROR, f"the engine answered {status}: {message}")
    if status == 429:
        return Failure(Kind.ENGINE_BUSY, message, retry_after=5)
    if status in (503, 529):
        return Failure(Kind.DECLINED, f"the engine is not ready: {message}", retry_after=2)
    if status in (400, 413, 415, 422, 501) or _BAD_REQUEST.search(message):
        return Failure(Kind.BAD_REQUEST, message)
    kind = Kind.ENGINE_DIED if _RUNNER_DIED.search(message) else Kind.ENGINE_ERROR
    return Failure(kind, f"the engine failed: {message}")
