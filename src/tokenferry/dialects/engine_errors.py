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
    r"|input length .{0,40}exceeds|longer than the (maximum model|model's context) length"
    r"|longer than the context length|greater than the context length|exceed context limit"
    r"|n_keep\W{1,3}\d+\W{1,5}n_ctx|when context the overflows|context size has been exceeded"
    r"|exceeds the maximum allowed length",
    re.IGNORECASE,
)
#: Where these give a total, it includes the token limit, so the prompt's own size is looked for.
_PROMPT_SIZE: Final = re.compile(
    r"(?<!at least )(?<!\d)(\d{1,10}) (?:tokens )?(?:from the input|in the messages|in your prompt"
    r"|of text input|input tokens|`inputs` tokens)|context limit: (\d{1,10}) \+"
    r"|n_keep\W{1,3}(\d{1,10})|keep the first (\d{1,10}) tokens"
)
_CONTEXT_SIZE: Final = re.compile(
    r"context length (?:is|of)(?: only)? (\d{1,10})|\d \+ \d{1,10} > (\d{1,10})"
    r"|n_ctx\W{1,4}(\d{1,10})"
    r"|max_model_len=(?:max_total_tokens=)?(\d{1,10})|`max_new_tokens` must be <= (\d{1,10})"
)
_SIZES: Final = (
    re.compile(r"(?P<tokens>\d{1,10}) tokens > (?P<limit>\d{1,10})"),
    re.compile(
        r"length is (?P<limit>\d{1,10}) tokens\D{0,60}(?P<tokens>\d{1,10})(?!\d| (output|char))"
    ),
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
_ABOUT_KEY: Final = re.compile(r"key|token|credential|authenticat|unauthori[sz]ed", re.IGNORECASE)
_NO_CREDIT: Final = re.compile(
    r"insufficient[_ ](quota|credits|balance)|credit balance is too low", re.IGNORECASE
)
#: The request is sound, but this engine or its model was not set up for it.
_UNABLE: Final = re.compile(
    r"tool-call-parser|support tool use|does not support (tools|embeddings|rerank)"
    r"|not a multimodal model",
    re.IGNORECASE,
)
_OTHER_ROUTE: Final = re.compile(r"v1/(responses|(chat/)?completions)|responses api", re.IGNORECASE)
_NO_MODEL: Final = re.compile(r"model|deployment", re.IGNORECASE)
_NO_ROUTE: Final = re.compile(
    r"not found|not allowed|no reason given|cannot post|url|route|endpoint|path|<html",
    re.IGNORECASE,
)
_STATUS_OF_TYPE: Final = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}


class Refusal(Failure):
    """An error that the engine itself gave."""

    #: Its own words, with any field and code that it named, for working out another way to ask.
    said = ""


class NoSuchRoute(Refusal):
    """The engine lacks this API, or lacks it for this model."""


def refuses_key(status: int, said: str) -> bool:
    """Gemini's status for a wrong key is 400."""
    return status in (401, 403) or (status == 400 and _BAD_KEY.search(said) is not None)


def prompt_size(said: str) -> int | None:
    return _first_number(_PROMPT_SIZE, said)


def context_size(said: str) -> int | None:
    return _first_number(_CONTEXT_SIZE, said)


def _first_number(pattern: re.Pattern[str], said: str) -> int | None:
    found = pattern.search(said)
    return int(next(filter(None, found.groups()))) if found else None


def read_error_body(status: int, body: bytes) -> Refusal:
    try:
        value = msgspec.json.decode(body)
    except (ValueError, RecursionError, msgspec.DecodeError):
        value = body[:500].decode(errors="replace").strip()
    return read_error(value, status)


def read_error(value: Any, status: int | None = None) -> Refusal:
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
    named = " ".join(str(fields[key])[:200] for key in ("type", "code", "param") if fields.get(key))
    words = f"{message} {named}"
    if _OVERFLOW.search(words):
        overflow = _overflow(fields, message)
        refusal = Refusal(overflow.kind, overflow.message)
    else:
        refusal = _classify(status, message, words)
    refusal.said = words
    return refusal


def _overflow(fields: dict[str, Any], message: str) -> Failure:
    tokens, limit = fields.get("n_prompt_tokens"), fields.get("n_ctx")
    if isinstance(tokens, int) and isinstance(limit, int):
        return too_long(tokens, limit)
    if (tokens := prompt_size(message)) and (limit := context_size(message)):
        return too_long(tokens, limit)
    if found := next(filter(None, (pattern.search(message) for pattern in _SIZES)), None):
        return too_long(int(found["tokens"]), int(found["limit"]))
    return too_long(None, context_size(message))


def _classify(status: int, message: str, words: str) -> Refusal:
    if status == 402 or _NO_CREDIT.search(words):
        return Refusal(Kind.ENGINE_ERROR, "the account behind the engine has no credit left")
    if status == 403 and not _ABOUT_KEY.search(words):  # moderation, for one
        return Refusal(Kind.BAD_REQUEST, f"the engine refused the request: {message}")
    if refuses_key(status, message):  # the message may quote part of the key
        return Refusal(Kind.ENGINE_ERROR, "the engine refused the worker's --engine-key")
    if status == 429:
        return Refusal(Kind.ENGINE_BUSY, message, retry_after=5)
    if status in (503, 529):
        return Refusal(Kind.DECLINED, f"the engine is not ready: {message}", retry_after=2)
    if _UNABLE.search(message):
        return Refusal(Kind.UNABLE, message)
    if status in (404, 405):
        return _not_found(status, message)
    if status in (400, 413, 415, 422, 501) or _BAD_REQUEST.search(message):
        return Refusal(Kind.BAD_REQUEST, message)
    kind = Kind.ENGINE_DIED if _RUNNER_DIED.search(message) else Kind.ENGINE_ERROR
    return Refusal(kind, f"the engine failed: {message}")


def _not_found(status: int, message: str) -> Refusal:
    answered = f"the engine answered {status}: {message}"
    if _NO_MODEL.search(message) and not _OTHER_ROUTE.search(message):
        return Refusal(Kind.ENGINE_ERROR, answered)
    if status == 405 or _NO_ROUTE.search(message) or _OTHER_ROUTE.search(message):
        return NoSuchRoute(Kind.ENGINE_ERROR, answered)
    return Refusal(Kind.BAD_REQUEST, message)  # mlx_lm.server answers every bad request with 404
