"""SGLang 1.0.1, from its wheel.

Under `sglang/srt/`: `entrypoints/http_server.py`, `entrypoints/ollama/serving.py`,
`entrypoints/openai/{protocol,serving_base,serving_chat,serving_tokenize}.py` and
`managers/{tokenizer_manager,tp_worker,scheduler}.py`.
Its Responses and Messages routes are left out.
"""

from tests.support.personas import OpenAi
from tests.support.standins.model import limit_of, prompt_tokens, write
from tests.support.wires.steps import End, Refuse, Say

#: How much shorter than the context the longest prompt is.
_MARGIN = 6


def _bad(message):
    error = {"object": "error", "message": message, "type": "BadRequestError"}
    return Refuse(400, error | {"param": None, "code": 400})


class Sglang(OpenAi):
    streams = OpenAi.streams | {"/api/chat": "ollama.chat", "/api/generate": "ollama.generate"}

    def __init__(self, engine, *, generates=True, completion_template=None, **traits):
        super().__init__(engine, **traits)
        self.generates, self.completion_template = generates, completion_template

    def entry(self, name):
        more = {"owned_by": "sglang", "root": name, "parent": None, "max_model_len": self.context}
        return super().entry(name) | more

    def no_route(self, received):
        return 404, {"detail": "Not Found"}

    def route(self, path, body):
        name = self.engine.models[0]
        details = {"format": "sglang", "family": name, "parameter_size": "unknown"}
        match path:
            case "/api/tags":
                digest = "sha256:sglang".ljust(71, "0")
                tag = {"name": name, "model": name, "size": 0, "digest": digest, "details": details}
                return {"models": [tag]}
            case "/api/show":
                return {
                    "parameters": f"num_ctx {self.context}",
                    "template": "",
                    "details": details,
                    "model_info": {
                        "general.architecture": name,
                        f"{name}.context_length": self.context,
                    },
                    "capabilities": ["completion"],
                }
            case "/model_info" | "/get_model_info":
                return {
                    "model_path": f"/home/owner/models/{name}",
                    "served_model_name": name,
                    "is_generation": self.generates,
                    "reasoning_parser": "qwen3" if "thinking" in self.can else None,
                    "tool_call_parser": "qwen25" if "tools" in self.can else None,
                    "has_image_understanding": "vision" in self.can,
                    "has_audio_understanding": False,
                }
            case "/server_info" | "/get_server_info":
                return {
                    "context_length": None,  # these two are set only by the owner's flags
                    "max_running_requests": None,
                    "completion_template": self.completion_template,
                    "max_req_len": self.context,
                    "max_req_input_len": self.context - _MARGIN,
                    "internal_states": [{"effective_max_running_requests_per_dp": self.slots}],
                    "version": "1.0.1",
                }
            case "/tokenize" | "/v1/tokenize":
                count = prompt_tokens(body)
                # The length is the tokenizer's, which need not be the server's.
                return {"tokens": [7] * count, "count": count, "max_model_len": 131072}
            case "/v1/rerank":
                texts = enumerate(body["documents"])
                ranked = [
                    {"score": len(text) / 4, "document": text, "index": i} for i, text in texts
                ]
                return sorted(ranked, key=lambda result: -result["score"])
        return super().route(path, body)

    def refusal(self, received):
        body, context = received.body, self.context
        tokens, limit = prompt_tokens(body), limit_of(body) or 0
        longest = context - _MARGIN
        if tokens > longest:
            return _bad(
                f"Input length ({tokens} tokens) exceeds the maximum allowed length ({longest}"
                f" tokens). This model's maximum context length is {longest} tokens on this server."
                " Use a shorter input or enable --allow-auto-truncate."
            )
        if tokens + limit > context:
            return _bad(
                "Requested token count exceeds the model's maximum context length. This model's"
                f" maximum context length is {context} tokens on this server. You requested a total"
                f" of {tokens + limit} tokens: {tokens} tokens from the input messages and {limit}"
                " tokens for the completion. Please reduce the number of tokens in the input"
                " messages or the completion to fit within the limit."
            )
        return None

    def generate(self, received, steps):
        body = received.body
        if received.dialect.startswith("ollama"):  # it knows no tools, and always says "stop"
            return [*(step for step in steps if isinstance(step, Say)), End(input=0, output=0)]
        last = body.get("messages", [{}])[-1]
        if last.get("role") == "assistant" and not body.get("continue_final_message"):
            return [Say("The begun answer was read as the user's words."), End()]
        return write(received, steps, name_stop="matched_stop")
