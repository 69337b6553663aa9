"""A reply's bytes as each vendor's own SDK reads them, checked against the SDK's types."""

import json
from dataclasses import dataclass, field

import anthropic
import httpx
import httpx2
import ollama
import openai
from google import genai
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.dialects.kit import CHAT, GEMINI, MESSAGES, OLLAMA, RESPONSES, USER, payloads

URL = "http://127.0.0.1"  # never dialled: every client has a mock transport
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


@dataclass
class Seen:
    text: str = ""
    thinking: str = ""
    calls: list[tuple[str, dict]] = field(default_factory=list)
    reason: str = ""
    tokens: tuple[int, int] = (0, 0)


def transport(data: bytes, library=httpx2):
    return library.MockTransport(lambda request: library.Response(200, content=data))


def openai_client(data: bytes) -> openai.OpenAI:
    http = httpx2.Client(transport=transport(data))
    return openai.OpenAI(api_key="k", base_url=URL, http_client=http)


def anthropic_client(data: bytes) -> anthropic.Anthropic:
    http = httpx2.Client(transport=transport(data))
    return anthropic.Anthropic(api_key="k", base_url=URL, http_client=http)


def gemini_client(data: bytes) -> genai.Client:
    http = httpx.Client(transport=transport(data, httpx))
    options = {"base_url": URL, "httpx_client": http, "async_client_args": {"verify": False}}
    return genai.Client(api_key="k", vertexai=False, http_options=options)


def _chat(data: bytes, streamed: bool) -> Seen:
    if streamed:
        with openai_client(data).chat.completions.stream(model="m", messages=[USER]) as events:
            reply = events.until_done().current_completion_snapshot
        for payload in payloads(data):
            ChatCompletionChunk.model_validate(payload)
    else:
        reply = ChatCompletion.model_validate_json(data)
    message = reply.choices[0].message
    return Seen(
        message.content or "",
        getattr(message, "reasoning_content", ""),
        [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()],
        reply.choices[0].finish_reason,
        (reply.usage.prompt_tokens, reply.usage.completion_tokens),
    )


def _responses(data: bytes, streamed: bool) -> Seen:
    if streamed:
        events = [RESPONSE_EVENT.validate_python(payload) for payload in payloads(data)]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        with openai_client(data).responses.stream(model="m", input="Hi") as stream:
            deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
        reply = events[-1].response
        assert "".join(deltas) == reply.output_text
    else:
        reply = Response.model_validate_json(data)
    calls = [(x.name, json.loads(x.arguments)) for x in reply.output if x.type == "function_call"]
    return Seen(
        reply.output_text,
        "".join(part.text for x in reply.output if x.type == "reasoning" for part in x.summary),
        calls,
        {"completed": "tool_calls" if calls else "stop", "incomplete": "length"}[reply.status],
        (reply.usage.input_tokens, reply.usage.output_tokens),
    )


def final_message(data: bytes) -> anthropic.types.Message:
    for payload in payloads(data):
        if payload["type"] not in ("ping", "error"):
            MESSAGE_EVENT.validate_python(payload)
    with anthropic_client(data).messages.stream(model="m", max_tokens=9, messages=[USER]) as events:
        return events.get_final_message()


def _messages(data: bytes, streamed: bool) -> Seen:
    reply = final_message(data) if streamed else anthropic.types.Message.model_validate_json(data)
    reasons = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
    return Seen(
        "".join(block.text for block in reply.content if block.type == "text"),
        "".join(block.thinking for block in reply.content if block.type == "thinking"),
        [(block.name, block.input) for block in reply.content if block.type == "tool_use"],
        reasons[reply.stop_reason],
        (reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.usage.output_tokens),
    )


def _gemini(data: bytes, streamed: bool) -> Seen:
    if streamed:
        client = gemini_client(data)
        chunks = list(client.models.generate_content_stream(model="m", contents="Hi"))
    else:
        chunks = [genai.types.GenerateContentResponse.model_validate_json(data)]
    parts = [part for chunk in chunks for part in chunk.candidates[0].content.parts]
    calls = [(call.name, call.args) for part in parts if (call := part.function_call)]
    reasons = {"STOP": "tool_calls" if calls else "stop", "MAX_TOKENS": "length"}
    usage = chunks[-1].usage_metadata
    return Seen(
        "".join(part.text or "" for part in parts if not part.thought),
        "".join(part.text for part in parts if part.thought),
        calls,
        reasons[chunks[-1].candidates[0].finish_reason.value],
        (usage.prompt_token_count, usage.candidates_token_count),
    )


def _ollama(data: bytes, streamed: bool) -> Seen:
    client = ollama.Client(URL, transport=transport(data, httpx))
    lines = list(client.chat("m", [USER], stream=True)) if streamed else [client.chat("m", [USER])]
    functions = [call.function for line in lines for call in line.message.tool_calls or ()]
    last = lines[-1]
    return Seen(
        "".join(line.message.content for line in lines),
        "".join(line.message.thinking or "" for line in lines),
        [(function.name, function.arguments) for function in functions],
        "tool_calls" if functions and last.done_reason == "stop" else last.done_reason,
        (last.prompt_eval_count, last.eval_count),
    )


def seen(client: str, reply: bytes | dict) -> Seen:
    """Bytes are read as a stream, and an object as a whole reply."""
    readers = {
        CHAT: _chat,
        RESPONSES: _responses,
        MESSAGES: _messages,
        GEMINI: _gemini,
        OLLAMA: _ollama,
    }
    if isinstance(reply, bytes):
        return readers[client](reply, True)
    return readers[client](json.dumps(reply).encode(), False)
