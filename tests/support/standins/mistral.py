"""Mistral's chat API in 2026, with its refusal as public logs quote it."""

from tests.support.personas import Bare
from tests.support.standins.model import thinking_in_history
from tests.support.wires.steps import Refuse


class Mistral(Bare):
    def refusal(self, received):
        if (index := thinking_in_history(received.body)) is None:
            return None
        problem = {
            "type": "extra_forbidden",
            "loc": ["body", "messages", index, "assistant", "reasoning_content"],
            "msg": "Extra inputs are not permitted",
            "input": received.body["messages"][index]["reasoning_content"],
        }
        return Refuse(422, {"detail": [problem]})
