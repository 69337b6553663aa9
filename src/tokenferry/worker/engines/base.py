"""What the worker asks of every kind of engine."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from typing import ClassVar, Final
from urllib.parse import quote

from msgspec import Struct

from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.reader import Reader
from tokenferry.turn.failure import Failure, Kind, uncarried
from tokenferry.turn.models import Model, matches
from tokenferry.turn.request import Json, Message, Request, Text
from tokenferry.worker.engines.endpoint import Endpoint
from tokenferry.worker.engines.spelling import remove_twins
from tokenferry.worker.settings import EngineSettings

#: The start of an answer, for finding out whether an engine continues one.
PROBE_PREFILL: Final = "The quick brown fox jumps"
PROBE_QUESTION: Final = f"Repeat exactly: {PROBE_PREFILL} over the lazy dog."
#: Rendering a prompt may load the model first.
PROBE_SECONDS: Final = 600.0


class Discovery(Struct):
    slots: int
    models: list[Model]


class Incoming(Struct):
    """A client's request, as it came and in neutral form."""

    dialect: Dialect
    body: Json
    request: Request
    continuation: str = ""


class Outgoing(Struct):
    dialect: str
    path: str
    body: object
    reader: Reader


class Engine(ABC):
    kind: ClassVar[str]
    #: Its prefill probe only renders a prompt, so it is cheap and certain.
    renders_prompts: ClassVar[bool] = False

    def __init__(self, endpoint: Endpoint, settings: EngineSettings) -> None:
        self.endpoint = endpoint
        self.settings = settings
        #: What comes before a dialect's own path.
        self.root = "/v1"
        #: Dialects that it has turned out not to have a route for.
        self.lacks: set[str] = set()

    @staticmethod
    def key_headers(key: str | None) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    async def discover(self) -> Discovery | None:
        """What it offers now, or None if what answers is not this kind. May raise `Unreachable`."""

    @abstractmethod
    def routes(self, incoming: Incoming) -> Iterable[Dialect]:
        """The dialects in which it could be given a request, best first."""

    def adjust(self, body: Json, request: Request, dialect: Dialect) -> None:  # noqa: B027
        """Apply its quirks to a body, and remove what would claim its host's resources."""

    async def count(self, request: Request) -> int | None:
        """Count a prompt's tokens, unless one of its `routes` does."""
        return None

    async def rendered_prompt(self, request: Request) -> str | None:
        """The prompt that a chat becomes, if `renders_prompts`."""
        return None

    def context_can_grow(self, model: Model) -> bool:
        """Whether `--context` would let a longer prompt fit."""
        return False

    def learn_missing(self, dialect: str) -> bool:
        """A route answered 404. Return whether to ask again without it."""
        return False

    def shares(self, name: str) -> bool:
        return not self.settings.models or matches(name, self.settings.models)

    def prepare(self, incoming: Incoming) -> Outgoing:
        """A client's own body goes on where the dialects match, and is translated if not."""
        request = incoming.request
        route = next((r for r in self.routes(incoming) if r.name not in self.lacks), None)
        if route is None and request.prompt is not None:
            as_chat(request)
            return self.prepare(incoming)
        if route is None or route.engine is None:
            raise Failure(Kind.UNSUPPORTED, f"this model's engine cannot {request.operation}")
        if route is incoming.dialect:
            remove_twins(incoming.body, request)
            body = route.engine.adopt(incoming.body, request, incoming.continuation)
        else:
            leave_native(request, self.kind)
            body = route.engine.write(request)
        self.adjust(body, request, route)
        path = self.root + route.engine.path.format(model=quote(request.model, safe="/:"))
        return Outgoing(route.name, path, body, route.engine.reader(request))


def leave_native(request: Request, kind: str) -> None:
    """The request is about to be translated, so what only its own dialect can say stays behind."""
    if request.native_only:
        raise uncarried(request.native_only[0], f"the engine's API ({kind}) has nothing like it")
    request.dropped += request.hints


def as_chat(request: Request) -> None:
    """For an engine that can only chat, a text prompt becomes the user's message."""
    if request.suffix or request.must_be_raw:
        raise uncarried("suffix" if request.suffix else "raw", "this model's engine can only chat")
    request.messages, request.prompt = [Message("user", [Text(request.prompt or "")])], None
    request.dropped.append("raw")


def remove(body: Json, names: Container[str], request: Request, prefix: str = "") -> None:
    """Take out fields, in any letter case, and report them as dropped."""
    for name in [name for name in body if name.casefold() in names]:
        if body.pop(name) is not None:
            request.dropped.append(prefix + name)


def word(text: object) -> str:
    """A description from an engine, cut down to what the link accepts."""
    return re.sub(r"[^\w .+:/-]", "", str(text or ""))[:64]
