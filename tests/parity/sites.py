"""An engine with a relay and workers in front of it, so that it can be asked both ways."""

from types import SimpleNamespace

import httpx2

from tests.clients.background import Background
from tests.parity.answers import Answer, ask
from tests.parity.cases.kit import Json


class Site:
    def __init__(self, engine: str, urls: list[str], stack: Background, http: httpx2.Client):
        self.engine, self._http = engine, http
        self._relay = stack.relay()
        for url in urls:
            stack.worker(self._relay, SimpleNamespace(url=url))
        #: Which server has each model.
        self._urls = {
            entry["id"].removesuffix(":latest"): url
            for url in urls
            for entry in http.get(f"{url}/v1/models").json()["data"]
        }

    def model(self, wanted: str) -> str:
        """An engine with one model uses it for every case."""
        return next(iter(self._urls)) if len(self._urls) == 1 else wanted

    def direct(self, path: str, body: Json) -> Answer:
        self._forget(body["model"])
        return ask(self._http, self._urls[body["model"] or body["name"]], path, body)

    def relayed(self, path: str, body: Json) -> Answer:
        self._forget(body["model"])
        return ask(self._http, self._relay.url, path, body)

    def _forget(self, model: str) -> None:
        """Ollama's prompt cache cannot be turned off, but it holds only the last prompt."""
        if self.engine == "ollama" and model in ("quick", "smol"):
            other = {"model": model, "prompt": "~", "raw": True, "options": {"num_predict": 1}}
            answer = ask(self._http, self._urls[model], "/api/generate", other)
            assert not answer.refused, answer
