"""Together's API in 2026, whose model list is a bare array."""

from tests.support.personas import OpenAi


class Together(OpenAi):
    def route(self, path, body):
        if path == "/v1/models":
            more = {"type": "chat", "context_length": self.context}
            return [self.entry(name) | more for name in self.engine.models]
        return super().route(path, body)
