"""A request as the relay keeps it while it runs: the client's bytes and a few facts about them."""

import secrets
import time
from collections.abc import Callable, Mapping
from typing import Final

from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.table import DIALECTS, read_leniently, read_request
from tokenferry.dialects.wire import dumps
from tokenferry.runtime.bodies import read_aside
from tokenferry.turn.failure import Failure, Kind, uncarried
from tokenferry.turn.measure import Measure, measure
from tokenferry.turn.models import LOGPROBS, PREFILL, PREFILL_JSON, RAW, accepts
from tokenferry.turn.request import Request

#: What the relay translates into for a worker that does not read the client's dialect.
_COMMON_GROUND: Final = ("openai.chat", "ollama.chat")


class ClientRequest:
    """The parsed request is not kept: it would be a second copy of the prompt."""

    def __init__(self, dialect: Dialect, body: bytes, request: Request, size: Measure) -> None:
        self.id = secrets.token_hex(12)
        self.dialect = dialect
        self.body = body
        self.writer = dialect.writer(request, self.id, time.time())
        self.measure = size
        self.operation = request.operation
        self.model = request.model
        self.stream = request.stream
        self.max_tokens = request.max_tokens
        self.choices = request.choices
        self.vectors = len(request.inputs) if request.operation == "embed" else 0
        self.has_tools = bool(request.tools)
        self.native_only = request.native_only[:1] or ["logprobs"] * (request.logprobs is not None)
        #: The client's error, if no engine of its own dialect can judge the request.
        self.objection = next(iter(request.objections), None)
        #: Client headers for the engine.
        self.headers: Mapping[str, str] = {}
        self.may_continue = True
        self.untrusted_tools = False

        self.needs = self.measure.needs
        #: It needs one of these abilities too, if there are any. The best is first.
        self.needs_one_of = _ways_to_carry(request, dialect.name)
        #: Abilities to prefer, where some engine has them.
        self.wishes = self.measure.wishes.union(
            [RAW] if request.prompt is not None else [PREFILL] if request.prefill else []
        )
        #: What an engine needs in order to continue this answer, or None if that is unsafe.
        self.to_continue = _to_continue(request)

    @classmethod
    async def read(
        cls, dialect: Dialect, body: bytes, amend: Callable[[Request], None]
    ) -> "ClientRequest":
        """`amend` adds what the route says and the body does not, such as a model in the URL."""

        def parse() -> tuple[Request, Measure]:
            request = read_leniently(dialect, body)[1]
            return request, measure(request)

        request, size = await read_aside(body, parse)
        amend(request)
        return cls(dialect, body, request, size)

    def body_for(self, dialects: frozenset[str]) -> tuple[str, bytes, list[str]]:
        """The dialect and body to send a worker that reads `dialects`, and what that drops."""
        if self.dialect.name in dialects:
            return self.dialect.name, self.body, []
        request = read_request(self.dialect, self.body)[1]
        if self.operation == "embed":
            choices: tuple[str, ...] = ("openai.embeddings", "ollama.embed")
        elif request.prompt is not None:
            choices = ("openai.completions", "ollama.generate")
        else:
            choices = _COMMON_GROUND
        name = next((name for name in choices if name in dialects), None)
        if name is None or self.operation not in ("generate", "embed"):
            raise Failure(Kind.DECLINED, "the worker is too old to serve this request")
        if request.native_only:
            raise uncarried(request.native_only[0], "the worker is too old to pass it on")
        request.model = self.model
        engine = DIALECTS[name].engine
        assert engine is not None
        body = engine.write(request)
        if request.must_continue and name == "openai.chat":
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return name, dumps(body), request.hints + request.dropped


def _ways_to_carry(request: Request, dialect: str) -> list[str]:
    if request.native_only:
        return [dialect, accepts(dialect)]
    return [] if request.logprobs is None else [dialect, LOGPROBS]


def _to_continue(request: Request) -> frozenset[str] | None:
    # A grammar, a forced call or the like would start again from its beginning.
    if request.native_only or request.tool_choice == "required" or request.logprobs is not None:
        return None
    if request.prompt is not None:
        return None if request.format else frozenset([RAW])
    return frozenset([PREFILL, PREFILL_JSON] if request.format else [PREFILL])
