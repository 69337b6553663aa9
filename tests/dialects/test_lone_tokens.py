"""`lone_token` is a shorter way to what `feed` makes of a read."""

import json
import random

import pytest

from tokenferry.dialects.ollama import reader as ollama
from tokenferry.dialects.openai import reader as openai
from tokenferry.turn.failure import Failure
from tokenferry.turn.request import Request

TEXTS = ["", "a", "é\n", '"}', "\ud83d", "STO", "P"]


def openai_chunk(rng):
    call = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{"}}
    delta = {"content": rng.choice(TEXTS)} | rng.choice(
        [{}] * 6 + [{"reasoning_content": rng.choice(TEXTS)}, {"more": 1}, {"tool_calls": [call]}]
    )
    choice = {"index": int(rng.random() < 0.1), "delta": delta, "text": rng.choice(TEXTS)}
    if rng.random() < 0.2:
        del choice["delta"]
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


def ollama_chunk(rng):
    said = {"content": rng.choice(TEXTS), "thinking": rng.choice(["", "", "t"])}
    line = rng.choice([{"message": said}, {"response": said["content"]}, {"message": said, "x": 1}])
    return json.dumps(line | {"done": rng.random() < 0.03}).encode() + b"\n"


def reads(rng, chunk):
    for _ in range(30):
        data = chunk(rng)
        cut = rng.randrange(len(data))
        odd = [[data[:cut], data[cut:]], [data + chunk(rng)], [data.replace(b"\n", b"\r"), b"\n"]]
        yield from rng.choice([[data]] * 9 + odd)


def events_of(reader, pieces, *, shortcut):
    events, short = [], 0
    try:
        for data in pieces:
            if shortcut and (token := reader.lone_token(data)):
                events.append(token)
                short += 1
                continue
            reader.feed(data)
            events += reader.events
            reader.events.clear()
    except Failure as failure:
        events.append(failure.message)
    return events, short


@pytest.mark.parametrize(
    ("kind", "chunk"), [(openai.ChatReader, openai_chunk), (ollama.ChatReader, ollama_chunk)]
)
def test_both_ways_give_the_same_events(kind, chunk):
    shortened = 0
    for seed in range(200):
        pieces = list(reads(random.Random(seed), chunk))
        readers = [kind(Request(model="m", stream=True, choices=2)) for _ in range(2)]
        for reader in readers if seed % 4 == 0 and kind is openai.ChatReader else ():
            reader.stop_at(["STOP"])
        quick, short = events_of(readers[0], pieces, shortcut=True)
        assert quick == events_of(readers[1], pieces, shortcut=False)[0], seed
        shortened += short
    assert shortened > 300
