"""What is carried from one dialect to another that has no plain equivalent for it."""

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
    understood,
    whole,
)
from tokenferry.dialects.table import DIALECTS
from tokenferry.turn.attachments import leave_out
from tokenferry.turn.events import Done, TextDelta
from tokenferry.turn.failure import Failure
from tokenferry.turn.history import text_of
from tokenferry.turn.request import File

CLAUDE = "claude-sonnet-4-5"
every_engine = pytest.mark.parametrize("engine", TALKERS)


def after_a_tool(block):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
    turns = [USER, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    return hello(MESSAGES, messages=turns)


@every_engine
def test_a_pdf_from_a_tool_is_carried_or_leaves_a_note(engine):
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x"}
    request = read(MESSAGES, after_a_tool({"type": "document", "source": source}))
    side = DIALECTS[engine].engine
    leave_out(request, lambda part, role: side.takes_file(part))
    body = json.dumps(side.write(request))
    assert ("JVBERi0x" in body) == (engine != OLLAMA)
    assert ("left out" in body) == bool(request.dropped) == (engine == OLLAMA)


@every_engine
def test_a_browsers_tabs_are_words_and_not_urls_to_fetch(engine):
    body = after_a_tool({"type": "browser_state", "tabs": [{"url": "http://x.test/a"}]})
    got, request = forward(MESSAGES, body, engine)
    assert "x.test/a" in json.dumps(got)
    assert not request.fetches


@every_engine
@pytest.mark.parametrize("first_try", [True, False])
def test_the_time_reaches_the_model(engine, first_try):
    item = {"type": "current_time_reminder", "id": "t", "current_time": "2030-01-02T03:04:05Z"}
    body, request = forward(RESPONSES, {"input": [USER, item]}, engine, verbatim=first_try)
    assert not request.native_only
    assert "2030-01-02T03:04:05Z" in text_of(read(engine, body).parts())
    assert "current_time_reminder" not in read(engine, body).hints


def test_an_unknown_item_or_part_that_holds_text_arrives_as_text():
    patch = {"type": "apply_patch_call", "operation": {"path": "a.py", "diff": "+one"}}
    part = {"type": "novel", "text": "two"}
    body = {"input": [patch, {"role": "user", "content": [part]}]}
    got, request = forward(RESPONSES, body, CHAT)
    assert "+one" in got["messages"][0]["content"]
    assert got["messages"][0]["content"].endswith("two")
    assert not (request.fetches or request.native_only)


@pytest.mark.parametrize(("client", "engine"), [(CHAT, GEMINI), (GEMINI, CHAT), (RESPONSES, CHAT)])
def test_a_recording_is_carried(client, engine):
    part = {
        CHAT: {"type": "input_audio", "input_audio": {"data": "UklG", "format": "wav"}},
        GEMINI: {"inlineData": {"mimeType": "audio/wav", "data": "UklG"}},
        RESPONSES: {"type": "input_audio", "audio_url": "data:audio/wav;base64,UklG"},
    }[client]
    [file] = (
        p for p in understood(client, asking(client, part), engine).parts() if type(p) is File
    )
    assert (file.media_type, file.data) == ("audio/wav", "UklG")


WITH_LOGPROBS = {
    CHAT: {"logprobs": True, "top_logprobs": 2},
    OLLAMA: {"logprobs": True, "top_logprobs": 2},
    RESPONSES: {"include": ["message.output_text.logprobs"], "top_logprobs": 2},
    GEMINI: {"generationConfig": {"responseLogprobs": True, "logprobs": 2}},
}


@pytest.mark.parametrize("client", WITH_LOGPROBS)
def test_a_wish_for_logprobs_is_carried_or_refused(client):
    body = hello(client, **WITH_LOGPROBS[client])
    assert [understood(client, body, engine).logprobs for engine in WITH_LOGPROBS] == [2] * 4
    with pytest.raises(Failure, match="logprobs"):
        sent(client, body, MESSAGES)


@pytest.mark.parametrize("engine", [RESPONSES, GEMINI])
@pytest.mark.parametrize("client", WITH_LOGPROBS)
def test_logprobs_come_back(client, engine):
    token = {"token": "a", "logprob": -0.25, "top_logprobs": [{"token": "b", "logprob": -1.75}]}
    result = {
        "chosenCandidates": [{"token": "a", "logProbability": -0.25}],
        "topCandidates": [{"candidates": [{"token": "b", "logProbability": -1.75}]}],
    }
    candidate = {"content": {"parts": [{"text": "a"}]}, "logprobsResult": result}
    raw = {
        RESPONSES: sse(
            {"type": "response.output_text.delta", "delta": "a", "logprobs": [token]},
            {"type": "response.completed", "response": {}},
        ),
        GEMINI: sse({"candidates": [candidate | {"finishReason": "STOP"}]}),
    }[engine]
    events = decode(engine, raw, request=read(client, hello(client, **WITH_LOGPROBS[client])))
    for reply in (json.dumps(whole(client, events)), stream(client, events).decode()):
        assert "-0.25" in reply
        assert "-1.75" in reply


@pytest.mark.parametrize("pieces", [['"r', 'ed"'], ["red"], [' "r\\u0065d"\n']])
def test_a_value_of_an_enum_comes_without_quotes(pieces):
    schema = {"type": "STRING", "enum": ["red", "blue"]}
    config = {"responseMimeType": "text/x.enum", "responseSchema": schema}
    body, request = forward(GEMINI, hello(GEMINI, generationConfig=config), CHAT)
    assert not request.native_only
    assert body["response_format"]["json_schema"]["schema"]["enum"] == ["red", "blue"]
    events = [*map(TextDelta, pieces), Done()]
    for chunk in (whole(GEMINI, events, request), *payloads(stream(GEMINI, events, request))):
        assert chunk["candidates"][0]["content"]["parts"] == [{"text": "red"}]


def test_claude_gets_json_mode_as_an_instruction():
    wanted = hello(CHAT, response_format={"type": "json_object"})
    body, request = forward(CHAT, wanted, MESSAGES, model=CLAUDE)
    assert "JSON object" in body["system"]
    assert "output_config" not in body
    assert "format" in request.dropped


def test_claude_gets_every_object_closed_and_is_told_what_it_cannot_be_held_to():
    inner = {"type": "object", "properties": {"minimum": {"type": "integer", "minimum": 1}}}
    schema = {"type": "object", "properties": {"a": {"items": inner}}, "$defs": {"b": inner}}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]
    body, request = forward(
        CHAT, hello(CHAT, response_format=wanted, tools=tools), MESSAGES, model=CLAUDE
    )
    closed = body["output_config"]["format"]["schema"]
    assert closed == body["tools"][0]["input_schema"]
    assert json.dumps(closed).count('"additionalProperties": false') == 3
    assert closed["$defs"]["b"]["properties"] == {
        "minimum": {"type": "integer", "description": '{"minimum":1}'}
    }
    assert {"format.minimum", "tools.minimum"} <= set(request.dropped)


def test_an_unread_field_is_named_at_any_depth():
    call = {"id": "a", "function": {"name": "f", "arguments": "{}", "novelty": 1}}
    body = hello(CHAT, messages=[USER, {"role": "assistant", "tool_calls": [call]}])
    assert read(CHAT, body).hints == ["messages.tool_calls.function.novelty"]
