"""What is peculiar to Gemini."""

import json

import pytest
from google.genai import types

from tests.dialects.kit import (
    CHAT,
    GEMINI,
    MESSAGES,
    OLLAMA,
    RESPONSES,
    TALKERS,
    USER,
    decode,
    forward,
    hello,
    read,
    render,
    sent,
    sse,
    stream,
    whole,
)
from tests.dialects.samples import FULL
from tests.dialects.sdks import gemini_client
from tests.support.wires import Call, End, Say, Think
from tokenferry.dialects import gemini
from tokenferry.turn.events import Done, TextDelta, ThinkingDelta, Usage
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.models import Listing, Model

OWN_SCHEMA = {
    "type": "OBJECT",
    "properties": {
        "snake_name": {"type": "ARRAY", "items": {"type": "STRING"}, "min_items": "1"},
        "type": {"any_of": [{"type": "STRING", "enum": ["OBJECT"]}, {"type": "NULL"}]},
        "n": {"type": "INTEGER", "nullable": True},
    },
}
JSON_SCHEMA = {
    "type": "object",
    "properties": {
        "snake_name": {"type": "array", "items": {"type": "string"}, "minItems": 1},
        "type": {"anyOf": [{"type": "string", "enum": ["OBJECT"]}, {"type": "null"}]},
        "n": {"type": ["integer", "null"]},
    },
}


@pytest.mark.parametrize(
    ("parameters", "response", "schema"),
    [
        ("parameters", "responseSchema", OWN_SCHEMA),
        ("parameters_json_schema", "responseJsonSchema", JSON_SCHEMA),
    ],
)
def test_both_schema_fields_reach_the_engine_as_json_schema(parameters, response, schema):
    tools = [{"functionDeclarations": [{"name": "f", parameters: schema}]}]
    body = sent(GEMINI, hello(GEMINI, tools=tools, generationConfig={response: schema}), CHAT)
    assert body["tools"][0]["function"]["parameters"] == JSON_SCHEMA
    assert body["response_format"]["json_schema"]["schema"] == JSON_SCHEMA


def test_every_data_line_is_json_and_the_last_has_the_finish_reason():
    raw = stream(GEMINI, decode(CHAT, render(CHAT, [Say("a"), End()])), restless=True)
    chunks = [json.loads(line.removeprefix(b"data: ")) for line in raw.splitlines() if line]
    assert [chunk["candidates"][0].get("finishReason") for chunk in chunks] == [None, "STOP"]


@pytest.mark.parametrize("texts", [[], ["a", "b", "c"]])
def test_without_sse_the_stream_is_one_json_array(texts):
    request = read(GEMINI)
    request.reply_options["sse"] = False
    events = list(map(TextDelta, texts))
    chunks = json.loads(stream(GEMINI, [*events, Done()], request, restless=True))
    assert [c["candidates"][0]["content"]["parts"][0]["text"] for c in chunks] == [*texts, ""]
    failed = json.loads(stream(GEMINI, events, request, failure=Failure(Kind.TIMEOUT, "late")))
    assert failed[-1]["error"]["status"] == "DEADLINE_EXCEEDED"


def test_the_sdks_chat_keeps_a_streamed_answer_and_its_chunks_are_rejoined():
    client = gemini_client(stream(GEMINI, [TextDelta("a"), TextDelta("b"), Done()], restless=True))
    chat = client.chats.create(model="m")
    list(chat.send_message_stream("Hi"))
    contents = [turn.model_dump(exclude_none=True) for turn in chat.get_history(curated=True)]
    messages = sent(GEMINI, {"contents": contents}, CHAT)["messages"]
    assert messages == [USER, {"role": "assistant", "content": "ab"}]


def test_thoughts_are_shown_only_when_asked_for_and_counted_apart():
    request = read(GEMINI, hello(GEMINI, generationConfig={}))
    events = [ThinkingDelta("hm"), TextDelta("a"), Done(usage=Usage(5, 9, 0, 7))]
    reply = whole(GEMINI, events, request)
    assert reply["candidates"][0]["content"]["parts"] == [{"text": "a"}]
    assert reply["usageMetadata"]["candidatesTokenCount"] == 2
    assert decode(GEMINI, sse(reply))[-1].usage == Usage(5, 9, 0, 7)


def test_a_signature_stays_on_its_call():
    raw = render(GEMINI, [Think("hm", "c2ln"), Call("f", []), Call("g", []), End()])
    parts = whole(GEMINI, decode(GEMINI, raw))["candidates"][0]["content"]["parts"]
    assert [part.get("thoughtSignature") for part in parts] == [None, "c2ln", None]


@pytest.mark.parametrize("client", TALKERS)
def test_only_the_first_of_parallel_calls_is_signed(client):
    parts = sent(client, FULL[client], GEMINI)["contents"][1]["parts"]
    first = "SEALED" if client == GEMINI else "skip_thought_signature_validator"
    assert [p.get("thoughtSignature") for p in parts if "functionCall" in p] == [first, None]


def test_a_malformed_call_is_a_failure_and_a_blocked_prompt_is_filtered():
    with pytest.raises(Failure, match="MALFORMED_FUNCTION_CALL"):
        decode(GEMINI, sse({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}))
    events = decode(GEMINI, sse({"promptFeedback": {"blockReason": "OTHER"}}))
    assert whole(CHAT, events)["choices"][0]["finish_reason"] == "content_filter"
    assert whole(GEMINI, events)["promptFeedback"] == {"blockReason": "OTHER"}


@pytest.mark.parametrize("body", [FULL[GEMINI], {"generate_content_request": FULL[GEMINI]}])
def test_a_count_takes_in_system_text_and_tools(body):
    count = "gemini.count"
    asked, request = forward(count, body, count)
    inner = asked["generateContentRequest"]
    assert inner["model"] == "models/m"
    assert inner.keys() >= {"contents", "systemInstruction", "tools"}
    assert whole(count, decode(count, render(count, [End(input=8)])), request) == {"totalTokens": 8}


def test_the_model_list_says_what_each_model_does():
    listing = Listing(Model("org/m:q4", frozenset({"embed"}), 512), 1, 0.0)
    client = gemini_client(json.dumps(gemini.model_list([listing])).encode())
    [model] = client.models.list()
    assert (model.name, model.input_token_limit) == ("models/org/m:q4", 512)
    assert model.supported_actions == ["embedContent", "batchEmbedContents"]


@pytest.mark.parametrize("client", [CHAT, RESPONSES, MESSAGES, OLLAMA])
def test_a_translated_request_has_only_fields_that_the_sdk_knows(client):
    body = sent(client, FULL[client], GEMINI)
    turns = [types.Content.model_validate_json(json.dumps(turn)) for turn in body["contents"]]
    assert [turn.role for turn in turns] == ["user", "model", "user"]
    assert len(types.Tool.model_validate(body["tools"][0]).function_declarations) == 2
    assert types.GenerationConfig.model_validate(body["generationConfig"]).max_output_tokens == 4000
