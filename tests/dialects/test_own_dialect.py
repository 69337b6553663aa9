"""Between a client and an engine of one dialect, only the guards change anything."""

import json

import pytest

from tests.dialects.kit import (
    CHAT,
    GEMINI,
    MESSAGES,
    OLLAMA,
    RESPONSES,
    TALKERS,
    USER,
    asking,
    decode,
    forward,
    hello,
    payloads,
    read,
    sent,
    sse,
    stream,
    whole,
)
from tests.dialects.sdks import RESPONSE_EVENT, final_message
from tokenferry.dialects.table import DIALECTS, read_leniently
from tokenferry.dialects.wire import dumps
from tokenferry.turn.events import Done, Extra, TextDelta
from tokenferry.turn.failure import Failure

ODD = {"role": "critic", "content": "Hm."}
LATE = [USER, {"role": "assistant", "content": "A "}, {"role": "system", "content": "Late."}, USER]
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}", "async": True}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "1", "status": "completed"}


def lenient(client, body):
    return read_leniently(DIALECTS[client], dumps(body))[1]


def verbatim(client, body, **overrides):
    return forward(client, body, client, verbatim=True, **overrides)


@pytest.mark.parametrize(
    ("client", "more"),
    [
        (CHAT, {"messages": [ODD], "temperature": "warm", "tools": [{"function": {}}]}),
        (CHAT, {"reasoning": {"effort": 3}}),
        (OLLAMA, {"messages": [ODD], "format": "xml", "think": {"a": 1}}),
        (OLLAMA, {"options": {"top_k": 1.5}}),
        (MESSAGES, {"messages": [ODD], "thinking": "yes", "tools": [{"name": 1}]}),
        (MESSAGES, {"max_tokens": 0}),
        (RESPONSES, {"input": [ODD], "reasoning": 1, "tools": [{"type": "function"}]}),
        (RESPONSES, {"max_output_tokens": 0, "tool_choice": "perhaps"}),
        (GEMINI, {"contents": [{"role": "critic"}], "toolConfig": 1}),
        (GEMINI, {"generationConfig": {"topK": "many", "thinkingConfig": {"thinkingBudget": -5}}}),
    ],
)
def test_what_cannot_be_read_is_the_engines_to_judge(client, more):
    body = hello(client, **more)
    assert lenient(client, body).objections
    got, _ = verbatim(client, body)
    assert {name: got[name] for name in more} == more


@pytest.mark.parametrize(
    ("client", "more"),
    [
        (
            MESSAGES,
            {"messages": LATE, "system": "S", "tools": [{"name": "f", "defer_loading": True}]},
        ),
        (OLLAMA, {"messages": LATE}),
        (
            GEMINI,
            {"contents": [{"parts": [{"text": "a"}]}, {"role": "user", "parts": [{"text": "b"}]}]},
        ),
        (RESPONSES, {"input": [*LATE, CALL, OUTPUT], "reasoning": {"mode": "standard"}}),
        (
            RESPONSES,
            {
                "tools": [{"type": "function", "name": n, "output_schema": {"a": 1}} for n in "fg"],
                "tool_choice": {"type": "function", "name": "g"},
            },
        ),
    ],
)
def test_nothing_is_mended_until_the_engine_has_refused_it(client, more):
    got, request = verbatim(client, hello(client, **more))
    assert {name: got[name] for name in more} == more
    assert not request.dropped


@pytest.mark.parametrize("client", [CHAT, RESPONSES, MESSAGES, GEMINI])
def test_a_url_is_noticed_in_a_part_that_cannot_be_read(client):
    part = {"type": 1, "text": 2, "url": "http://x.test/a"}
    assert lenient(client, asking(client, part)).fetches


def test_a_reference_is_noticed_in_a_tool_that_may_not_be_called():
    function = {"name": "f", "parameters": {"$ref": "http://x.test/a"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"tools": []}}
    assert read(CHAT, hello(CHAT, tools=[{"function": function}], tool_choice=choice)).fetches


def test_a_forced_hosted_tool_is_refused_outright():
    tools = [{"type": "web_search_1", "name": "w"}]
    with pytest.raises(Failure, match="tool_choice"):
        lenient(MESSAGES, hello(MESSAGES, tools=tools, tool_choice={"type": "tool", "name": "w"}))


def test_an_items_id_cannot_name_something_in_the_owners_account():
    answer = {"type": "message", "role": "assistant", "content": "A", "id": "msg_theirs"}
    assert verbatim(RESPONSES, {"input": [USER, answer]})[0]["input"][1]["id"] == "msg_1"


def tool_changes(client):
    """Adds the function `g` and a hosted tool, and takes away `f`."""
    if client == RESPONSES:
        added = [{"definition": tool} for tool in ({"name": "g"}, {"type": "web_search"})]
        tools = {"add": added, "remove": [{"type": "function", "name": "f"}]}
        update = {"type": "configuration_update", "tools": tools, "reasoning": {"effort": "low"}}
        return {"input": [USER, update], "tools": [{"type": "function", "name": "f"}]}
    blocks = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
        for tool in ({"name": "g"}, {"type": "web_search_1", "name": "w"})
    ]
    blocks.append({"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}})
    messages = [USER, {"role": "system", "content": blocks}]
    return hello(MESSAGES, messages=messages, tools=[{"name": "f"}])


@pytest.mark.parametrize("model", ["m", "claude-opus-5-6", "gpt-6"])
@pytest.mark.parametrize("first_try", [True, False])
@pytest.mark.parametrize("engine", TALKERS)
@pytest.mark.parametrize("client", [RESPONSES, MESSAGES])
def test_tools_change_within_a_conversation_but_never_to_hosted_ones(
    client, engine, first_try, model
):
    body, request = forward(client, tool_changes(client), engine, verbatim=first_try, model=model)
    assert "web_search" not in json.dumps(body)
    assert any(name.startswith("tools.web_search") for name in request.dropped)
    assert [tool.name for tool in read(engine, body).tools] == ["g"]
    in_place = client == engine == MESSAGES and first_try and "claude" in model
    assert ("tool_addition" in json.dumps(body)) == in_place
    assert client == MESSAGES or read(engine, body).thinking.enabled


@pytest.mark.parametrize("kind", ["browser_toolset_20260801", "wait_20261101"])
def test_the_tools_that_a_client_runs_for_claude_are_kept(kind):
    body = hello(MESSAGES, tools=[{"type": kind}])
    assert sent(MESSAGES, body, MESSAGES)["tools"] == [{"type": kind}]
    assert read(MESSAGES, body).native_only == ["tools[0]"]


def test_a_message_keeps_the_fields_that_the_vocabulary_lacks():
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}, "caller": {"type": "direct"}}
    large = {"type": "redacted_thinking", "data": "x" * 2**20}
    rest = {
        "content": [large, call | {"input": {"x": 1}}],
        "stop_reason": "server_timeout",
        "novelty": {"a": [1]},
    }
    events = decode(MESSAGES, sse({"type": "message", **rest}), request=read(MESSAGES))
    reply = whole(MESSAGES, events)
    assert reply == reply | rest
    streamed = payloads(stream(MESSAGES, events))
    assert [e["content_block"] for e in streamed if "content_block" in e] == [large, call]
    assert streamed[-2]["novelty"] == rest["novelty"]
    again = decode(MESSAGES, stream(MESSAGES, events), request=read(MESSAGES))
    assert whole(MESSAGES, again) == reply


def test_a_response_keeps_the_fields_and_parts_that_the_vocabulary_lacks():
    note = {"type": "url_citation", "url": "u", "title": "t", "start_index": 0, "end_index": 1}
    logprobs = [{"token": "a", "logprob": -1.0, "bytes": [97], "top_logprobs": []}]
    text = {"type": "output_text", "text": "a", "annotations": [note], "logprobs": logprobs}
    output = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [text], "novelty": 1},
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        CALL,
    ]
    rest = {"status": "completed", "service_tier": "flex"}
    usage = {"input_tokens": 3, "output_tokens": 2, "cost": 0.5}
    raw = sse({"id": "theirs", "model": "theirs", "output": output, "usage": usage, **rest})
    events = decode(RESPONSES, raw, request=read(RESPONSES))
    reply = whole(RESPONSES, events)
    assert reply == reply | rest | {"id": "resp_id1", "model": "m"}
    assert reply["usage"]["cost"] == 0.5
    output[0]["summary"] = [{"type": "summary_text", "text": "hm"}]  # as which it is streamed
    assert [got | want for got, want in zip(reply["output"], output, strict=True)] == reply[
        "output"
    ]
    streamed = payloads(stream(RESPONSES, events))
    assert [RESPONSE_EVENT.validate_python(event).sequence_number for event in streamed] == list(
        range(len(streamed))
    )
    assert streamed[-1]["response"] == reply
    again = decode(RESPONSES, stream(RESPONSES, events), request=read(RESPONSES))
    del reply["output"][0]["content"]  # an engine's thinking is taken in the form that it streams
    assert whole(RESPONSES, again) == reply


def test_a_candidate_keeps_the_fields_and_parts_that_the_vocabulary_lacks():
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA" * 2**18}}
    parts = [{"text": "a", "partMetadata": {"b": 1}}, image]
    ratings = {"safetyRatings": [{"category": "HARM_CATEGORY_HARASSMENT"}]}
    usage = {"promptTokenCount": 1, "candidatesTokenCount": 2, "trafficType": "ON_DEMAND"}
    raw = sse(
        {"candidates": [{"content": {"parts": parts}, **ratings}], "modelStatus": {"a": 1}},
        {
            "candidates": [{"finishReason": "STOP", **ratings}],
            "usageMetadata": usage,
            "modelVersion": "theirs",
        },
    )
    events = decode(GEMINI, raw, request=read(GEMINI))
    reply = whole(GEMINI, events)
    assert reply["candidates"] == [
        {
            "content": {"role": "model", "parts": parts},
            "index": 0,
            "finishReason": "STOP",
            **ratings,
        }
    ]
    assert (reply["modelStatus"], reply["modelVersion"]) == ({"a": 1}, "m")
    assert reply["usageMetadata"] == usage | {"totalTokenCount": 3}
    again = whole(GEMINI, decode(GEMINI, stream(GEMINI, events), request=read(GEMINI)))
    assert again == reply


FORGED = {
    "id": "forged",
    "model": "forged",
    "error": "forged",
    "type": "forged",
    "status": "forged",
}


def test_a_worker_cannot_forge_what_the_relay_writes():
    def written(client, early, last):
        extra = Extra(client, dumps(early))
        events = [extra, TextDelta("a"), Done("length", extra=Extra(client, dumps(last)))]
        return stream(client, events), whole(client, events)

    data, reply = written(
        MESSAGES, {}, {"message": FORGED | {"status": 0}, "delta": {"stop_reason": "end_turn"}}
    )
    assert "forged" not in f"{data}{reply}"
    assert final_message(data).stop_reason == reply["stop_reason"] == "max_tokens"

    data, reply = written(RESPONSES, {}, {"response": FORGED | {"type": 0}, "completed": True})
    assert "forged" not in f"{data}{reply}"
    assert payloads(data)[-1]["type"] == f"response.{reply['status']}" == "response.incomplete"

    stop = {"candidate": {"finishReason": "stop", "finish_reason": "STOP"}}
    chunk = {"error": "forged", "model_version": "forged", "candidates": "forged"}
    data, reply = written(GEMINI, stop, stop | {"chunk": chunk})
    assert not any(word in f"{data}{reply}".lower() for word in ("forged", "stop"))
