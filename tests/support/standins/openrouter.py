"""OpenRouter's chat API in 2026, with its refusals as public logs quote them."""

from tests.support.personas import OpenAi
from tests.support.wires.steps import Fields, Refuse

#: A step. A model's sealed thinking comes like this, and has to be sent back on the next turn.
SEALED = Fields({"reasoning_details": [{"type": "reasoning.encrypted", "data": "c2VhbGVk"}]})


def _error(status, message, **more):
    return Refuse(status, {"error": {"message": message, "code": status, **more}})


NO_CREDIT = _error(
    402, "Insufficient credits. Add more using https://openrouter.ai/settings/credits"
)
FLAGGED = _error(
    403,
    'm requires moderation on OpenAI. Your input was flagged for "harassment"',
    metadata={"reasons": ["harassment"], "provider_name": "OpenAI", "model_slug": "m"},
)


class OpenRouter(OpenAi):
    prefix = "/api"

    def entry(self, name):
        return {"id": name, "name": name, "context_length": self.context}

    def no_route(self, received):
        return _error(404, "Not Found")

    def refusal(self, received):
        if received.body.get("tools") and "tools" not in self.can:
            return _error(404, "No endpoints found that support tool use.")
        return None
