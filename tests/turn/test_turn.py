"""The neutral vocabulary's own logic."""

import pytest

from tokenferry.turn.events import Failed
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.history import arrange, pair_results
from tokenferry.turn.images import read_image, read_plain_text
from tokenferry.turn.measure import measure
from tokenferry.turn.request import Image, Message, Request, Text, ToolCall, ToolResult


def test_results_pair_by_id_then_name_then_order():
    calls = [ToolCall("", "f", "{}"), ToolCall("", "g", "{}"), ToolCall("known", "g", "{}")]
    results = [ToolResult("", []), ToolResult("", [], "g"), ToolResult("known", [])]
    pair_results([Message("assistant", calls), Message("user", results)])
    assert [result.call_id for result in results] == [call.id for call in calls]
    assert len({call.id for call in calls}) == 3


def test_a_call_that_the_user_talked_past_gets_no_later_result():
    old, new, result = ToolCall("", "f", "{}"), ToolCall("", "f", "{}"), ToolResult("", [], "f")
    turns = [("assistant", old), ("user", Text("no")), ("assistant", new), ("user", result)]
    pair_results([Message(role, [part]) for role, part in turns])
    assert result.call_id == new.id != old.id


def test_arranging_merges_turns_and_leaves_the_request_alone():
    messages = [Message(role, [Text(role)]) for role in ("user", "system", "user", "assistant")]
    system, turns = arrange(messages)
    assert system == "system"
    assert [(turn.role, len(turn.parts)) for turn in turns] == [("user", 2), ("assistant", 1)]
    assert all(len(message.parts) == 1 for message in messages)


@pytest.mark.parametrize(
    "source", ["iVBORw0KGgo=", "iVBORw0KGgo", "iVBO\nRw0KGgo=", "data:image/gif;base64,iVBORw0KGgo"]
)
def test_an_images_bytes_decide_its_type(source):
    assert read_image(source, "f") == Image("image/png", "iVBORw0KGgo=")


@pytest.mark.parametrize("source", ["", "é", "a", "/home/picture", "data:image/png,raw"])
def test_what_is_no_image_is_refused_by_field(source):
    with pytest.raises(Failure) as caught:
        read_image(source, "f")
    assert caught.value.field == "f"


def test_only_utf8_text_files_are_text():
    assert read_plain_text("4oKs", "f", "text/csv") == "€"
    assert read_plain_text("/w==", "f", "text/plain") is None
    assert read_plain_text("4oKs", "f", "audio/wav") is None


def test_a_longer_conversation_shares_the_marks_of_its_start():
    start = [Message("user", [Text("x" * 400)])]
    short = measure(Request(messages=start))
    long = measure(Request(messages=[*start, Message("user", [Image("image/png", "AAAA")])]))
    assert (short.tokens, long.marks[:1]) == (104, short.marks)
    assert long.needs - short.needs == {"vision"}


def test_a_worker_cannot_blame_the_callers_key():
    assert Failed(Kind.UNAUTHENTICATED.value, "x").failure().kind is Kind.ENGINE_ERROR
    assert Failed(Kind.CONTEXT_LENGTH.value, "x").failure().kind is Kind.CONTEXT_LENGTH
