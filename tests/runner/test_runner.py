import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest

from tests.support.ports import free_port
from tests.support.real import serving, weights
from tokenferry.dialects.mlx import CompletionReader, prompt_of, read_status, write
from tokenferry.turn.reply import Reply, joined
from tokenferry.turn.request import Message, Request, Text

pytestmark = pytest.mark.real

RUNNER = [sys.executable, "-m", "tokenferry.runner"]


@contextmanager
def running(folder):
    port = free_port()
    with (
        serving([*RUNNER, "--model", folder, "--port", str(port)], port, "/v1/status") as server,
        httpx2.Client(base_url=server.url, timeout=200, trust_env=False) as client,
    ):
        yield client
        assert server.log.read_text() == ""  # no prompts, and no noise about hang-ups


@pytest.fixture(scope="module")
def folder():
    return weights("smol")


@pytest.fixture(scope="module")
def runner(folder):
    with running(folder) as client:
        yield client


def complete(runner, prompt, **options):
    reply = runner.post("/v1/completions", json={"Prompt": prompt, "OPTIONS": options})
    lines = [json.loads(line) for line in reply.raise_for_status().content.splitlines()]
    assert [line["Done"] for line in lines] == [False] * (len(lines) - 1) + [True]
    return "".join(line["Content"] for line in lines), lines[-1]


def test_a_chat_through_the_dialect(runner, folder):
    status = read_status(runner.get("/v1/status").content)
    assert (status.early, status.context, status.model) == (False, 8192, str(folder))
    request = Request(
        messages=[
            Message("system", [Text("Be brief.")]),
            Message("user", [Text("What is the capital of France?")]),
            Message("assistant", [Text("The capital of France is")]),
        ],
        sampling={"temperature": 0},
        max_tokens=20,
    )
    prompt = prompt_of(request, status.template)
    reader = CompletionReader(request, early=False, prompt=prompt)
    reader.feed(runner.post("/v1/completions", json=write(request, prompt)).content)
    reply = Reply()
    for event in reader.events:
        reply.add(event)
    assert (joined(reply.blocks, "text"), reply.done.reason) == (" Paris.", "stop")
    assert reply.done.usage.input == len(runner.post("/v1/tokenize", content=prompt).json())


def test_small_routes(runner):
    assert runner.post("/load", follow_redirects=True).json() == {"Success": True}
    for old, new in (("/health", "/v1/status"), ("/completion", "/v1/completions")):
        reply = runner.get(old)
        assert (reply.status_code, reply.headers["location"]) == (308, new)
    assert [runner.get(path).status_code for path in ("/v1/completions", "/x")] == [405, 404]


@pytest.mark.parametrize("headers", [{"Origin": "null"}, {"Host": "localhost.example"}])
def test_web_pages_are_refused(runner, headers):
    assert runner.get("/v1/status", headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("{", "not valid"),
        ("{}", "the prompt is empty"),
        ('{"prompt": "a", "options": {"min_p": 2}}', "min_p"),
        (json.dumps({"prompt": " a" * 9000}), "prompt is too long: 9000 tokens > 8191 maximum"),
    ],
    ids=["broken", "empty", "option", "long"],
)
def test_bad_requests(runner, body, words):
    reply = runner.post("/v1/completions", content=body)
    assert reply.status_code == 400 and words in reply.text


def test_seed_and_sampling(runner):
    def sample(**options):
        return complete(runner, "Once", num_predict=4, **options)[0]

    assert sample(temperature=2, seed=1) == sample(temperature=2, seed=1)
    assert sample(temperature=2, seed=1) != sample(temperature=2, seed=2)
    assert sample(temperature=2, top_k=1) == sample(temperature=2, min_p=1) == sample()


def test_a_cached_prefix_changes_nothing_even_with_penalties(runner):
    prompt, options = "New York and New", {"num_predict": 3, "presence_penalty": 20}
    complete(runner, "x", num_predict=1)
    cold, first = complete(runner, prompt, **options)
    warm, second = complete(runner, prompt, **options)
    assert (first["PromptCachedCount"], second["PromptCachedCount"]) == (0, 3)
    assert (second["EvalCount"], second["DoneReason"]) == (3, 1)
    assert cold == warm and "York" not in warm
    assert complete(runner, prompt, num_predict=1)[0] == " York"


def test_characters_arrive_whole(runner):
    text, last = complete(runner, "語語語", num_predict=5)
    assert 0 < len(text) < last["EvalCount"]  # so a character took several tokens
    assert not text.isascii() and "\ufffd" not in text


def test_requests_take_turns(runner):
    prompts = ["1, 2, 3,", "a b c"]
    with ThreadPoolExecutor() as pool:
        together = list(pool.map(lambda p: complete(runner, p, num_predict=2)[0], prompts))
    assert together == [complete(runner, p, num_predict=2)[0] for p in prompts]


@pytest.mark.parametrize("prompt", ["1, 2, 3,", " a" * 8000], ids=["writing", "reading"])
def test_hanging_up_frees_the_model(runner, prompt):
    with runner.stream("POST", "/v1/completions", json={"prompt": prompt}) as reply:
        if len(prompt) < 100:
            next(reply.iter_raw())
        else:
            time.sleep(1)
    left = time.monotonic()
    # The same opening, so that this runs on what the cancelled request left in the cache.
    text, _ = complete(runner, prompt[:4], num_predict=2)
    assert time.monotonic() - left < 90  # left alone, either request takes many minutes
    complete(runner, "x", num_predict=1)
    assert complete(runner, prompt[:4], num_predict=2)[0] == text


def test_the_opening_token_is_never_doubled_and_the_context_ends_an_answer(folder, tmp_path):
    def edit(name, **changes):
        (tmp_path / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    shutil.copy(folder / "tokenizer_config.json", tmp_path)
    bos = "<|im_start|>"
    parts = [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    adds_bos = {
        "type": "TemplateProcessing",
        "single": parts,
        "pair": parts,
        "special_tokens": {bos: {"id": bos, "ids": [1], "tokens": [bos]}},
    }
    edit("tokenizer.json", post_processor=adds_bos)
    edit("config.json", max_position_embeddings=8)
    with running(tmp_path) as runner:
        plain, opened = (runner.post("/v1/tokenize", content=t).json() for t in ("a", bos + "a"))
        assert plain == opened and plain.count(1) == 1
        _, last = complete(runner, "a b c d")
        assert (last["PromptEvalCount"] + last["EvalCount"], last["DoneReason"]) == (8, 1)


def refusal(model) -> str:
    argv = [*RUNNER, "--model", model, "--port", str(free_port())]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(argv, env=offline, capture_output=True, text=True, timeout=200)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith(f"cannot use the model {model}: ")
    return line


def test_unusable_models_are_explained_in_one_line(tmp_path):
    assert "neither a folder nor" in refusal(tmp_path / "missing")
    assert "download failed" in refusal("nobody/nothing")
    assert "needs config.json" in refusal(tmp_path)


def test_a_models_own_code_is_not_run(folder, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "own", "model_file": "own.py"}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "cannot load it" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()
