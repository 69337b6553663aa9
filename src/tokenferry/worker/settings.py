"""The worker's settings."""

import socket
from typing import Annotated, Literal

from msgspec import Struct

from tokenferry.link.frames import MAX_SLOTS
from tokenferry.runtime.settings import about

EngineKind = Literal[
    "auto", "ollama", "llama.cpp", "vllm", "lmstudio", "openai", "responses", "anthropic", "gemini",
    "mlx",
]  # fmt: skip


class EngineSettings(Struct, kw_only=True):
    engine: Annotated[
        str | None, about("The engine's URL. Without one, the worker looks at --ports.")
    ] = None
    kind: Annotated[EngineKind, about("The API that the engine speaks.")] = "auto"
    engine_key: Annotated[str | None, about("The engine's API key. It stays on this host.")] = None
    slots: Annotated[
        Annotated[int, about("", ge=1, le=MAX_SLOTS)] | None,
        about("Requests that the engine runs at once. Found by itself where possible."),
    ] = None
    models: Annotated[list[str], about("Globs for the models to share. Empty means all.")] = []
    context: Annotated[
        Annotated[int, about("", ge=128, le=2**24)] | None,
        about("The context size in tokens. On Ollama it sets num_ctx for every request."),
    ] = None
    prefill: Annotated[
        Literal["auto", "yes", "no"],
        about("Whether the engine continues a begun answer. auto probes each model."),
    ] = "auto"
    chat_template: Annotated[
        str | None,
        about("For an MLX runner: a .jinja file, tokenizer_config.json or model folder."),
    ] = None
    model_name: Annotated[str | None, about("For an MLX runner: what to call its model.")] = None
    allow_urls: Annotated[
        bool, about("Let requests make the engine fetch URLs and open files.")
    ] = False
    allow_host_options: Annotated[
        bool, about("Let requests set num_ctx, num_gpu, keep_alive, adapters and the like.")
    ] = False


class SharingSettings(EngineSettings, kw_only=True):
    name: Annotated[
        str, about("What the relay calls this worker.", pattern=r"\A[^\x00-\x1f\x7f-\x9f]{1,64}\Z")
    ] = socket.gethostname()[:64] or "worker"
    ports: Annotated[
        list[Annotated[int, about("", ge=1, le=65535)]],
        about("Local ports to look at: Ollama's, llama.cpp's, vLLM's and LM Studio's."),
    ] = []

    def local_ports(self) -> list[int]:
        return self.ports or [11434, 8080, 8000, 1234]


class WorkerSettings(SharingSettings, kw_only=True):
    relay_url: Annotated[str, about("The relay's URL.")] = ""
    key: Annotated[str | None, about("A worker key from the relay's operator.")] = None
    drain_timeout: Annotated[
        float, about("Seconds for running answers to finish after SIGTERM.", ge=0)
    ] = 60
