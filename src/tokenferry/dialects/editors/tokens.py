"""`/tokenize` and `/detokenize`. llama.cpp and vLLM share the paths, but not the fields' names.

A body is respelled for the engine, and the worker's reader puts the reply in the client's spelling.
"""

from typing import Annotated, Any, Final, NamedTuple

from msgspec import Meta, Struct, convert

from tokenferry.dialects.engine_errors import read_error
from tokenferry.dialects.framing import WholeBody
from tokenferry.dialects.openai import chat_request
from tokenferry.dialects.reader import Reader
from tokenferry.dialects.wire import dumps, loads, present, shaped
from tokenferry.dialects.writer import Writer, opaque_json
from tokenferry.turn.events import Opaque
from tokenferry.turn.failure import Failure, Kind, invalid
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request

_Id = Annotated[int, Meta(ge=0, lt=2**31)]


class Spelling(NamedTuple):
    text: str
    add_special: str
    with_pieces: str
    adds_special_by_default: bool


LLAMA: Final = Spelling("content", "add_special", "with_pieces", False)
VLLM: Final = Spelling("prompt", "add_special_tokens", "return_token_strs", True)


class _Text(Struct):
    model: str | None = None
    content: str | list[str | _Id] | None = None
    add_special: bool | None = None
    with_pieces: bool | None = None
    parse_special: bool | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class _Ids(Struct):
    tokens: list[_Id]
    model: str | None = None


def read_text(body: Json) -> Request:
    fields = shaped(body, _Text)
    given = [name for name in ("content", "prompt", "messages") if body.get(name) is not None]
    if len(given) != 1:
        raise invalid("content", "or `prompt` or `messages` is needed, and only one of them")
    # vLLM would fetch the URLs in a chat, and reading it as one finds them.
    request = chat_request.read(body) if given == ["messages"] else Request()
    request.operation, request.model, request.stream = "tokenize", fields.model or "", False
    request.reply_options = {"spelling": VLLM if fields.content is None else LLAMA}
    return request


def read_ids(body: Json) -> Request:
    fields = shaped(body, _Ids)
    body["tokens"] = fields.tokens  # as they were checked: "7" has become 7
    return Request(operation="tokenize", model=fields.model or "")


def write(request: Request) -> Json:
    raise Failure(Kind.UNSUPPORTED, "no other API can be turned into a request to a tokenizer")


def adopt(body: Json, request: Request, continuation: str) -> Json:
    return body | {"model": request.model}


def respell(body: Json, request: Request, engine: Spelling, context: int | None = None) -> None:
    """Put a `/tokenize` body in the engine's spelling. vLLM's clients are told the `context`."""
    client: Spelling = request.reply_options["spelling"]
    if client == engine:
        return
    untranslatable = {
        "messages": body.get("messages") is not None,
        "parse_special": body.get("parse_special") is False and engine == VLLM,
        "content": isinstance(body.get("content"), list),
    }
    if field := next(filter(untranslatable.get, untranslatable), None):
        message = f"`{field}` cannot be honoured: this engine's tokenizer has no such option"
        raise Failure(Kind.UNABLE, message, field=field)  # another engine's may
    special = body.pop(client.add_special, None)
    body[engine.text] = body.pop(client.text)
    body[engine.add_special] = client.adds_special_by_default if special is None else special
    body[engine.with_pieces] = bool(body.pop(client.with_pieces, None))
    request.reply_options |= {"respelled": True, "context": context}


class _Piece(Struct):
    id: int
    #: Its bytes, if it is not a whole number of characters.
    piece: str | list[int]

    @property
    def text(self) -> str:
        piece = self.piece
        return piece if isinstance(piece, str) else bytes(piece).decode(errors="replace")


class _Tokens(Struct):
    tokens: list[int | _Piece]
    token_strs: list[str] | None = None


def _load(payload: bytes) -> Json:
    reply: Json = convert(loads(payload), dict[str, Any])
    if reply.get("error"):
        raise read_error(reply)
    return reply


class TokensReader(Reader):
    dialect = "tokenizer.encode"
    framing = WholeBody

    def read(self, payload: bytes) -> None:
        reply, options = _load(payload), self.request.reply_options
        told = convert(reply, _Tokens)
        if options.get("respelled"):
            llama = options["spelling"] == LLAMA
            reply = _as_llama(told) if llama else _as_vllm(told, options["context"])
        self.events.append(Opaque(dumps(reply)))
        self.finish("stop", None)


def _as_llama(told: _Tokens) -> Json:
    if told.token_strs is None:
        return {"tokens": told.tokens}
    pairs = zip(told.tokens, told.token_strs, strict=True)
    return {"tokens": [{"id": id, "piece": piece} for id, piece in pairs]}


def _as_vllm(told: _Tokens, context: int | None) -> Json:
    return present(
        count=len(told.tokens),
        max_model_len=context,
        tokens=[each.id if isinstance(each, _Piece) else each for each in told.tokens],
        token_strs=[each.text for each in told.tokens if isinstance(each, _Piece)] or None,
    )


class TextReader(Reader):
    dialect = "tokenizer.decode"
    framing = WholeBody

    def read(self, payload: bytes) -> None:
        """The request is the same in both spellings, so the reply has the text under both names."""
        reply = _load(payload)
        text = convert(reply.get(LLAMA.text, reply.get(VLLM.text)), str)
        self.events.append(Opaque(dumps({LLAMA.text: text, VLLM.text: text})))
        self.finish("stop", None)


class TokenizerWriter(Writer):
    def whole(self, reply: Reply) -> Json:
        if not isinstance(fields := opaque_json(reply), dict):
            raise Failure(Kind.ENGINE_ERROR, "the worker's reply is not a JSON object")
        return fields
