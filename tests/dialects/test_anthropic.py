"""What is peculiar to Messages."""

import json

import pytest
from anthropic.types import Message, ModelInfo

from tests.dialects.kit import (
    CHAT,
    MESSAGES,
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
    whole,
)
from tests.dialects.samples import FULL
from tests.dialects.sdks import final_message
from tests.support.wires import Call, End, Say, Think
from tokenferry.dialects import anthropic
from tokenferry.dialects.table import DIALECTS, read_request
from tokenferry.turn.events import Done, Usage
from tokenferry.turn.models import Listing, Model

CLAUDE = "claude-sonnet-4-5"


def test_each_block_opens_with_its_first_piece_and_is_stopped():
    raw = render(CHAT, [Think("hm"), Say("A"), Call("f", ['{"x":1}']), End()])
    events = payloads(stream(MESSAGES, decode(CHAT, raw)))[1:-2]
    assert [(event["type"], event["index"]) for event in events] == [
        (f"content_block_{stage}", n) for n in range(3) for stage in ("start", "delta", "stop")
    ]
    assert [e["content_block"]["type"] for e in events[::3]] == ["thinking", "text", "tool_use"]


def test_input_tokens_leave_out_the_cached_ones():
    usage = whole(MESSAGES, [Done(usage=Usage(12, 3, 5))])["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (7, 5)


def test_counting_needs_no_token_limit():
    count = "anthropic.count"
    body, request = forward(count, {"messages": [USER], "system": "s"}, count)
    assert (request.operation, set(body)) == ("count", {"model", "messages", "system"})
    events = decode(count, render(count, [End(input=41)]))
    assert whole(count, events, request) == {"input_tokens": 41}


def test_a_closing_assistant_message_must_be_continued():
    prefilled = {"messages": [USER, {"role": "assistant", "content": "{"}]}
    assert read(MESSAGES, prefilled).must_continue
    assert not read(MESSAGES).must_continue


def test_an_engine_always_gets_a_token_limit():
    assert sent(CHAT, hello(CHAT), MESSAGES)["max_tokens"] == 8192


@pytest.mark.parametrize("client", [CHAT, MESSAGES])
@pytest.mark.parametrize("pieces", [[" \nb"], [" ", "\n", "b"], [" b"], ["b"]])
def test_white_space_cut_from_a_prefill_is_not_said_twice(client, pieces):
    body, request = forward(client, hello(client), MESSAGES, "a \n")
    assert body["messages"][-1]["content"] == [{"type": "text", "text": "a"}]
    raw = render(MESSAGES, [*map(Say, pieces), End()])
    assert content(decode(MESSAGES, raw, request=request)) == [("text", "b")]


def test_empty_text_and_foreign_ids_are_made_acceptable():
    call = {"id": "functions.f:0", "function": {"name": "f", "arguments": ""}}
    messages = [
        USER,
        {"role": "assistant", "content": "\n", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": ""},
    ]
    _, asked, answered = sent(CHAT, {"messages": messages}, MESSAGES)["messages"]
    [use], [result] = asked["content"], answered["content"]
    assert use["id"] == result["tool_use_id"]
    assert use["id"].isidentifier()


def test_claude_gets_no_unsigned_thinking_nor_a_budget_within_such_a_tool_loop():
    body, request = forward(CHAT, FULL[CHAT], MESSAGES, model=CLAUDE)
    assert "thinking" not in json.dumps(body)
    assert {"thinking", "messages.thinking"} <= set(request.dropped)
    assert "thinking" in sent(MESSAGES, FULL[MESSAGES], MESSAGES, model=CLAUDE)


def test_a_wish_for_thinking_takes_the_form_that_the_model_knows():
    body = hello(CHAT, reasoning_effort="low", temperature=0.5)
    early, request = forward(CHAT, body, MESSAGES, model=CLAUDE)
    assert early["thinking"] == {"type": "enabled", "budget_tokens": 2048}
    assert "temperature" in set(request.dropped) - set(early)
    late = sent(CHAT, body, MESSAGES, model="claude-opus-5-6")
    assert (late["thinking"], late["output_config"]) == ({"type": "adaptive"}, {"effort": "low"})


def test_a_budget_stays_below_a_lowered_limit():
    body = sent(MESSAGES, FULL[MESSAGES], MESSAGES, max_tokens=1500)
    assert body["thinking"]["budget_tokens"] == 1499


def test_redacted_thinking_citations_and_the_stop_sequence_pass_through():
    place = {"document_index": 0, "start_char_index": 0, "end_char_index": 1}
    citation = {"type": "char_location", "cited_text": "b", **place}
    blocks = [
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "text", "text": "a"},
        {"type": "text", "text": "b", "citations": [citation]},
        {"type": "text", "text": "c"},
    ]
    ending = {"stop_reason": "stop_sequence", "stop_sequence": "END"}
    request = read(MESSAGES, hello(MESSAGES, stop_sequences=["END"]))
    raw = sse({"type": "message", "content": blocks, **ending})
    events = decode(MESSAGES, raw, request=request)
    reply = whole(MESSAGES, events)
    assert reply == reply | ending | {"content": blocks}
    streamed = final_message(stream(MESSAGES, events)).model_dump(exclude_none=True)
    assert streamed == Message.model_validate(reply).model_dump(exclude_none=True)
    assert whole(CHAT, events)["choices"][0]["message"]["content"] == "abc"


def test_the_model_list_has_the_sdks_shape():
    listing = Listing(Model("org/m:latest", frozenset({"generate"}), 4096), 1, 1700000000.0)
    [entry] = anthropic.model_list([listing])["data"]
    assert ModelInfo.model_validate(entry).id == "org/m"
    assert anthropic.model_list([])["first_id"] is None


def test_a_role_may_be_in_any_letter_case():
    body = b'{"model": "m", "max_tokens": 1, "messages": [{"role": "USER", "content": "a"}]}'
    fields, request = read_request(DIALECTS["anthropic.messages"], body)
    assert request.messages[0].role == fields["messages"][0]["role"] == "user"
