"""Anthropic's API in 2026.

The model list is the SDK's, anthropic 2.25.0 (`types/model_info.py`). The refusals are as public
logs quote them.
"""

from typing import NamedTuple

from tests.support.personas import Anthropic
from tests.support.wires.steps import Refuse


class _Model(NamedTuple):
    max_tokens: int
    prefill: bool
    forced_calls: bool


MODELS = {
    "claude-haiku-4-5": _Model(64000, prefill=True, forced_calls=True),
    "claude-opus-4-6": _Model(128000, prefill=False, forced_calls=True),
    "claude-opus-5-5": _Model(128000, prefill=False, forced_calls=False),
}


def _bad(message):
    error = {"type": "invalid_request_error", "message": message}
    return Refuse(400, {"type": "error", "error": error})


NO_CREDIT = _bad(
    "Your credit balance is too low to access the Anthropic API. Please go to Plans & Billing to"
    " upgrade or purchase credits."
)


def _has_open_object(schema):
    if isinstance(schema, list):
        return any(map(_has_open_object, schema))
    if not isinstance(schema, dict):
        return False
    is_open = schema.get("type") == "object" and schema.get("additionalProperties") is not False
    return is_open or _has_open_object(list(schema.values()))


class ClaudeApi(Anthropic):
    """Its models are among `MODELS`."""

    def __init__(self, engine, *, context=200000, **traits):
        super().__init__(engine, context=context, **traits)

    def entry(self, name):
        return super().entry(name) | {"max_tokens": MODELS[name].max_tokens}

    def refusal(self, received):
        body = received.body
        model = MODELS[body["model"]]
        if body["max_tokens"] > model.max_tokens:
            return _bad(
                f"max_tokens: {body['max_tokens']} > {model.max_tokens}, which is the maximum"
                f" allowed number of output tokens for {body['model']}"
            )
        if _has_open_object(body.get("output_config", {}).get("format")):
            return _bad(
                "output_config.format.schema: For 'object' type, 'additionalProperties' must be"
                " explicitly set to false"
            )
        if body["messages"][-1]["role"] == "assistant" and not model.prefill:
            return _bad(
                "This model does not support assistant message prefill. The conversation must end"
                " with a user message."
            )
        if body.get("tool_choice", {}).get("type") in ("tool", "any") and not model.forced_calls:
            return _bad('tool_choice: type "tool" and "any" are not supported for this model.')
        return None
