"""What the pages print, run as printed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.debian import from_package
from tests.support.processes import environment

PROGRAMS = Path(sys.executable).parent
RUNNERS = {"curl": ["sh"]} | dict.fromkeys(
    ["OpenAI", "Anthropic", "Gemini", "Ollama"], (sys.executable, "-")
)
AWKWARD = 'org/it\'s "a" $(touch x) `touch y` {b} $& .. é😀:q4'
BEYOND_GEMINI = "\\n?#%41"


def redeem(page, ferry, relay):
    invite = ferry(ferry.admin(relay), "POST", "invites", {})
    page.goto(relay.url + invite["path"])
    page.get_by_label("Your name").fill("garage")
    page.get_by_role("button", name="Get my keys").click()
    expect(page.locator("#join-line")).to_be_visible()


@pytest.mark.parametrize("keyed", [False, True], ids=["open", "keyed"])
def test_every_snippet_runs_whatever_the_model_is_called(page, ferry, tmp_path, keyed):
    from_package("curl")
    model = AWKWARD if keyed else AWKWARD + BEYOND_GEMINI
    relay, engine = ferry.simple(
        models=[model], relay={"open": False, "open_workers": True} | {"open_clients": not keyed}
    )
    if keyed:
        redeem(page, ferry, relay)
    else:
        page.goto(relay.url)
    (folder := tmp_path / "empty").mkdir()
    for client, command in RUNNERS.items():
        page.get_by_role("radio", name=client).check()
        if client == "Gemini" and BEYOND_GEMINI in model:
            expect(page.locator("#snippet-note")).to_contain_text("refuses this model's name")
            continue
        text = page.locator("#snippet").inner_text()
        env = environment({"no_proxy": "127.0.0.1"})
        ran = subprocess.run(
            command, input=text, text=True, capture_output=True, cwd=folder, env=env
        )
        assert "Hello there" in ran.stdout, (text, ran.stdout, ran.stderr)
        assert engine.calls.pop().body["model"] == model
    assert not list(folder.iterdir())

    page.get_by_role("radio", name="JavaScript").check()
    text = page.locator("#snippet").inner_text()
    with page.expect_console_message() as printed:
        page.evaluate(f"async () => {{ {text} }}")
    assert printed.value.text == "Hello there"


def test_lines_use_the_public_url_and_quote_it(page, ferry):
    relay = ferry.relay(
        public_url="https://llm.example/a&b/", install_source="https://git.example/t"
    )
    page.goto(relay.url)
    source, base = "git+https://git.example/t", "'https://llm.example/a&b'"
    expect(page.locator("#join-line")).to_have_text(f"uvx --from {source} tokenferry worker {base}")
    page.get_by_role("radio", name="Colab").check()
    expect(page.locator("#join-line")).to_have_text(
        f"!pip install -q {source} && tokenferry worker {base}"
    )
    expect(page.locator("#snippet")).to_contain_text("'https://llm.example/a&b/v1/chat/")


@pytest.mark.real
def test_the_join_line_installs_the_served_wheel_and_joins(page, ferry, tmp_path):
    project = Path(__file__).parents[2]
    subprocess.run([PROGRAMS / "uv", "build", "-q", "--wheel", "-o", tmp_path, project], check=True)
    [wheel] = tmp_path.glob("*.whl")
    packed = wheel.read_bytes()
    assert b"pages/templates/home.html" in packed and b"pages/static/home.js" in packed
    relay, engine = ferry.relay(open=False, install_source=str(wheel)), ferry.engine()
    redeem(page, ferry, relay)
    more = {
        "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
        "TOKENFERRY_ENGINE": engine.url,
        "TOKENFERRY_PAUSE_FILE": str(tmp_path / "paused"),
    }
    with subprocess.Popen(
        ["sh", "-c", page.locator("#join-line").inner_text()],
        env=environment(more),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            lines = []
            assert any(lines.append(line) or "Connected" in line for line in shell.stdout), lines
            [worker] = ferry.until(lambda: [w for w in relay.core.fleet.own_workers() if w.engines])
            assert worker.owner.startswith("garage #")
        finally:
            os.killpg(shell.pid, signal.SIGKILL)
