"""What is peculiar to chat and text completions, and to Ollama."""

import ollama
import pytest
from openai.types import Completion

from tests.dialects.kit import (
    CHAT,
    OLLAMA,
    chat_stream,
    content,
    decode,
    forward,
    hello,
    payloads,
    read,
    render,
    sent,
    sse,
    stream,
    whole,
)
from tests.dialects.samples import FULL
from tests.support.wires import End, Say
from tokenferry.dialects.ollama import catalog
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.models import Listing, Model

COMPLETIONS, GENERATE = "openai.completions", "ollama.generate"


@pytest.mark.parametrize("engine", [COMPLETIONS, GENERATE])
def test_a_prompt_is_continued_raw(engine):
    for client in (COMPLETIONS, GENERATE, "textgen.generate"):
        body = sent(client, hello(client), engine, " there")
        assert (body["prompt"], body.get("raw", False)) == ("Hi there", engine == GENERATE)
    events = decode(engine, render(engine, [Say("a"), Say("b"), End("length")]))
    assert Completion.model_validate(whole(COMPLETIONS, events)).choices[0].text == "ab"
    lines = [ollama.GenerateResponse(**line) for line in payloads(stream(GENERATE, events))]
    assert ("".join(line.response for line in lines), lines[-1].done_reason) == ("ab", "length")


def test_a_templated_generate_is_not_continued_as_if_it_were_raw():
    with pytest.raises(Failure) as caught:
        sent(GENERATE, {"prompt": "Hi"}, GENERATE, "So far")
    assert caught.value.kind is Kind.DECLINED


def test_several_choices_and_their_logprobs_pass_through():
    request = read(CHAT, hello(CHAT, n=2, logprobs=True))
    pieces = [
        {"index": index, "delta": {"content": text}, "logprobs": {"content": [{"token": text}]}}
        for index, text in ((0, "a"), (1, "x"), (0, "b"))
    ]
    ends = [{"index": 0, "finish_reason": "stop"}, {"index": 1, "finish_reason": "length"}]
    events = decode(CHAT, sse({"choices": pieces}, {"choices": ends}), request=request)
    choices = whole(CHAT, events, request)["choices"]
    assert [(c["message"]["content"], c["finish_reason"]) for c in choices] == [
        ("ab", "stop"),
        ("x", "length"),
    ]
    assert choices[0]["logprobs"] == {"content": [{"token": "a"}, {"token": "b"}]}


def test_an_engine_that_ignores_n_is_found_out():
    with pytest.raises(Failure, match="`n`"):
        decode(
            CHAT, chat_stream({"content": "a"}), request=read(CHAT, hello(CHAT, n=2, stream=True))
        )


def test_ollama_is_made_to_call_a_required_tool():
    body = FULL[CHAT] | {"tool_choice": "required", "response_format": None}
    asked, request = forward(CHAT, body, OLLAMA)
    assert [s["properties"]["name"]["const"] for s in asked["format"]["anyOf"]] == ["f", "g"]
    raw = render(OLLAMA, [Say('{"name":"g",'), Say('"arguments":{"x":1}}'), End()])
    assert content(decode(OLLAMA, raw, request=request)) == [("g", '{"x":1}')]


def test_only_ollamas_own_clients_have_their_prompts_cut_silently():
    assert sent(CHAT, hello(CHAT), OLLAMA)["truncate"] is False
    assert "truncate" not in sent(OLLAMA, hello(OLLAMA), OLLAMA)


def test_ollamas_probes_find_capabilities_and_the_context_length():
    model = Model("m", frozenset({"generate", "tools", "vision"}), 4096, family="llama")
    shown = ollama.ShowResponse(**catalog.show(Listing(model, 1, 0.0)))
    assert shown.capabilities == ["completion", "tools", "vision"]
    assert shown.modelinfo == {"general.architecture": "llama", "llama.context_length": 4096}
    [tag] = ollama.ListResponse(**catalog.tags([Listing(model, 1, 0.0)])).models
    assert (tag.model, len(tag.digest)) == ("m:latest", 64)
    assert catalog.read_show({"model": "", "name": "m"}) == "m"
