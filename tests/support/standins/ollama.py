"""Ollama 0.33, as far as loading models and fitting prompts go.

From public copies and excerpts of `server/{sched,routes,prompt}.go` and `llm/llama_server.go`,
at v0.33.2 and at 04009c4. The refusal that it passes on from llama-server is from public logs.
"""

import json
from typing import NamedTuple

from tests.support import personas
from tests.support.standins.model import prompt_tokens
from tests.support.wires.steps import Refuse

TRAINED_CONTEXT = 131072
TEMPLATE = (
    "{{ if .Suffix }}<pre>{{ .Prompt }}<suf>{{ .Suffix }}<mid>{{ else }}{{ .Prompt }}{{ end }}"
)
HOME = "/home/owner"
TOO_LONG = (
    "the prompt is longer than the context length currently available to the model; shorten the"
    " prompt, adjust the context length in settings, or use a model with a longer context length"
)
_RUNNER_OPTIONS = "num_batch num_gpu main_gpu use_mmap num_thread draft_num_predict".split()


class Runner(NamedTuple):
    """What is fixed when a model is loaded. A request that differs in any of it reloads."""

    context: int
    shifts: bool
    options: dict


def _tagged(name):
    return name if ":" in name else f"{name}:latest"


class Ollama(personas.Ollama):
    """`room` models fit at once. A model with "embed" in its name embeds."""

    streams = personas.Ollama.streams | personas.OpenAi.streams

    def __init__(self, engine, *, vram_gib=8, room=3, family="llama", context=None, **traits):
        default = 262144 if vram_gib >= 47 else 32768 if vram_gib >= 23 else 4096
        super().__init__(engine, context=context or default, **traits)
        self.room, self.family = room, family
        #: By model, the longest unused first.
        self.runners = {}
        #: The model of each load, and how many prompts were cut without a word.
        self.loads = []
        self.cuts = 0

    def no_route(self, received):
        return 404, b"404 page not found", {"content-type": "text/plain"}

    def load(self, body):
        name, options = _tagged(body["model"]), body.get("options") or {}
        wanted = Runner(
            min(options.get("num_ctx") or self.context, TRAINED_CONTEXT),
            body.get("shift", self.family != "deepseek2"),
            {option: options[option] for option in _RUNNER_OPTIONS if option in options},
        )
        if self.runners.pop(name, None) != wanted:
            self.loads.append(name)
        if len(self.runners) == self.room:
            del self.runners[next(iter(self.runners))]
        self.runners[name] = wanted
        return wanted

    def refusal(self, received):
        body = received.body
        if received.dialect.startswith("openai"):  # these routes have no way to say the rest
            body = {name: body[name] for name in ("model", "messages", "prompt") if name in body}
        runner, tokens = self.load(body), prompt_tokens(body)
        if tokens < runner.context:
            return None
        if body.get("truncate") is False:  # llama-server refuses it, and its JSON is the message
            said = f"request ({tokens} tokens) exceeds the available context size"
            error = {
                "code": 400,
                "message": f"{said} ({runner.context} tokens), try increasing it",
                "type": "exceed_context_size_error",
                "n_prompt_tokens": tokens,
                "n_ctx": runner.context,
            }
            return Refuse(400, {"error": json.dumps({"error": error}, separators=(",", ":"))})
        if not runner.shifts:
            return Refuse(400, {"error": TOO_LONG})
        self.cuts += 1
        return None

    def route(self, path, body):
        details = {"format": "gguf", "family": self.family, "parameter_size": "1B"}
        about = {"digest": "0" * 64, "size": 1000, "details": details}
        match path:
            case "/api/version":
                return {"version": "0.33.2"}
            case "/api/tags":
                names = map(_tagged, self.engine.models)
                return {"models": [{"name": name, "model": name, **about} for name in names]}
            case "/api/ps":
                running = [
                    {"name": name, "model": name, **about, "context_length": runner.context}
                    for name, runner in self.runners.items()
                ]
                return {"models": running}
            case "/api/show":
                return self.show(body["model"], details)
            case "/api/chat" | "/api/embed" | "/api/embeddings":
                self.load(body)
        return super().route(path, body)

    def show(self, name, details):
        blob = f"{HOME}/.ollama/models/blobs/sha256-{'0' * 64}"
        able = ["embedding"] if "embed" in name else ["completion", "insert", *self.can]
        return {
            "license": "Apache License 2.0",
            "modelfile": f'FROM {blob}\nADAPTER {blob}\nTEMPLATE """{TEMPLATE}"""\n',
            "parameters": 'stop                           "<end>"',
            "template": TEMPLATE,
            "system": "Be helpful.",
            "details": details | {"parent_model": f"{HOME}/models/base.gguf"},
            "model_info": {
                "general.architecture": self.family,
                f"{self.family}.context_length": TRAINED_CONTEXT,
                f"{self.family}.embedding_length": 576,
            },
            "capabilities": able,
        }
