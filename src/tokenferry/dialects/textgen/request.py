"""A generate, chat or token-count request, read."""

import re
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct, field

from tokenferry.dialects.wire import Stops, TokenLimit, shaped
from tokenferry.turn.failure import invalid, uncarried
from tokenferry.turn.request import Json, Message, Request, Text

#: Stands for the user's half of a greeting.
_NO_INPUT: Final = "<|BEGIN-VISIBLE-CHAT|>"
_PLACEHOLDER: Final = re.compile(r"\{\{(user|char)\}\}|<(USER|BOT)>")
_ALIASES: Final = {
    "max_length": "max_new_tokens",
    "rep_pen": "repetition_penalty",
    "typical": "typical_p",
    "presence_pen": "presence_penalty",
    "frequency_pen": "frequency_penalty",
    "max_context_length": "truncation_length",
}
#: These constrain the answer, and no engine can be given them.
_REFUSED: Final = ("grammar_string", "custom_token_bans", "negative_prompt", "ban_eos_token")
#: Clients send every setting, so one is reported as dropped only if it would have done something.
_IDLE_AT_ONE: Final = frozenset(
    "tfs encoder_repetition_penalty num_beams length_penalty guidance_scale add_bos_token"
    " skip_special_tokens chat_generation_attempts".split()
)
_Name = Annotated[str, Meta(max_length=100)]


class _Settings(Struct, kw_only=True):
    max_new_tokens: TokenLimit = 200
    auto_max_new_tokens: bool = False
    stopping_strings: Stops = []
    preset: str = "None"
    do_sample: bool = True
    temperature: float = 0.5
    repetition_penalty: float = 1.1
    repetition_penalty_range: int = 0
    top_p: float = 1
    typical_p: float = 1
    top_k: int = 0
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int = -1
    mirostat_mode: int = 0
    mirostat_tau: float = 5
    mirostat_eta: float = 0.1


class _Generate(_Settings, kw_only=True):
    prompt: str


class _History(Struct):
    internal: list[tuple[str, str]] = []
    visible: list[tuple[str, str]] = []


class _Chat(_Settings, kw_only=True):
    user_input: str = ""
    history: _History = field(default_factory=_History)
    regenerate: bool = False
    carry_on: bool = field(default=False, name="_continue")
    mode: Literal["chat", "instruct", "chat-instruct"] = "chat"
    your_name: _Name = ""
    name1: _Name = ""
    name2: _Name = ""
    context: str = ""
    context_instruct: str = ""
    greeting: str = ""
    stop_at_newline: bool = False


class _Count(Struct):
    prompt: str


class Exchange(Struct):
    """The history that a chat reply repeats, and the last pair so far, which the answer extends."""

    internal: list[tuple[str, str]]
    visible: list[tuple[str, str]]
    last_internal: tuple[str, str]
    last_visible: tuple[str, str]


def _given(body: Json) -> Json:
    aliased = {_ALIASES[name]: value for name, value in body.items() if name in _ALIASES}
    named = {name: value for name, value in body.items() if name not in _ALIASES}
    return {name: value for name, value in (aliased | named).items() if value is not None}


def _read_settings(body: Json, fields: _Settings) -> Request:
    for name in _REFUSED:
        if body.get(name):
            raise uncarried(name, "no engine behind this relay can be given it")
    request = Request(
        max_tokens=None if fields.auto_max_new_tokens else fields.max_new_tokens,
        stop=[stop for stop in fields.stopping_strings if stop],
    )
    known = type(fields).__struct_encode_fields__
    request.dropped += (
        name
        for name, value in body.items()
        if name not in known and (value != 1 if name in _IDLE_AT_ONE else value)
    )
    if fields.preset not in ("", "None"):  # a file on the old server, which overrode the rest
        request.dropped.append("preset")
    else:
        request.sampling = _read_sampling(fields)
    if fields.seed >= 0:
        request.sampling["seed"] = fields.seed
    return request


def _read_sampling(fields: _Settings) -> dict[str, float]:
    sampling = {
        "temperature": fields.temperature if fields.do_sample else 0,
        "top_p": fields.top_p,
        "repeat_penalty": fields.repetition_penalty,
    }
    for name in ("top_k", "min_p", "presence_penalty", "frequency_penalty"):
        if value := getattr(fields, name):
            sampling[name] = value
    if fields.typical_p != 1:
        sampling["typical_p"] = fields.typical_p
    if fields.repetition_penalty_range:
        sampling["repeat_last_n"] = fields.repetition_penalty_range
    if fields.mirostat_mode:
        sampling["mirostat"] = fields.mirostat_mode
        sampling |= {"mirostat_tau": fields.mirostat_tau, "mirostat_eta": fields.mirostat_eta}
    return sampling


def read_generate(body: Json) -> Request:
    body = _given(body)
    fields = shaped(body, _Generate)
    request = _read_settings(body, fields)
    request.prompt = fields.prompt
    return request


def read_count(body: Json) -> Request:
    return Request(operation="count", prompt=shaped(body, _Count).prompt)


def read_chat(body: Json) -> Request:
    body = _given(body)
    fields = shaped(body, _Chat)
    request = _read_settings(body, fields)
    if fields.stop_at_newline:
        request.stop.append("\n")
    exchange = request.reply_options["exchange"] = _read_exchange(fields)
    context = fields.context_instruct if fields.mode == "instruct" else fields.context
    if context:
        request.messages.append(Message("system", [Text(_with_names(context, fields))]))
    for said, answer in (*exchange.internal, exchange.last_internal):
        if said and said != _NO_INPUT:
            request.messages.append(Message("user", [Text(said)]))
        if answer:
            request.messages.append(Message("assistant", [Text(answer)]))
    request.must_continue = bool(exchange.last_internal[1])
    if not request.must_continue and (not request.messages or request.messages[-1].role != "user"):
        request.messages.append(Message("user", []))  # or the last answer would pass for a prefill
    return request


def _read_exchange(fields: _Chat) -> Exchange:
    internal = fields.history.internal
    visible = fields.history.visible or list(internal)
    if fields.regenerate or fields.carry_on:
        if not internal:
            raise invalid("history", "has no answer to regenerate or continue")
        last, shown = internal.pop(), visible.pop()
        if fields.regenerate:
            last, shown = (last[0], ""), (shown[0], "")
        return Exchange(internal, visible, last, shown)
    if not internal and fields.greeting and fields.mode != "instruct":
        greeting = _with_names(fields.greeting, fields)
        internal, visible = [(_NO_INPUT, greeting)], [("", greeting)]
    return Exchange(internal, visible, (fields.user_input, ""), (fields.user_input, ""))


def _with_names(text: str, fields: _Chat) -> str:
    user, bot = fields.name1 or fields.your_name or "You", fields.name2 or "Assistant"
    return _PLACEHOLDER.sub(lambda m: user if m[0] in ("{{user}}", "<USER>") else bot, text)
