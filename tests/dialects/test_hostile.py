"""Whatever a client, an engine or a worker sends, the worst outcome is a `Failure`."""

import copy
import json
from contextlib import suppress

import pytest

from tests.dialects.kit import (
    CHAT,
    CLIENTS,
    GEMINI,
    HELLO,
    MESSAGES,
    RESPONSES,
    STREAMERS,
    TALKERS,
    USER,
    decode,
    forward,
    payloads,
    render,
    stream,
    whole,
)
from tests.dialects.samples import FULL
from tests.support.wires import Call, End, Say, Think
from tokenferry.dialects.table import DIALECTS, read_leniently, read_request
from tokenferry.dialects.wire import dumps
from tokenferry.turn.events import ArgumentsDelta, CallStart, Done, Extra, TextDelta
from tokenferry.turn.failure import Failure, Kind

GONE = object()
JUNK = [GONE, None, True, -1, 10**400, 1e308, "", "null", " ", [], [None], ["x"], [{}], {}, {"": 1}]
#: Words that send a reader down another branch, tried wherever a type or a role is named.
KINDS = (
    "system developer assistant model tool function text image image_url input_image input_file"
    " file document search_result thinking tool_use tool_result reasoning message custom namespace"
    " custom_tool_call function_call_output additional_tools allowed_tools"
    " configuration_update tool_addition compaction browser_state novel".split()
)
EMBED = {"content": {"parts": [{"text": "a"}]}, "outputDimensionality": 2}
CODEX = {
    "input": [
        {"type": "additional_tools", "tools": [{"type": "custom", "name": "c", "format": {}}]},
        {"role": "developer", "content": [{"type": "input_text", "text": "s"}]},
        {"type": "custom_tool_call", "call_id": "a", "name": "q", "namespace": "n", "input": "i"},
        {"type": "reasoning", "summary": [{"text": "s"}], "content": [{"text": "c"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "q"}]}],
    "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "c"}]},
}
PREFILLED = [USER, {"role": "assistant", "content": [{"type": "text", "text": "a"}]}]
CHOICE = {"type": "tool", "name": "f"}
UPDATE = {
    "type": "configuration_update",
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "text"}},
    "tools": {"add": [{"definition": {"name": "f"}}], "remove": [{"type": "namespace"}]},
}
ADDITION = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": CHOICE}}
BODIES = [
    (RESPONSES, {"input": [USER, UPDATE], "include": ["a"]}),
    (MESSAGES, {"messages": [USER, {"role": "system", "content": [ADDITION]}]}),
    *FULL.items(),
    *HELLO.items(),
    (RESPONSES, CODEX),
    (CHAT, {"messages": PREFILLED, "stop": ["x"], "n": 2, "chat_template_kwargs": {"a": 1}}),
    (MESSAGES, {"messages": PREFILLED, "tools": [{"type": "custom", "name": "f"}]}),
    (MESSAGES, {"messages": [USER], "tools": [{"name": "f"}], "tool_choice": CHOICE}),
    ("anthropic.count", HELLO[MESSAGES]),
    ("gemini.count", {"generateContentRequest": HELLO[GEMINI]}),
    ("gemini.embed", EMBED),
    ("gemini.batch_embed", {"requests": [EMBED]}),
    ("openai.embeddings", {"input": ["a"], "dimensions": 2}),
    ("openai.rerank", {"query": "q", "documents": ["a"]}),
    ("ollama.embed", {"input": ["a"], "options": {"a": 1}}),
    ("ollama.embeddings", {"prompt": "a"}),
    ("ollama.generate", {"prompt": "a", "system": "s", "images": ["/9j/++++"]}),
    ("textgen.count", {"prompt": "a"}),
    ("textgen.chat", {"history": {"internal": [["a", "b"]], "visible": []}, "_continue": True}),
]


def mutants(value, key=None):
    """`value` with each of its nodes in turn replaced by each piece of junk."""
    yield from JUNK + (KINDS if key in ("type", "role") else [])
    if isinstance(value, dict | list):
        for inner in value if isinstance(value, dict) else range(len(value)):
            for mutant in mutants(value[inner], inner):
                changed = copy.copy(value)
                changed[inner] = mutant
                if mutant is GONE:
                    del changed[inner]
                yield changed


def engines_for(request):
    if request.operation == "embed":
        return ["openai.embeddings", "ollama.embed", "gemini.batch_embed"]
    if request.prompt is not None:
        return ["openai.completions", "ollama.generate"]
    return ["anthropic.count", "gemini.count"] if request.operation == "count" else TALKERS


@pytest.mark.parametrize(("client", "body"), BODIES, ids=[client for client, _ in BODIES])
def test_a_mutated_request_is_served_or_refused(client, body):
    served = refused = 0
    for mutant in (each for each in mutants(body) if each is not GONE):
        try:
            request = read_leniently(DIALECTS[client], dumps(mutant))[1]
        except Failure as failure:
            assert failure.kind.status == 400
            refused += 1
            continue
        served += 1
        ways = [(engine, False) for engine in engines_for(request) if not request.objections]
        ways += [(client, False), (client, True)] if DIALECTS[client].engine else []
        for engine, verbatim in dict.fromkeys(ways):
            for continuation, model in (("", "m"), ("more ", "claude-sonnet-4-5")):
                with suppress(Failure):
                    forward(client, mutant, engine, continuation, model=model, verbatim=verbatim)
    assert served
    assert refused


@pytest.mark.parametrize("client", sorted(DIALECTS))
@pytest.mark.parametrize(
    "body",
    [b"", b"a=1", b"[]", b'{"a":"\xff"}', b"[" * 99999]
    + [b'{"a":' * depth + b"1" + b"}" * depth for depth in (200, 900)],
    ids=lambda body: f"{body[:8]!r}{len(body)}",
)
def test_a_body_that_is_not_a_sane_json_object_is_a_400(client, body):
    with pytest.raises(Failure) as caught:
        read_request(DIALECTS[client], body)
    assert caught.value.kind is Kind.BAD_REQUEST
    assert "JSON" in json.dumps(DIALECTS[client].error(caught.value))


@pytest.mark.parametrize("engine", STREAMERS)
def test_a_mutated_stream_ends_once_or_fails(engine):
    script = [Think("t", "c2ln"), Say("a"), Call("f", ["{", "}"]), End()]
    good = payloads(render(engine, script))
    frame = b"%b\n" if engine.startswith("ollama") else b"data: %b\n\n"
    lines = [frame % dumps(payload) for payload in good]
    for index, payload in enumerate(good):
        for mutant in mutants(payload):
            changed = b"" if mutant is GONE else frame % dumps(mutant)
            with suppress(Failure):
                events = decode(engine, *lines[:index], changed, *lines[index + 1 :])
                assert [type(event) for event in events].index(Done) == len(events) - 1
                for client in {engine, CHAT}:
                    assert stream(client, events)
                    assert whole(client, events)


@pytest.mark.parametrize("client", CLIENTS)
def test_garbage_in_a_workers_extras_is_written_or_refused(client):
    names = (
        "usage message choice block citation item logprobs part candidate promptFeedback"
        " stop_reason stop_details".split()
    )
    inner = "finishReason phase cache_creation_input_tokens prompt_tokens_details".split()
    values = [*JUNK[1:], *(dict.fromkeys(inner, junk) for junk in JUNK[1:])]
    garbage = [dumps({name: value}) for name in names for value in values]
    garbage += [b"", b"\xff", b"[]", b'{"a":' * 900 + b"1" + b"}" * 900]
    written = 0
    for data in garbage:
        extra = Extra(client, data)
        call = [CallStart("a", "f"), ArgumentsDelta("{}")]
        for events in (
            [extra, TextDelta("a"), extra, TextDelta("b"), *call, extra, Done(extra=extra)],
            [call[0], extra, call[1], Done()],
        ):
            with suppress(Failure):
                written += bool(payloads(stream(client, events)))
            with suppress(Failure):
                written += bool(whole(client, events))
    assert written
