"""Real engines serving real models on loopback, for tests and benchmarks."""

import hashlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import psutil
import pytest

from tests.support.ports import free_port
from tests.support.programs import cached, persistently, program
from tokenferry.runner import DEFAULT_MODEL, DEFAULT_REVISION

#: Each model's repository on Hugging Face, and the commit that the tests' answers come from.
SOURCES = {
    "smol": (DEFAULT_MODEL, DEFAULT_REVISION),
    "smol360": ("HuggingFaceTB/SmolLM2-360M-Instruct", "a10cc1512eabd3dde888204e902eca88bddb4951"),
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    ),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a"),
}
#: No model for filling in the middle is at hand, so three of SmolLM2's spare tokens stand in for
#: the marks of one. The answer is then nonsense, but a reply's `prompt` shows what was asked.
INFILL_FLAGS = (
    "--override-kv",
    ",".join(
        f"tokenizer.ggml.fim_{mark}_token_id=int:{id}"
        for mark, id in {"pre": 11, "suf": 12, "mid": 13}.items()
    ),
)

# Ollama grants "tools" to a template that reads .Tools, and "thinking" to one that puts .Thinking
# between two tags. The last assistant turn is not closed, so the model continues it.
OPEN_TEMPLATE = """\
{{- if .Tools }}<|im_start|>system
You can use these tools:
{{ range .Tools }}{{ . }}
{{ end }}To use one, write <tool_call>{"name": NAME, "arguments": OBJECT}</tool_call><|im_end|>
{{ end }}
{{- range $at, $turn := .Messages }}
{{- $closing := eq (len (slice $.Messages $at)) 1 }}
{{- if eq .Role "assistant" }}<|im_start|>assistant
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- if .ToolCalls }}{{ range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", \
"arguments": {{ .Function.Arguments }}}</tool_call>{{ end }}{{ end }}
{{- if not $closing }}<|im_end|>
{{ end }}
{{- else }}<|im_start|>{{ if eq .Role "tool" }}user{{ else }}{{ .Role }}{{ end }}
{{ .Content }}<|im_end|>
{{ if $closing }}<|im_start|>assistant
{{ end }}
{{- end }}
{{- end }}"""


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path


def _answers(url: str) -> bool:
    try:
        return httpx2.get(url, trust_env=False).is_success
    except httpx2.TransportError:
        return False


@contextmanager
def serving(
    argv: Sequence[str | Path], port: int, ready_path: str, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Run a server with a throwaway HOME, from when `ready_path` answers until the block ends."""
    with tempfile.TemporaryDirectory() as home, open(Path(home, "log"), "wb") as log:
        process = subprocess.Popen(
            argv,
            env={"HOME": home, "PATH": os.defpath, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            deadline = time.monotonic() + 300
            while not _answers(server.url + ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    said = server.log.read_text(errors="replace")[-4000:]
                    raise RuntimeError(f"{argv[0]} did not start:\n{said}")
                time.sleep(0.05)
            yield server
        finally:
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
                process.kill()
            process.wait()


def weights(name: str) -> Path:
    """The model's folder in the Hugging Face cache."""
    from huggingface_hub import snapshot_download

    repository, revision = SOURCES[name]
    files = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": "onnx/*"}
    return Path(persistently(lambda: snapshot_download(repository, revision=revision, **files)))


@contextmanager
def _ollama(store: Path, env: Mapping[str, str] | None = None, port: int = 0) -> Iterator[Server]:
    port = port or free_port()
    settings = {
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(store),
        "OLLAMA_NO_CLOUD": "1",
        **(env or {}),
    }
    with serving([program("ollama"), "serve"], port, "/api/version", settings) as server:
        yield server


def _create(server: Server, name: str, source: str, **more: Any) -> None:
    """Import through the API, since `ollama create` does not know MiniLM's architecture."""
    folder = weights(source)
    files = {}
    with httpx2.Client(base_url=server.url, timeout=None, trust_env=False) as client:
        for path in [*folder.glob("*.json"), *folder.glob("1_*/*"), folder / "model.safetensors"]:
            data = path.read_bytes()
            digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
            client.post(f"/api/blobs/{digest}", content=data).raise_for_status()
            files[path.relative_to(folder).as_posix()] = digest
        # One thread gives the same answer on every machine, and leaves cores for the tests.
        body = {"model": name, "files": files, "parameters": {"num_thread": 1}, "stream": False}
        reply = client.post("/api/create", json=body | more)
        if not reply.is_success:
            raise RuntimeError(f"Ollama could not import {name}: {reply.text}")


def cut_model(context: int, layers: int) -> dict[str, bytes]:
    """The files of SmolLM2 with another context length, and only the first of its 30 layers."""
    source = weights("smol")
    data = (source / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    index, tensors = {}, bytearray()
    for key, entry in json.loads(data[8:start]).items():
        parts = key.split(".")
        if "data_offsets" in entry and (parts[1] != "layers" or int(parts[2]) < layers):
            begin, end = entry["data_offsets"]
            index[key] = entry | {"data_offsets": [len(tensors), len(tensors) + end - begin]}
            tensors += data[start + begin : start + end]
    head = json.dumps(index).encode()
    config = json.loads((source / "config.json").read_bytes())
    config |= {"max_position_embeddings": context, "num_hidden_layers": layers}
    return {path.name: path.read_bytes() for path in source.glob("*.json")} | {
        "config.json": json.dumps(config).encode(),
        "model.safetensors": len(head).to_bytes(8, "little") + head + tensors,
    }


def add_long_model(server: Server, name: str, context: int, layers: int) -> None:
    """SmolLM2 with a longer context, and only its first layers so that it reads quickly."""
    contents = cut_model(context, layers)
    files = {path: f"sha256:{hashlib.sha256(each).hexdigest()}" for path, each in contents.items()}
    with httpx2.Client(base_url=server.url, timeout=None, trust_env=False) as client:
        for path, digest in files.items():
            client.post(f"/api/blobs/{digest}", content=contents[path]).raise_for_status()
        body = {"model": name, "files": files, "template": OPEN_TEMPLATE, "quantize": "q8_0"}
        parameters = {"num_thread": 1, "num_predict": 8}
        reply = client.post("/api/create", json=body | {"parameters": parameters, "stream": False})
        assert reply.is_success, reply.text


def _store(*names: str) -> Path:
    """An Ollama store that holds these models. Its name changes with their recipes."""
    recipes = {
        "smol": {"source": "smol", "quantize": "q8_0"},
        "smol-open": {"source": "smol", "quantize": "q8_0", "template": OPEN_TEMPLATE},
        "smol360": {"source": "smol360", "quantize": "q8_0"},
        "minilm": {"source": "minilm"},
    }
    chosen = {name: recipes[name] for name in names}

    def build(folder: Path) -> None:
        with _ollama(folder) as server:
            for name, recipe in chosen.items():
                _create(server, name, **recipe)

    inputs = json.dumps([chosen, [SOURCES[recipe["source"]] for recipe in chosen.values()]])
    return cached(f"models-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}", build)


_USUAL = ("smol", "smol-open", "minilm")


def gguf(name: str) -> Path:
    """The very file that Ollama serves, so that the two engines can be compared."""
    store = _store(*_USUAL) if name in _USUAL else _store(name)
    [manifest] = store.glob(f"manifests/*/library/{name}/latest")
    layers = json.loads(manifest.read_bytes())["layers"]
    [digest] = (layer["digest"] for layer in layers if layer["mediaType"].endswith(".model"))
    return store / "blobs" / digest.replace(":", "-")


@contextmanager
def ollama_server(*, env: Mapping[str, str] | None = None, port: int = 0) -> Iterator[Server]:
    """Ollama with "smol", "smol-open" and "minilm". A test may create and delete models freely."""
    store = _store(*_USUAL)
    with tempfile.TemporaryDirectory(dir=store.parent, prefix="store-") as copy:
        for path in filter(Path.is_file, store.rglob("*")):
            twin = copy / path.relative_to(store)
            twin.parent.mkdir(parents=True, exist_ok=True)
            if path.parent.name == "blobs":  # large, and never rewritten
                twin.hardlink_to(path)
            else:
                twin.write_bytes(path.read_bytes())
        with _ollama(Path(copy), env, port) as server:
            yield server


@contextmanager
def llama_server(
    model: str = "smol", *extra_args: str, port: int = 0, alias: str = ""
) -> Iterator[Server]:
    """llama-server with one model. Of a repeated flag it takes the last, so `extra_args` win."""
    port = port or free_port()
    argv = [program("llama-server"), "-m", gguf(model), "-a", alias or model, "--port", str(port)]
    argv += "--offline --metrics --host 127.0.0.1 -t 1 -c 4096 -np 2".split()
    if model == "minilm":
        argv.append("--embeddings")
    with serving([*argv, *extra_args], port, "/health") as server:
        yield server


@pytest.fixture(scope="session")
def ollama_engine() -> Iterator[Server]:
    with ollama_server() as server:
        yield server


@pytest.fixture(scope="session")
def llama_engine() -> Iterator[Server]:
    with llama_server("smol") as server:
        yield server


@pytest.fixture(scope="session")
def llama_embedder() -> Iterator[Server]:
    with llama_server("minilm") as server:
        yield server
