"""text-generation-webui's classic API."""

import pytest

from tests.dialects.kit import (
    CHAT,
    forward,
    hello,
    payloads,
    read,
    stream,
    whole,
)
from tokenferry.dialects.textgen import model_reply
from tokenferry.dialects.textgen.writer import BYTES_PER_CHARACTER
from tokenferry.turn.events import Done, TextDelta, ThinkingDelta, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.models import Listing, Model

GENERATE, TALK = "textgen.generate", "textgen.chat"
HISTORY = {"internal": [["q", "a"]], "visible": [["Q", "A"]]}
ANSWER = [ThinkingDelta("hm"), TextDelta("x"), TextDelta("€"), Done()]


def test_a_stream_numbers_its_messages():
    assert payloads(stream(GENERATE, ANSWER)) == [
        {"event": "text_stream", "message_num": 0, "text": "x"},
        {"event": "text_stream", "message_num": 1, "text": "€"},
        {"event": "stream_end", "message_num": 2},
    ]
    assert whole(GENERATE, ANSWER) == {"results": [{"text": "x€"}]}


@pytest.mark.parametrize("client", [GENERATE, TALK])
def test_an_error_still_ends_the_stream(client):
    failed = payloads(stream(client, [], failure=Failure(Kind.TIMEOUT, "late")))
    assert failed == [{"event": "stream_end", "message_num": 0, "error": "late"}]


def test_defaults_and_aliases_are_the_old_servers():
    request = read(GENERATE, {"prompt": "p", "rep_pen": 1.2, "seed": -1, "tfs": 1, "top_a": 0.5})
    assert request.sampling == {"temperature": 0.5, "top_p": 1, "repeat_penalty": 1.2}
    assert (request.max_tokens, request.dropped) == (200, ["top_a"])
    assert read(GENERATE, hello(GENERATE, do_sample=False)).sampling["temperature"] == 0
    preset = read(GENERATE, hello(GENERATE, preset="simple-1", stopping_strings=["\nYou:"]))
    assert (preset.sampling, preset.dropped, preset.stop) == ({}, ["preset"], ["\nYou:"])


def test_a_grammar_is_refused_by_name():
    with pytest.raises(Failure, match="grammar_string"):
        read(GENERATE, hello(GENERATE, grammar_string="root ::= 'a'"))


@pytest.mark.parametrize(
    ("more", "asked", "internal", "visible"),
    [
        ({}, ["q", "a", "Hi"], [["q", "a"], ["Hi", "x€"]], [["Q", "A"], ["Hi", "x€"]]),
        ({"regenerate": True}, ["q"], [["q", "x€"]], [["Q", "x€"]]),
        ({"_continue": True}, ["q", "a"], [["q", "ax€"]], [["Q", "Ax€"]]),
    ],
)
def test_chat_adds_to_replaces_or_extends_the_history(more, asked, internal, visible):
    body, request = forward(TALK, hello(TALK, history=HISTORY, **more), CHAT)
    assert [message["content"] for message in body["messages"]] == asked
    assert request.must_continue == ("_continue" in more)
    history = {"internal": internal, "visible": visible}
    assert whole(TALK, ANSWER, request) == {"results": [{"history": history}]}
    assert payloads(stream(TALK, ANSWER, request))[-2]["history"] == history


def test_a_character_is_its_context_and_greeting():
    body = hello(TALK, name2="Ada", context="You are {{char}}.", greeting="Hello, {{user}}.")
    asked, request = forward(TALK, body, CHAT)
    assert [m["content"] for m in asked["messages"]] == ["You are Ada.", "Hello, You.", "Hi"]
    history = whole(TALK, ANSWER, request)["results"][0]["history"]
    assert history["internal"][0] == ["<|BEGIN-VISIBLE-CHAT|>", "Hello, You."]


def test_a_long_history_is_not_resent_for_every_token():
    request = read(TALK, hello(TALK, history={"internal": [["q" * 100_000, "a"]]}))
    raw = stream(TALK, [*[TextDelta("word")] * 1000, Done()], request)
    assert len(raw) < 4000 * BYTES_PER_CHARACTER + 2 * 210_000
    assert payloads(raw)[-2]["history"]["internal"][-1] == ["Hi", "word" * 1000]


def test_token_count():
    request = read("textgen.count", {"prompt": "p"})
    assert (request.operation, request.prompt) == ("count", "p")
    assert whole("textgen.count", [Done(usage=Usage(4))], request) == {"results": [{"tokens": 4}]}


def test_models_can_be_seen_but_not_changed():
    listings = [Listing(Model(name, frozenset(), 2048), 1, 0.0) for name in ("a:latest", "b")]
    assert model_reply(None, "a", listings) == {"result": "a"}
    assert model_reply({"action": "list"}, "a", listings) == {"result": ["a", "b"]}
    loaded = model_reply({"action": "load", "model_name": "A"}, "a", listings)["result"]
    assert loaded["shared.settings"] == {"truncation_length": 2048}
    for order in ({"action": "unload"}, {"action": "load", "model_name": "b"}):
        with pytest.raises(Failure, match=r"\?model="):
            model_reply(order, "a", listings)
