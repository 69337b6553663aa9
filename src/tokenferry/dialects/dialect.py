"""What a dialect provides."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenferry.dialects.reader import Reader
from tokenferry.dialects.writer import Writer
from tokenferry.turn.failure import Failure
from tokenferry.turn.request import File, Json, Request

ErrorShape = Callable[[Failure], Json]


@dataclass(frozen=True)
class EngineSide:
    """How to call an engine that speaks the dialect. Its bodies ask for the reply as a stream."""

    #: Relative to the engine's API root. `{model}` stands for the model's name.
    path: str
    #: Translate a request. Raises `Failure` for what it must not drop, and notes what it may.
    write: Callable[[Request], Json]
    #: Change a client's own body no more than is needed: its model, streaming and token limit are
    #: the request's, and the last argument is text that the answer is to continue from.
    adopt: Callable[[Json, Request, str], Json]
    reader: type[Reader]
    #: The fields of a body that hold the conversation.
    conversation: tuple[str, ...] = ()
    #: Whether `write` can express a file in a user's message or in a tool's result.
    takes_file: Callable[[File], bool] = lambda file: False


@dataclass(frozen=True)
class Dialect:
    """One route's wire format. Its name crosses the link, so it never changes."""

    name: str
    read: Callable[[Json], Request]
    writer: type[Writer]
    error: ErrorShape
    engine: EngineSide | None = None
    #: From a body and its content type to its fields, for a route that takes more than JSON.
    parse: Callable[[bytes, str], Json] | None = None
