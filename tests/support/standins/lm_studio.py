"""LM Studio 0.4, whose source is closed.

The model lists are from lmstudio-ai/docs at 2e643a4 (`1_developer/2_rest/list.md` and
`endpoints.mdx`). The overflow wordings are from lmstudio-bug-tracker #546 and #2205 and opencode
#11141. The rest is as public logs quote it.
"""

from tests.support.personas import OpenAi
from tests.support.standins.model import prompt_tokens
from tests.support.wires.steps import Raw, Refuse, data

_ADVICE = "Try to load the model with a larger context length, or provide a shorter input"
_TO_KEEP = "The number of tokens to keep from the initial prompt is greater than the context length"
OVERFLOWS = (
    f"{_TO_KEEP} (n_keep: {{tokens}}>= n_ctx: {{context}}). {_ADVICE}.",
    f"{_TO_KEEP}. {_ADVICE}",
    "Cannot truncate prompt with n_keep ({tokens}) >= n_ctx ({context})",
    "Trying to keep the first {tokens} tokens when context the overflows. However, the model is"
    f" loaded with context length of only {{context}} tokens, which is not enough. {_ADVICE}.",
)
TRAINED_CONTEXT = 131072


class LmStudio(OpenAi):
    """A model with "embed" in its name embeds. Each loaded one has `context` and `slots`."""

    def __init__(self, engine, *, loaded=None, overflow=OVERFLOWS[0], **traits):
        super().__init__(engine, **traits)
        self.loaded = set(engine.models if loaded is None else loaded)
        self.overflow = overflow

    def entry(self, name):
        return super().entry(name) | {"owned_by": "organization_owner"}

    def no_route(self, received):
        return 200, {"error": f"Unexpected endpoint or method. ({received.method} {received.path})"}

    def route(self, path, body):
        match path:
            case "/api/v0/models":
                return {"object": "list", "data": list(map(self.v0_entry, self.engine.models))}
            case "/api/v1/models":
                return {"models": list(map(self.v1_entry, self.engine.models))}
            case "/v1/rerank":
                return None
        return super().route(path, body)

    def v0_entry(self, name):
        writes, loaded = "vlm" if "vision" in self.can else "llm", name in self.loaded
        return {
            "id": name,
            "object": "model",
            "type": "embeddings" if "embed" in name else writes,
            "arch": "llama",
            "quantization": "Q4_K_M",
            "state": "loaded" if loaded else "not-loaded",
            "max_context_length": TRAINED_CONTEXT,
        } | ({"loaded_context_length": self.context} if loaded else {})

    def v1_entry(self, name):
        config = {"context_length": self.context}
        entry = {
            "type": "embedding",
            "key": name,
            "quantization": {"name": "Q4_K_M", "bits_per_weight": 4},
            "size_bytes": 1000,
            "params_string": None,
            "loaded_instances": [{"id": name, "config": config}] if name in self.loaded else [],
            "max_context_length": TRAINED_CONTEXT,
            "format": "gguf",
        }
        if "embed" in name:
            return entry
        config["parallel"] = self.slots
        able = {"vision": "vision" in self.can, "trained_for_tool_use": "tools" in self.can}
        if "thinking" in self.can:
            able["reasoning"] = {"allowed_options": ["off", "on"], "default": "on"}
        return entry | {"type": "llm", "architecture": "llama", "capabilities": able}

    def refusal(self, received):
        body = received.body
        if isinstance(body.get("tool_choice"), dict):
            said = (
                "Invalid tool_choice type: 'object'. Supported string values: none, auto, required"
            )
            return Refuse(400, {"error": said})
        if (body.get("response_format") or {}).get("type") == "json_object":
            return Refuse(400, {"error": "'response_format.type' must be 'json_schema' or 'text'"})
        if (tokens := prompt_tokens(body)) < self.context:
            return None
        said = self.overflow.format(tokens=tokens, context=self.context)
        if body.get("stream"):  # the 200 has gone out before the model sees the prompt
            return Raw(b"event: error\n" + data({"error": {"message": said}, "message": said}))
        return Refuse(400, {"error": said})


class EarlyLmStudio(LmStudio):
    """0.3 has only the first version of the REST API."""

    def route(self, path, body):
        return None if path == "/api/v1/models" else super().route(path, body)
