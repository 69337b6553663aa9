"""What an engine takes or says when asked directly, it takes and says through the relay."""

import pytest

from tests.dialects.kit import CHAT, USER
from tests.engines.talk import Client, clients, saying
from tests.support.standins.openrouter import SEALED
from tests.support.wires import End, Say


@clients(["openai.completions"])
async def test_a_prompt_can_be_scored_without_writing_anything(stack, client):
    relay, engine = await stack.simple("llama.cpp", [Say("Hi"), End("length", output=0)])
    scoring = {"echo": True, "logprobs": 1, "max_tokens": 0}
    assert (await client.ask(relay, **scoring)).text == "Hi"
    assert engine.calls[0].body.items() >= scoring.items()


@clients()
@pytest.mark.parametrize("persona", ["openai", "ollama"])
async def test_half_an_emoji_becomes_the_replacement_character(stack, client, persona):
    relay, engine = await stack.simple(persona)
    answer = await client.ask(relay, **saying(client.dialect, "ok \ud83d [cut] \ude00 \U0001f600"))
    assert answer.text == "Hello there"
    assert engine.calls[0].body["messages"][0]["content"] == "ok \ufffd [cut] \ufffd \U0001f600"


@pytest.mark.parametrize("path", ["/v1/embeddings", "/api/embed"])
async def test_so_it_does_in_text_to_embed(stack, path):
    relay, engine = await stack.simple("ollama")
    reply = await relay.http.post(path, content=rb'{"model": "m", "input": ["ok \ud83d"]}')
    [sent] = [each.body for each in engine.questions if each.path == "/api/embed"]
    assert (reply.status_code, sent["input"]) == (200, ["ok \ufffd"])


@clients([CHAT])
async def test_a_reply_field_unknown_to_the_relay_goes_there_and_back(stack, client):
    relay, engine = await stack.simple("openrouter", [SEALED, Say("Hello"), End()])
    details = (await client.ask(relay)).in_message("reasoning_details")
    assert details == SEALED.fields["reasoning_details"]
    answered = {"role": "assistant", "content": "Hello", "reasoning_details": details}
    await client.ask(relay, messages=[USER, answered, USER])
    assert engine.calls[1].body["messages"][1] == answered


@clients([CHAT, "openai.completions"])
async def test_so_does_a_field_of_the_choice(stack, client):
    script = [Say("Hello"), End(choice={"native_finish_reason": "STOP"})]
    relay, _ = await stack.simple("openrouter", script)
    assert (await client.ask(relay)).all("choices", "native_finish_reason") == ["STOP"]


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize(
    ("persona", "name", "value"),
    [("openai", "adapters", "adapters/mine"), ("vllm-0.35", "ec_transfer_params", {"a": 1})],
)
async def test_a_field_that_claims_the_host_needs_the_owners_leave(
    stack, persona, name, value, allowed
):
    relay, engine = await stack.simple(persona, worker={"allow_host_options": allowed})
    answer = await Client(CHAT).ask(relay, **{name: value})
    assert (name in engine.calls[0].body, name in answer.dropped) == (allowed, not allowed)
