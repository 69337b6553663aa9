"""OpenAI's API in 2026.

The fields are those of the SDK, openai 3.76.1 (`types/chat/completion_create_params.py` and
`types/responses/response_create_params.py`). The refusals are as public logs quote them.
"""

from tests.support.personas import OpenAi
from tests.support.standins.model import limit_of, stops_of, write
from tests.support.wires.steps import Refuse

_SHARED = """model metadata moderation parallel_tool_calls prompt_cache_key prompt_cache_options
    prompt_cache_retention safety_identifier service_tier store stream stream_options temperature
    tool_choice tools top_logprobs top_p user"""
_FIELDS = {
    "openai.chat": f"""{_SHARED} messages audio frequency_penalty function_call functions logit_bias
        logprobs max_completion_tokens max_tokens modalities n prediction presence_penalty
        reasoning_effort response_format seed stop verbosity web_search_options""".split(),
    "openai.responses": f"""{_SHARED} access_programs background background_options conversation
        context_management image include input instructions max_output_tokens max_tool_calls
        previous_response_id prompt reasoning storage_routing text truncation""".split(),
}


def error(status, message, param=None, code=None, type="invalid_request_error", headers=None):
    body = {"error": {"message": message, "type": type, "param": param, "code": code}}
    return Refuse(status, body, headers or {})


def rate_limited(seconds):
    said = f"Rate limit reached on requests per min (RPM). Please try again in {seconds}s."
    return error(429, said, None, "rate_limit_exceeded", "requests", {"retry-after": str(seconds)})


NO_CREDIT = error(
    429,
    "You exceeded your current quota, please check your plan and billing details.",
    code="insufficient_quota",
    type="insufficient_quota",
)
WRONG_REGION = error(
    403,
    "Country, region, or territory not supported",
    code="unsupported_country_region_territory",
    type="request_forbidden",
)


class OpenAiApi(OpenAi):
    """What a model takes goes by its name: gpt-4o-mini, gpt-5.4, gpt-5.6, gpt-5.1-codex-mini."""

    streams = OpenAi.streams | {"/v1/responses": "openai.responses"}

    def __init__(self, engine, *, verified=True, **traits):
        super().__init__(engine, **traits)
        self.verified = verified

    def entry(self, name):
        return super().entry(name) | {"created": 1700000000, "owned_by": "system"}

    def no_route(self, received):
        return error(404, f"Invalid URL ({received.method} {received.path})")

    def route(self, path, body):
        return None if path == "/v1/rerank" else super().route(path, body)

    def base_model(self, name):
        return name

    def refusal(self, received):
        body, dialect = received.body, received.dialect
        model = self.base_model(body["model"])
        if dialect == "openai.completions":
            said = (
                "This is a chat model and not supported in the v1/completions endpoint. Did you"
                " mean to use v1/chat/completions?"
            )
            return None if "instruct" in model else error(404, said, "model")
        if dialect == "openai.chat" and "codex" in model:
            said = "This model is only supported in v1/responses and not in v1/chat/completions."
            return error(404, said, "model")
        if unknown := next((name for name in body if name not in _FIELDS[dialect]), None):
            return error(400, f"Unknown parameter: '{unknown}'.", unknown, "unknown_parameter")
        if body.get("stream") and not self.verified:
            said = "Your organization must be verified to stream this model."
            return error(400, said, "stream", "unsupported_value")
        return self.refuse_chat(body, model) if dialect == "openai.chat" else None

    def refuse_chat(self, body, model):
        reasons = model.startswith("gpt-5")
        if "stream_options" in body and not body.get("stream"):
            said = "The 'stream_options' parameter is only allowed when 'stream' is enabled."
            return error(400, said, "stream_options")
        if reasons and "max_tokens" in body:
            said = (
                "Unsupported parameter: 'max_tokens' is not supported with this model. Use"
                " 'max_completion_tokens' instead."
            )
            return error(400, said, "max_tokens", "unsupported_parameter")
        if (limit := limit_of(body) or 0) > (most := 128000 if reasons else 16384):
            said = (
                f"max_tokens is too large: {limit}. This model supports at most {most} completion"
                f" tokens, whereas you provided {limit}."
            )
            return error(400, said, "max_tokens", "invalid_value")
        if (count := len(stops_of(body))) > 4:
            said = (
                "Invalid 'stop': array too long. Expected an array with maximum length 4, but got"
                f" an array with length {count} instead."
            )
            return error(400, said, "stop", "array_above_max_length")
        effort = body.get("reasoning_effort", "medium" if model == "gpt-5.6" else "none")
        if model in ("gpt-5.4", "gpt-5.6") and body.get("tools") and effort != "none":
            said = (
                f"Function tools with reasoning_effort are not supported for {model} in"
                " /v1/chat/completions. To use function tools, use /v1/responses or set"
                " reasoning_effort to 'none'."
            )
            return error(400, said, "reasoning_effort")
        return None

    def generate(self, received, steps):
        return write(received, steps)
