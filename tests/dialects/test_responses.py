"""What is peculiar to Responses, and to Codex."""

import json
import re

import pytest

from tests.dialects.kit import (
    CHAT,
    RESPONSES,
    TALKERS,
    USER,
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
    understood,
    whole,
)
from tests.dialects.samples import FULL
from tests.dialects.sdks import RESPONSE_EVENT
from tests.support.wires import Call, End, Say
from tokenferry.turn.events import ArgumentsDelta, CallStart, Done, TextDelta
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.request import ToolCall, ToolResult

GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
TOOLS = [
    {"type": "web_search"},
    {"type": "custom", "name": "apply_patch", "format": GRAMMAR},
    {"type": "namespace", "name": "mcp__db", "tools": [{"type": "function", "name": "query"}]},
]


def test_no_event_is_skipped_and_the_item_keeps_its_id():
    events = payloads(stream(RESPONSES, [TextDelta("Hi"), Done()]))
    assert [event["type"].removeprefix("response.") for event in events] == (
        "created in_progress output_item.added content_part.added output_text.delta"
        " output_text.done content_part.done output_item.done completed".split()
    )
    assert len({event.get("item_id") or event["item"]["id"] for event in events[2:-1]}) == 1


@pytest.mark.parametrize("engine", TALKERS)
@pytest.mark.parametrize("as_item", [False, True])
def test_codexs_tool_types_make_the_round_trip(engine, as_item):
    item = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    body = {"input": [item, USER]} if as_item else {"input": [USER], "tools": TOOLS}
    offered, request = forward(RESPONSES, body, engine)
    assert not re.search("namespace|custom|additional_tools|web_search", json.dumps(offered))
    patch, query = read(engine, offered).tools
    assert "start: PATCH" in patch.description
    assert "tools.web_search" in request.dropped

    script = [Call(patch.name, ['{"input":"a\\', 'nb"}']), Call(query.name, ["{}"]), End()]
    events = decode(engine, render(engine, script))
    streamed = payloads(stream(RESPONSES, events, request))
    for event in streamed:
        RESPONSE_EVENT.validate_python(event)
    items = [event["item"] for event in streamed if event["type"] == "response.output_item.done"]
    assert items == whole(RESPONSES, events, request)["output"]
    assert (items[0]["type"], items[0]["input"]) == ("custom_tool_call", "a\nb")
    assert (items[1]["name"], items[1]["namespace"]) == ("query", "mcp__db")

    outputs = [
        {"type": f"{x['type']}_output", "call_id": x["call_id"], "output": "ok"} for x in items
    ]
    history = understood(RESPONSES, body | {"input": body["input"] + items + outputs}, engine)
    calls = [(p.name, p.arguments) for p in history.parts() if isinstance(p, ToolCall)]
    assert calls == [(patch.name, '{"input":"a\\nb"}'), (query.name, "{}")]
    assert sum(isinstance(part, ToolResult) for part in history.parts()) == 2


def test_flat_names_fit_and_never_collide():
    pairs = [("a", "b__c"), ("a__b", "c"), ("a.b", "é"), ("n" * 90, "x"), ("n" * 91, "x")]
    tools = [{"type": "namespace", "name": space, "tools": [{"name": n}]} for space, n in pairs]
    request = read(RESPONSES, hello(RESPONSES, tools=[*tools, {"name": "a__b__c"}]))
    names = [tool.name for tool in request.tools]
    assert len(set(names)) == 6
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in names)
    output = whole(RESPONSES, [*(CallStart(name, name) for name in names), Done()], request)[
        "output"
    ]
    assert [(x.get("namespace"), x["name"]) for x in output] == [*pairs, (None, "a__b__c")]


def test_the_number_of_tools_is_bounded():
    with pytest.raises(Failure, match="4096"):
        read(RESPONSES, hello(RESPONSES, tools=[{"name": f"t{n}"} for n in range(4097)]))


def test_words_between_a_call_and_its_output_do_not_part_them():
    items = [
        USER,
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"role": "assistant", "content": "Running it."},
        {"role": "developer", "content": "Approved."},
        {"type": "function_call_output", "call_id": "a", "output": "ok"},
    ]
    messages = sent(RESPONSES, {"input": items}, CHAT)["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "user"]


@pytest.mark.parametrize(("limit", "reason"), [(3, "length"), (4, "stop")])
def test_completed_at_the_token_limit_means_length(limit, reason):
    request = read(CHAT, hello(CHAT, max_tokens=limit))
    raw = render(RESPONSES, [Say("a"), End(output=3)])
    assert decode(RESPONSES, raw, request=request)[-1].reason == reason


@pytest.mark.parametrize("failure", [None, Failure(Kind.WORKER_LOST, "gone")])
def test_half_a_call_is_never_handed_over_to_be_run(failure):
    events = [
        CallStart("a", "f"),
        ArgumentsDelta('{"cmd":"mv'),
        *([] if failure else [Done("length")]),
    ]
    streamed = payloads(stream(RESPONSES, events, failure=failure))
    assert not any(event["type"].endswith(".done") for event in streamed)
    last = RESPONSE_EVENT.validate_python(streamed[-1])
    assert last.type == ("response.failed" if failure else "response.incomplete")


def test_items_without_indexes_closed_at_the_end_are_read_once():
    message = {"type": "message", "id": "m", "content": [{"text": "Hi"}]}
    call = {"type": "function_call", "call_id": "fc_1", "name": "f", "arguments": '{"x":1}'}
    raw = sse(
        {"type": "response.output_text.delta", "item_id": "m", "delta": "Hi"},
        {"type": "response.output_item.added", "item": call | {"arguments": ""}},
        {"type": "response.function_call_arguments.delta", "item_id": "fc_1", "delta": '{"x":1}'},
        {"type": "response.output_item.done", "item": message},
        {"type": "response.output_item.done", "item": call | {"id": "late"}},
        {"type": "response.completed", "response": {"output": [message, call]}},
    )
    assert content(decode(RESPONSES, raw)) == [("text", "Hi"), ("f", '{"x":1}')]


def test_phase_logprobs_and_unknown_items_pass_through():
    logprobs = [{"token": "a", "logprob": -1.0, "bytes": [97], "top_logprobs": []}]
    compaction = {"type": "compaction", "id": "c", "encrypted_content": "z"}
    raw = sse(
        {"type": "response.output_item.added", "item": {"type": "message", "phase": "commentary"}},
        {"type": "response.output_text.delta", "delta": "a", "logprobs": logprobs},
        {"type": "response.output_item.done", "item": compaction},
        {"type": "response.completed", "response": {}},
    )
    reply = whole(RESPONSES, events := decode(RESPONSES, raw))
    message, other = reply["output"]
    assert (message["phase"], message["content"][0]["logprobs"]) == ("commentary", logprobs)
    assert other == compaction
    assert payloads(stream(RESPONSES, events))[-1]["response"] == reply


def test_openai_is_sent_no_ids_and_no_thinking_that_it_did_not_encrypt():
    body, request = forward(RESPONSES, FULL[RESPONSES], RESPONSES, model="gpt-5")
    assert not any(item["type"] == "reasoning" or "id" in item for item in body["input"])
    assert (body["store"], request.dropped) == (False, ["input.reasoning"])


def test_tools_from_other_dialects_do_not_become_strict():
    assert [tool["strict"] for tool in sent(CHAT, FULL[CHAT], RESPONSES)["tools"]] == [False] * 2
