"""`/api/show` as Ollama itself answers it, less what names a path on its host."""

import re
from typing import Final

from tokenferry.dialects.framing import WholeBody
from tokenferry.dialects.ollama.catalog import read_show
from tokenferry.dialects.reader import Reader
from tokenferry.dialects.wire import dumps, loads, section
from tokenferry.dialects.writer import Writer, opaque_json
from tokenferry.turn.events import Opaque
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.reply import Reply
from tokenferry.turn.request import Json, Request

#: From the root, a home folder or the working folder, on Unix or Windows.
_PATH: Final = re.compile(r"""["']?(?:/|~|\.{1,2}[/\\]|[a-zA-Z]:[/\\]|\\\\)""")
_FILE_LINE: Final = re.compile(rf"^(FROM|ADAPTER|DRAFT) +{_PATH.pattern}.*\n?", re.MULTILINE)


def read(body: Json) -> Request:
    return Request(operation="describe", model=read_show(body))


def write(request: Request) -> Json:
    return {"model": request.model}


def adopt(body: Json, request: Request, continuation: str) -> Json:
    return write(request) | {"verbose": body.get("verbose") is True}


def _without_paths(fields: Json) -> Json:
    """A tokenizer's entries may look like paths, such as `/` and `/*`."""
    return {
        name: "" if isinstance(value, str) and _PATH.match(value) else value
        for name, value in fields.items()
        if not name.startswith("tokenizer.")
    }


class ShowReader(Reader):
    dialect = "ollama.show"
    framing = WholeBody

    def read(self, payload: bytes) -> None:
        if not isinstance(shown := loads(payload), dict):
            raise ValueError("it is not an object")
        for name in ("details", "model_info", "projector_info"):
            section(shown, name).update(_without_paths(section(shown, name)))
        if isinstance(modelfile := shown.get("modelfile"), str):
            source = [f"FROM {self.request.model}\n"]  # in place of the first such line
            shown["modelfile"] = _FILE_LINE.sub(lambda _: source.pop() if source else "", modelfile)
        self.events.append(Opaque(dumps(shown)))
        self.finish("stop", None)


class ShowWriter(Writer):
    def whole(self, reply: Reply) -> Json:
        if not isinstance(shown := opaque_json(reply), dict):
            raise Failure(Kind.ENGINE_ERROR, "the worker's reply is not a JSON object")
        return shown
