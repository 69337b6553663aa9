"""The programs that we are compared with, each in an environment of its own."""

import json
import os
import platform
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import uv

from benchmarks.engine import MODEL
from benchmarks.processes import fetch
from benchmarks.rig import Rig
from tests.support.programs import cached, program, run
from tests.support.real import free_port

VERSIONS = {"litellm": "1.108.22", "vllm-router": "0.1.17"}
_EXTRAS = {"litellm": "[proxy]"}
#: What LiteLLM fetches from the internet unless it is told to use its own copy.
_LITELLM_DOWNLOADS = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
    "AUTOROUTER_PRESETS",
)


def installed(name: str) -> Path:
    """The command of a peer from PyPI, installed on first use."""

    def build(folder: Path) -> None:
        wanted = f"{name}{_EXTRAS.get(name, '')}=={VERSIONS[name]}"
        run([uv.find_uv_bin(), "venv", "--no-project", "--python", sys.executable, folder])
        run([uv.find_uv_bin(), "pip", "install", "--compile-bytecode", "--python", folder, wanted])

    return (
        cached(f"{name}-{VERSIONS[name]}-python-{platform.python_version()}", build) / "bin" / name
    )


def _serve(
    rig: Rig, name: str, argv: Sequence[object], health: str, env: Mapping[str, str] | None = None
) -> None:
    rig.parts["proxy"] = rig.processes.spawn(name, argv, env).pid
    rig.processes.wait_until(name, lambda: fetch(rig.port, health))


def nginx(rig: Rig) -> None:
    """A plain streaming proxy: no keys, no routing, no accounting."""
    rig.port, folder = free_port(), rig.processes.folder
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(f"""
        daemon off;
        {"user root;" if os.geteuid() == 0 else ""}
        pid {folder}/nginx.pid;
        worker_processes auto;
        events {{ worker_connections 16384; }}
        http {{
            access_log {folder}/access.log;
            {" ".join(f"{name}_temp_path {folder}/{name};" for name in temporary)}
            upstream engine {{ server 127.0.0.1:{rig.engine_port}; keepalive 64; }}
            server {{
                listen 127.0.0.1:{rig.port} backlog=4096;
                client_max_body_size 64m;
                location / {{
                    proxy_pass http://engine;
                    proxy_http_version 1.1;
                    proxy_set_header Connection "";
                    proxy_buffering off;
                    proxy_request_buffering off;
                }}
            }}
        }}""")
    binary = program("nginx").parents[1] / "sbin" / "nginx"  # bin/ has a wrapper that forces -p
    argv = [binary, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]
    _serve(rig, "nginx", argv, "/health")


def vllm_router(rig: Rig) -> None:
    """Its defaults: cache-aware routing, retries, circuit breaker and metrics."""
    rig.port = free_port()
    argv = [installed("vllm-router"), "--host", "127.0.0.1", "--port", rig.port]
    argv += ["--worker-urls", f"http://127.0.0.1:{rig.engine_port}", "--log-level", "warning"]
    argv += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    _serve(rig, "vllm-router", [*argv, "--worker-startup-check-interval", 1], "/health")


def litellm(rig: Rig) -> None:
    """Its production checklist, less the database: one worker, a master key, errors-only logs."""
    rig.port, rig.key = free_port(), f"sk-{secrets.token_hex(16)}"
    engine = {
        "model": f"openai/{MODEL}",
        "api_base": f"http://127.0.0.1:{rig.engine_port}/v1",
        "api_key": "none",
    }
    config = rig.processes.folder / "litellm.yaml"
    settings = {
        "model_list": [{"model_name": MODEL, "litellm_params": engine}],
        "general_settings": {"master_key": rig.key},
        "litellm_settings": {"request_timeout": 600, "json_logs": True, "telemetry": False},
    }
    config.write_text(json.dumps(settings))
    argv = [installed("litellm"), "--config", config, "--host", "127.0.0.1", "--port", rig.port]
    env = {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "HF_HUB_OFFLINE": "1"}
    env |= {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS}
    _serve(rig, "litellm", [*argv, "--num_workers", 1], "/health/liveliness", env)


PEERS = {"nginx": nginx, "vllm-router": vllm_router, "litellm": litellm}
