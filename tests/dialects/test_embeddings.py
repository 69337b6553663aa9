"""Embeddings between every pair of dialects."""

import json

import pytest

from tests.dialects.kit import (
    decode,
    forward,
    read,
    whole,
)
from tests.dialects.sdks import openai_client
from tokenferry.turn.failure import Failure

VECTOR = [0.5, -0.25]
ENTRY = {"content": {"parts": [{"text": "a"}]}}
ASKED = {
    "openai.embeddings": {"input": "a"},
    "ollama.embed": {"input": ["a"]},
    "ollama.embeddings": {"prompt": "a"},
    "gemini.embed": ENTRY,
    "gemini.batch_embed": {"requests": [ENTRY | {"model": "models/alias"}]},
}
ANSWERED = {
    "openai.embeddings": {"data": [{"object": "embedding", "index": 0, "embedding": VECTOR}]},
    "ollama.embed": {"embeddings": [VECTOR]},
    "ollama.embeddings": {"embedding": VECTOR},
    "gemini.embed": {"embedding": {"values": VECTOR}},
    "gemini.batch_embed": {"embeddings": [{"values": VECTOR}]},
}
ENGINES = ["openai.embeddings", "ollama.embed", "gemini.batch_embed"]


def answer(engine, request):
    return decode(engine, json.dumps(ANSWERED[engine]).encode(), request=request)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("client", ASKED)
def test_a_vector_comes_back_unchanged(client, engine):
    body, request = forward(client, ASKED[client], engine)
    assert read(engine, body).inputs == ["a"]
    assert "alias" not in json.dumps(body)
    assert whole(client, answer(engine, request), request).items() >= ANSWERED[client].items()


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_that_ignores_dimensions_is_found_out(engine):
    request = read("gemini.embed", ENTRY | {"output_dimensionality": 3})
    with pytest.raises(Failure, match="dimensions"):
        answer(engine, request)


def test_base64_is_what_the_openai_sdk_decodes():
    request = read("openai.embeddings", {"input": "a", "encoding_format": "base64"})
    reply = whole("openai.embeddings", answer("ollama.embed", request), request)
    client = openai_client(json.dumps(reply).encode())
    assert client.embeddings.create(model="m", input="a").data[0].embedding == VECTOR
