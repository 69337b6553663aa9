"""Groq's chat API in 2026, with its refusal as public logs quote it."""

from tests.support.personas import Bare
from tests.support.standins.model import thinking_in_history
from tests.support.wires.steps import Refuse


class Groq(Bare):
    prefix = "/openai"

    def entry(self, name):
        return super().entry(name) | {"context_window": self.context}

    def refusal(self, received):
        if (index := thinking_in_history(received.body)) is None:
            return None
        said = (
            f"'messages.{index}' : for 'role:assistant' the following must be satisfied"
            f"[('messages.{index}' : property 'reasoning_content' is unsupported)]"
        )
        return Refuse(400, {"error": {"message": said, "type": "invalid_request_error"}})
