"""A real Open WebUI with the relay's address and one key, driven through its own HTTP API."""

import os

import pytest

from tests.clients.background import background
from tests.clients.open_webui import open_webui
from tests.support import processes
from tests.support.real import ollama_server
from tests.support.stack import events_of, text_of

#: Pytest collects nothing here unless asked to, since Open WebUI is a large install.
__test__ = os.environ.get("OPEN_WEBUI") == "1"
pytestmark = pytest.mark.real

#: Open WebUI makes a passage of each section.
HANDBOOK = """\
# Kitchen
The dishwasher is emptied every morning.
# Transport
Bicycles go in the shed behind the library.
# Money
Invoices are paid on the last Friday of the month.
# Garden
Tomatoes need water twice a week.
# Music
Choir practice starts at seven.
"""


@pytest.fixture(scope="module")
def webui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("webui")

    def key(role):
        return processes.run("key", "add", role, "--role", role, "--data", folder).stdout.strip()

    client_key, worker_key = key("client"), key("worker")
    with ollama_server() as ollama, background(folder) as stack:
        relay = stack.relay(open=False, data=str(folder))
        stack.worker(relay, ollama, key=worker_key)
        with open_webui(relay.url, client_key, folder) as http:
            yield http


def ok(reply):
    assert reply.is_success, reply.text
    return reply


def chat(webui, question, **more):
    messages = [{"role": "user", "content": question}]
    params = {"temperature": 0, "max_tokens": 20}
    body = {"model": "smol", "messages": messages, "stream": True, "params": params}
    return ok(webui.post("/api/chat/completions", json=body | more)).text


def test_a_streamed_chat(webui):
    assert "smol" in [model["id"] for model in ok(webui.get("/api/models")).json()["data"]]
    stream = chat(webui, "What is the capital of France?")
    assert "Paris" in text_of(stream)
    assert len(events_of(stream)) > 3


def test_a_chat_about_a_document_is_given_the_right_passage(webui):
    files = {"file": ("handbook.md", HANDBOOK, "text/markdown")}
    file = ok(webui.post("/api/v1/files/?process_in_background=false", files=files)).json()
    # The question shares no word with its passage, so only the meaning can find it.
    stream = chat(webui, "Where can I park my bike?", files=[{"type": "file", "id": file["id"]}])
    [source] = events_of(stream)[0]["sources"]
    assert source["document"][0] == "# Transport\nBicycles go in the shed behind the library."
    assert text_of(stream)
