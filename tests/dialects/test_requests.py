"""What reaches an engine, for every pair of a client's dialect and an engine's."""

import json
from itertools import product

import pytest

from tests.dialects.kit import (
    CHAT,
    GEMINI,
    MESSAGES,
    OLLAMA,
    RESPONSES,
    STREAMERS,
    TALKERS,
    USER,
    asking,
    forward,
    hello,
    read,
    sent,
    understood,
)
from tests.dialects.samples import FULL, JPEG, JPEG_URL_SAFE, SCHEMA
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.history import arrange, text_of
from tokenferry.turn.request import File, Image, Text, Thinking, ToolCall, ToolResult

every_pair = pytest.mark.parametrize(("client", "engine"), list(product(TALKERS, TALKERS)))
every_engine = pytest.mark.parametrize("engine", TALKERS)
every_client = pytest.mark.parametrize("client", TALKERS)


def parts(request, kind):
    return [part for part in request.parts() if isinstance(part, kind)]


@every_pair
def test_settings_tools_and_system_text_arrive(client, engine):
    got = understood(client, FULL[client], engine)
    assert arrange(got.messages)[0] == "Be brief."
    assert [(t.name, t.description, t.schema) for t in got.tools] == [
        (name, "Does it.", SCHEMA) for name in "fg"
    ]
    assert (got.max_tokens, got.sampling) == (4000, {"temperature": 0.25})
    assert got.stream or engine == GEMINI  # whose route says it
    assert not got.native_only


@every_pair
def test_structured_output_is_not_dropped(client, engine):
    assert understood(client, FULL[client], engine).format.schema == SCHEMA


def test_an_empty_ollama_format_means_none():
    assert "response_format" not in sent(OLLAMA, hello(OLLAMA, format=""), CHAT)


@every_engine
def test_json_mode_arrives(engine):
    wanted = understood(OLLAMA, hello(OLLAMA, format="json"), engine).format
    assert wanted.schema in (None, {"type": "object"})


@every_pair
def test_results_meet_their_calls_with_or_without_ids(client, engine):
    got = understood(client, FULL[client], engine)
    calls = {call.id: (call.name, json.loads(call.arguments)) for call in parts(got, ToolCall)}
    results = {text_of(result.parts): calls[result.call_id] for result in parts(got, ToolResult)}
    assert results == {"one": ("f", {"x": 1}), "two": ("g", {"x": 2})}


@every_client
def test_parallel_calls_are_replayed_as_one_turn_and_a_tools_picture_follows_them(client):
    messages = sent(client, FULL[client], CHAT)["messages"]
    assert [m["role"] for m in messages] == ["system", "user", "assistant", "tool", "tool", "user"]
    assert len(messages[2]["tool_calls"]) == 2
    assert [message["content"] for message in messages[3:5]] == ["one", "two"]
    assert messages[5]["content"][0]["image_url"]["url"] == f"data:image/jpeg;base64,{JPEG}"


@every_pair
def test_pictures_arrive_in_standard_base64_with_their_true_type(client, engine):
    body = sent(client, FULL[client], engine)
    assert parts(read(engine, body), Image) == [Image("image/jpeg", JPEG)] * 2
    if engine != GEMINI:  # which reads both alphabets
        assert JPEG_URL_SAFE not in json.dumps(body)


@every_pair
def test_thinking_is_replayed_as_thinking_and_signatures_go_only_home(client, engine):
    body = sent(client, FULL[client], engine)
    got = read(engine, body)
    assert "".join(part.text for part in parts(got, Thinking)) == "plan"
    assert "plan" not in text_of(got.parts())
    assert ("SEALED" in json.dumps(body)) == (client == engine and client in (MESSAGES, GEMINI))


@every_pair
def test_a_model_that_cannot_think_is_not_asked_to(client, engine):
    assert read(engine, sent(client, FULL[client], engine, thinking=None)).thinking is None


@every_pair
def test_the_workers_model_and_limit_win(client, engine):
    got = sent(client, FULL[client] | {"model": "alias"}, engine, max_tokens=7)
    assert read(engine, got).max_tokens == 7
    assert got.get("model") == (None if engine == GEMINI else "m")


@every_pair
def test_a_continuation_closes_the_conversation(client, engine):
    assert understood(client, FULL[client], engine, "So far").prefill == Text("So far")


@every_pair
def test_a_continuation_joins_the_clients_own_prefill(client, engine):
    body = sent(CHAT, {"messages": [USER, {"role": "assistant", "content": "Once"}]}, client)
    got = understood(client, body, engine, " upon")
    assert [message.role for message in got.messages] == ["user", "assistant"]
    assert got.prefill == Text("Once upon")


@pytest.mark.parametrize("dialect", STREAMERS)
def test_unknown_fields_reach_only_an_engine_of_the_same_dialect(dialect):
    body = hello(dialect, novelty={"a": [1]})
    assert sent(dialect, body, dialect)["novelty"] == {"a": [1]}
    assert read(dialect, body).hints == ["novelty"]


@every_engine
def test_claude_codes_billing_header_is_left_out(engine):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=9f;"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    body, request = forward(MESSAGES, hello(MESSAGES, system=system), engine)
    assert "billing" not in json.dumps(body)
    assert arrange(read(engine, body).messages)[0] == "Be brief."
    assert ("cache_control" in json.dumps(body)) == (engine == MESSAGES)
    assert ("cache_control" in request.dropped) == (engine != MESSAGES)


@every_engine
@pytest.mark.parametrize(
    ("client", "key", "role"),
    [
        (MESSAGES, "messages", "system"),
        (RESPONSES, "input", "developer"),
        (CHAT, "messages", "developer"),
        (OLLAMA, "messages", "developer"),
    ],
)
def test_system_text_in_odd_places_is_kept(client, key, role, engine):
    turns = [("user", "Q"), (role, "Early"), ("assistant", "A"), ("user", "R"), (role, "Late")]
    body = {key: [{"role": who, "content": text} for who, text in turns]}
    got = understood(client, body, engine)
    assert (got.messages[0].role, text_of(got.messages[0].parts)) == ("system", "Early")
    late = [text_of(message.parts) for message in got.messages[1:] if message.role == "system"]
    # Ollama's own chat route would leave it so.
    assert late == ["Late"] * ((client, engine) == ("openai.chat", "ollama.chat"))
    assert text_of(got.parts()).split() == ["Early", "Q", "A", "R", "Late"]


@pytest.mark.parametrize("engine", [CHAT, RESPONSES, MESSAGES, GEMINI])
@pytest.mark.parametrize("client", [CHAT, RESPONSES, MESSAGES, GEMINI])
def test_a_forced_tool_stays_forced(client, engine):
    choice = {"type": "function", "function": {"name": "g"}}
    got = understood(client, sent(CHAT, FULL[CHAT] | {"tool_choice": choice}, client), engine)
    assert (got.tool_choice, [tool.name for tool in got.offered_tools()]) == ("required", ["g"])


@every_engine
@pytest.mark.parametrize(
    ("client", "more", "name"),
    [
        (CHAT, {"tools": [{"type": "web_search"}], "tool_choice": "auto"}, "tools.web_search"),
        (CHAT, {"store": True}, "store"),
        (OLLAMA, {"tools": [{"type": "web_search"}]}, "tools.web_search"),
        (RESPONSES, {"tools": [{"type": "mcp", "server_url": "http://x.test"}]}, "tools.mcp"),
        (RESPONSES, {"background": True}, "background"),
        (MESSAGES, {"tools": [{"type": "web_fetch_1", "name": "w"}]}, "tools.web_fetch_1"),
        (MESSAGES, {"mcp_servers": [{"url": "http://x.test"}]}, "mcp_servers"),
        (MESSAGES, {"container": "theirs"}, "container"),
        (GEMINI, {"tools": [{"google_search": {}}]}, "tools.googleSearch"),
    ],
)
def test_what_would_run_in_the_owners_account_is_removed_and_named(client, more, name, engine):
    body, request = forward(client, hello(client, **more), engine)
    assert name in request.dropped
    assert not any(body.get(key) for key in more)


@pytest.mark.parametrize(
    ("client", "more"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}),
        (RESPONSES, {"conversation": "conv_1"}),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}),
        (RESPONSES, {"input": [{"id": "msg_1"}]}),
        (MESSAGES, {"thread": {"id": "t"}}),
        (GEMINI, {"cached_content": "cachedContents/1"}),
    ],
)
def test_stored_state_is_refused_with_the_cure(client, more):
    with pytest.raises(Failure, match="resend") as caught:
        read(client, hello(client, **more))
    assert caught.value.kind is Kind.UNSUPPORTED


@pytest.mark.parametrize(
    ("client", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "file:///a.png"}}),
        (CHAT, {"type": "file", "file": {"file_id": "f"}}),
        (RESPONSES, {"type": "input_image", "image_url": "http://x.test/a.png"}),
        (RESPONSES, {"type": "input_image", "file_id": "f"}),
        (RESPONSES, {"type": "input_file", "file_url": "http://x.test/a.pdf"}),
        (MESSAGES, {"type": "image", "source": {"type": "url", "url": "http://x.test/a.png"}}),
        (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "http://x.test/a"}}),
        (MESSAGES, {"type": "document", "source": {"type": "file", "file_id": "f"}}),
        (GEMINI, {"file_data": {"file_uri": "files/1"}}),
        (GEMINI, {"fileData": {"fileUri": "files/1", "mimeType": "image/png"}}),
    ],
)
def test_whatever_an_engine_would_fetch_is_noted(client, part):
    assert read(client, asking(client, part)).fetches


def attachment(client, kind, data):
    url = f"data:{kind};base64,{data}"
    source = {"type": "base64", "media_type": kind, "data": data}
    if kind == "text/plain":
        source |= {"type": "text", "data": "note"}
    return {
        CHAT: {"type": "file", "file": {"file_data": url}},
        RESPONSES: {"type": "input_file", "file_data": url},
        MESSAGES: {"type": "document", "source": source},
        GEMINI: {"inlineData": {"mimeType": kind, "data": data}},
    }[client]


@every_engine
@pytest.mark.parametrize("client", [CHAT, RESPONSES, MESSAGES, GEMINI])
def test_a_text_file_becomes_text_and_a_pdf_is_carried_or_refused(client, engine):
    note = asking(client, attachment(client, "text/plain", "bm90ZQ=="))
    assert sent(client, note, CHAT)["messages"] == [{"role": "user", "content": "note"}]
    pdf = asking(client, attachment(client, "application/pdf", "JVBERi0x"))
    if engine == OLLAMA:
        with pytest.raises(Failure, match="no such attachment"):
            sent(client, pdf, engine)
        return
    body, request = forward(client, pdf, engine)
    assert not request.native_only
    assert not request.fetches
    [file] = parts(read(engine, body), File)
    assert (file.media_type, file.data) == ("application/pdf", "JVBERi0x")


def test_references_cannot_blow_up_a_schema_for_ollama():
    levels = {
        str(n): {"properties": {name: {"$ref": f"#/$defs/{n + 1}"} for name in "abcdefghijklmnop"}}
        for n in range(12)
    }
    function = {"name": "f", "parameters": {"$ref": "#/$defs/0", "$defs": levels}}
    body = sent(CHAT, hello(CHAT, tools=[{"function": function}] * 20), OLLAMA)
    assert "properties" in body["tools"][0]["function"]["parameters"]["properties"]["a"]
    assert len(json.dumps(body)) < 2 * 2**20
