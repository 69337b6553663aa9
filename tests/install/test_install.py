"""The package, installed outside the checkout as a user would install it."""

import json
import shutil
import sys
from pathlib import Path

import httpx2
import pytest
from uv import find_uv_bin

from tests.support.debian import from_package
from tests.support.processes import started
from tests.support.programs import persistently, run
from tests.support.stack import chat_body, in_thread

pytestmark = pytest.mark.real

ROOT = Path(__file__).parents[2]
UV = find_uv_bin()


def wheel(folder):
    persistently(lambda: run([UV, "build", "--wheel", "--out-dir", folder, ROOT]))
    [built] = folder.glob("*.whl")
    # No dependency may need building, which is what would call for a compiler.
    return ["--only-binary", ":all:", built]


def git_url(folder):
    """A repository of the files as they are now, committed or not."""
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore", *ROOT.glob("LICENSE*")):
        shutil.copy(ROOT / name, folder)
    git = [from_package("git"), "-C", folder]
    git += ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in ("init", "add .", "commit --no-gpg-sign -m test"):
        run([*git, *step.split()])
    return [f"git+{folder.as_uri()}"]


@pytest.fixture(params=[wheel, git_url])
def installed(request, tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    source.mkdir()
    run([UV, "venv", "--no-project", "--python", sys.executable, venv])
    install = [UV, "pip", "install", "--python", venv, *request.param(source)]
    persistently(lambda: run(install))
    shutil.rmtree(source)
    return venv


async def test_the_base_install_is_light_and_runs_up(installed, stack, tmp_path):
    listed = json.loads(run([UV, "pip", "list", "--python", installed, "--format", "json"]))
    heavy = ("torch", "mlx", "numpy", "transformers")
    assert not [each["name"] for each in listed if each["name"].startswith(heavy)]

    engine = await stack.engine()
    flags = ["up", "--bind", "127.0.0.1:0", "--data", tmp_path / "data"]
    place = {"program": [installed / "bin" / "tokenferry"], "cwd": tmp_path}
    with started(*flags, "--engine", engine.url, **place) as up:
        url = await in_thread(lambda: up.url)
        async with httpx2.AsyncClient(trust_env=False, timeout=None) as http:
            reply = await http.post(f"{url}/v1/chat/completions", json=chat_body())
        assert reply.json()["choices"][0]["message"]["content"] == "Hello there"
    with started(*flags, "--model", "any/model", **place) as up:
        up.expect("Install tokenferry with its `runner` extra")
        assert up.popen.wait(30) == 1
