"""The pages in a real browser."""

import re

import pytest
import trio
from playwright.sync_api import expect

from tests.support.engine import Hold, InBand, Refuse
from tests.support.keys import bearer
from tests.support.processes import started
from tests.support.wires import End, Say, Think
from tokenferry.relay.store.records import Invite

MARKUP = "<img src=x onerror=alert(1)>'\"&lt;"
CLOSED = {"open": False, "trust_all_workers": False}


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def enter_key(page, key):
    page.locator("#key-form input").fill(key)
    button(page, "Continue").click()


def say(page, text):
    page.get_by_label("Message").fill(text)
    button(page, "Send").click()


def open_admin(page, ferry, relay):
    page.goto(f"{relay.url}/admin")
    enter_key(page, ferry.admin(relay).secret)


def closed_relay(ferry, models=("m",), script=None):
    relay, engine = ferry.relay(**CLOSED), ferry.engine(models=models, script=script)
    ferry.worker(relay, engine, key=ferry.key(relay, role="worker", owner="night-shift"))
    return relay, engine


def test_a_chat_streams_with_its_thinking_apart_and_keeps_its_history(page, ferry):
    hold = Hold()
    script = [Think("Hmm."), Say("Sea\u2028 ü"), hold, Say("salt"), End("length")]
    relay, engine = ferry.simple(script=script)
    page.goto(relay.url)
    say(page, "first")
    expect(page.locator(".answer")).to_have_text("Sea ü")
    expect(page.locator(".thinking")).to_have_text("ThinkingHmm.")
    ferry(hold.release)
    expect(page.locator(".note")).to_have_text("The answer reached its token limit.")
    say(page, "second")
    expect(page.locator(".note")).to_have_count(2)
    said = [message["content"] for message in engine.calls[-1].body["messages"]]
    assert said == ["first", "Sea\u2028 üsalt", "second"]


@pytest.mark.parametrize("start", [[], [Say("Once")]], ids=["silent", "streaming"])
def test_stop_frees_the_engine(page, ferry, start):
    relay, engine = ferry.simple(script=[*start, Hold()])
    page.goto(relay.url)
    say(page, "go")
    ferry.until(lambda: engine.open)
    expect(page.locator(".answer")).to_have_text("Once" if start else "")
    button(page, "Stop").click()
    expect(page.locator(".note")).to_have_text("Stopped.")
    ferry.until(lambda: not engine.open and not relay.busy)
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_failed_answer_never_looks_finished(page, ferry):
    page.expected_failures += [400, "net::ERR_"]
    relay, engine = ferry.simple(relay={"attempts": 1}, worker={"prefill": "no"})
    errors = page.locator("#chat .error")
    page.goto(relay.url)
    engine.script = [Refuse(400, {"error": {"message": "too odd"}})]
    say(page, "one")
    expect(errors).to_contain_text([re.compile("too odd", re.I)])
    expect(page.get_by_label("Message")).to_have_value("one")
    engine.script = [Say("Half"), hold := Hold(), InBand("out of memory")]
    say(page, "two")
    expect(page.locator(".answer").last).to_have_text("Half")
    ferry(hold.release)
    expect(errors.nth(1)).to_contain_text(re.compile("out of memory", re.I))
    engine.script = [Say("Cut"), Hold()]
    say(page, "three")
    expect(page.locator(".answer").last).to_have_text("Cut")
    ferry(relay.kill)
    expect(errors).to_have_count(3)
    expect(page.locator("#stale")).to_contain_text("cannot be reached")


def test_a_closed_relay_shows_nothing_without_a_key(page, ferry):
    page.expected_failures += [401, 403]
    relay, _ = closed_relay(ferry, ["secret-a", "secret-b"])
    client = ferry.key(relay, models=["*-a"])
    page.goto(f"{relay.url}/admin")
    enter_key(page, client)
    expect(page.locator("#key-form .error")).to_contain_text("role admin")
    assert not re.search("secret-|night-shift", page.content())
    page.goto(relay.url)
    for key, why in [("密码", "not a tokenferry key"), ("tfk_0", "not known")]:
        enter_key(page, key)
        expect(page.locator("#key-form .error")).to_contain_text(why)
    assert not re.search("secret-|night-shift", page.content())
    enter_key(page, f" {client} ")
    expect(page.locator("#models")).to_contain_text("secret-a")
    assert "secret-b" not in page.content() and client not in page.content()
    page.reload()
    say(page, "hi")
    expect(page.locator(".answer")).to_have_text("Hello there")
    with page.expect_navigation():
        button(page, "Forget key").click()
    expect(page.locator("#key-form")).to_be_visible()
    assert "secret-a" not in page.content()


def test_joining_by_invite(page, ferry):
    page.expected_failures.append(401)
    relay = ferry.relay(**CLOSED)
    open_admin(page, ferry, relay)
    button(page, "Make invite").click()
    expect(page.locator("#invites")).to_contain_text("0 of 1")
    link = page.locator("#invite-link").inner_text()
    page.goto(link)
    page.get_by_label("Your name").fill(MARKUP)
    button(page, "Get my keys").click()
    expect(page.locator("#owner")).to_contain_text(MARKUP)
    expect(page.locator("#join-note")).to_contain_text("has set no install source")
    key = page.locator("#worker-key").inner_text()
    expect(page.locator("#join-line")).to_have_text(
        f"TOKENFERRY_KEY={key} tokenferry worker {relay.url}"
    )
    ferry.worker(relay, ferry.engine(), key=key)
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Open the playground").click()
    say(opened.value, "hi")
    expect(opened.value.locator(".answer")).to_have_text("Hello there")
    expect(opened.value.locator("#board")).to_contain_text(MARKUP)
    page.goto(link + "/")
    page.get_by_label("Your name").fill("late")
    button(page, "Get my keys").click()
    expect(page.get_by_role("alert")).to_have_text("This invite is unknown, expired or used.")


def test_making_and_revoking_a_key(page, ferry):
    page.expected_failures.append(400)
    relay, _ = closed_relay(ferry)
    open_admin(page, ferry, relay)
    form = page.locator("#new-key")
    form.get_by_label("Name").fill("laptop")
    form.get_by_text("Limits").click()
    form.get_by_label("Models").fill("m, q*,")
    form.get_by_label("At once").fill("2")
    form.get_by_label("Pictures a day").fill("5")
    form.get_by_label("Trusted workers only").check()
    form.get_by_label("Expires").fill("soon")
    button(page, "Make key").click()
    expect(form.get_by_role("alert")).to_contain_text("should be like 30d")
    form.get_by_label("Expires").fill("30d")
    button(page, "Make key").click()
    row = page.locator("#keys tr", has_text="laptop")
    expect(row).to_contain_text(
        re.compile(r"m, q\* · 2 at once · 5 pictures a day · private\s+in 30 d")
    )
    headers = bearer(page.locator("#secret").inner_text())
    assert ferry(relay.chat, headers=headers).status_code == 200
    button(page, "Revoke laptop").click()
    expect(row).to_contain_text("revoked")
    assert ferry(relay.chat, headers=headers).status_code == 401


def test_an_invite_takes_quotas(page, ferry):
    relay, _ = closed_relay(ferry)
    open_admin(page, ferry, relay)
    form = page.locator("#new-invite")
    form.get_by_text("quotas").click()
    form.get_by_label("Seconds transcribed a day").fill("600")
    button(page, "Make invite").click()
    expect(page.locator("#invite-link")).to_contain_text("/join/")
    [invite] = ferry(relay.core.store.all, Invite)
    assert invite.terms.seconds_per_day == 600


def test_cancel_and_drain(page, ferry):
    relay, engine = ferry.simple(script=[Hold()])
    [worker] = relay.core.fleet.workers.values()
    replies = []

    async def ask():
        replies.append(await relay.chat())

    ferry(ferry.stack.nursery.start_soon, ask)
    open_admin(page, ferry, relay)
    button(page, "Cancel the request of 127.0.0.1").click()
    ferry.until(lambda: replies and not engine.open)
    assert "operator cancelled" in replies[0].text
    button(page, "Drain w").click()
    expect(button(page, "Resume w")).to_be_focused()
    assert worker.drained
    button(page, "Resume w").click()
    ferry.until(lambda: not worker.drained)


def test_ban_and_unban(page, ferry, tmp_path):
    relay = ferry.relay()
    flags = ["--name", "w", "--engine", ferry.engine().url, "--pause-file", tmp_path / "paused"]
    with started("worker", relay.url, *flags) as worker:
        open_admin(page, ferry, relay)
        button(page, "Ban w").click()
        worker.expect("has banned this worker")
    expect(page.locator("#workers")).to_contain_text("No worker is connected")
    assert relay.core.gate.bans == {"127.0.0.1"}
    button(page, "Unban w").click()
    ferry.until(lambda: not relay.core.gate.bans)


def test_a_refresh_keeps_forms_focus_and_the_chosen_model(page, ferry):
    relay, _ = ferry.simple(models=["b"])
    leaving = ferry.worker(relay, ferry.engine(models=["c"]), name="leaving")
    page.goto(relay.url)
    page.get_by_label("Model", exact=True).select_option("c")
    page.get_by_label("Message").fill("half a thought")
    ferry(leaving.kill)
    ferry.worker(relay, ferry.engine(models=["a"]), name="last")
    expect(page.locator("#model option")).to_have_text(["a", "b", "c (offline)"])
    expect(page.locator("#model")).to_have_value("c")
    expect(page.get_by_label("Message")).to_have_value("half a thought")
    expect(page.get_by_label("Message")).to_be_focused()

    open_admin(page, ferry, relay)
    page.locator("#new-key").get_by_label("Name").fill("half a name")
    button(page, "Revoke admin").focus()
    ferry.key(relay, "newer")
    expect(page.locator("#keys tbody bdi").first).to_have_text("newer")
    expect(button(page, "Revoke admin")).to_be_focused()
    expect(page.locator("#new-key").get_by_label("Name")).to_have_value("half a name")


def test_markup_stays_text(page, ferry):
    relay = ferry.relay()
    engine = ferry.engine(models=[f"m{MARKUP}"], script=[Think(MARKUP), Say(MARKUP), Hold()])
    key = ferry.key(relay, role="worker", owner=f"o{MARKUP}")
    ferry.worker(relay, engine, key=key, name=f"w{MARKUP}")
    page.goto(f"{relay.url}/?key={ferry.key(relay, f'k{MARKUP}')}")
    say(page, MARKUP)
    for place in ("#models", "#board", "#model", ".user", ".thinking", ".answer"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert page.url == f"{relay.url}/"
    open_admin(admin := page.context.new_page(), ferry, relay)
    for place, names in [("#workers", "wom"), ("#requests", "mkw"), ("#keys", "ko")]:
        for name in names:
            expect(admin.locator(place)).to_contain_text(name + MARKUP)
    expect(button(admin, f"Ban w{MARKUP}")).to_be_visible()
    assert page.locator("main img").count() == admin.locator("main img").count() == 0


def test_long_names_fit_a_phone(page, ferry):
    relay = ferry.relay()
    key = ferry.key(relay, "K" * 256, role="worker", owner="O" * 256)
    ferry.worker(relay, ferry.engine(models=["M" * 256]), key=key, name="W" * 64)
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("", f"k/{ferry.admin(relay).secret}/admin"):
        page.goto(f"{relay.url}/{path}")
        expect(page.locator("#content")).to_contain_text("M" * 256)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


async def strip_prefix(port, prefix, task_status):
    """A proxy that serves the relay under a sub-path, and adds no slash of its own."""

    async def carry(near):
        async def copy(source, sink, edit):
            async for data in source:
                await sink.send_all(edit(data))
            nursery.cancel_scope.cancel()

        def edit(data):
            if start := re.match(rb"([A-Z]+) (%b/?)?" % prefix, data):
                return start[1] + (b" /" if start[2] else b" /outside") + data[start.end() :]
            return data

        try:
            far = await trio.open_tcp_stream("127.0.0.1", port)
            async with far, trio.open_nursery() as nursery:
                nursery.start_soon(copy, near, far, edit)
                nursery.start_soon(copy, far, near, bytes)
        except* (trio.BrokenResourceError, OSError):
            pass

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    task_status.started(f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}")
    await trio.serve_listeners(carry, listeners)


@pytest.mark.parametrize("slash", ["", "/"])
def test_under_a_sub_path_and_behind_a_key(page, ferry, slash):
    relay, _ = closed_relay(ferry)
    base = ferry(ferry.stack.nursery.start, strip_prefix, relay.port, b"/a/llm") + "/a/llm"
    page.goto(f"{base}/k/{ferry.key(relay)}{slash}")
    say(page, "hi")
    expect(page.locator(".answer")).to_have_text("Hello there")
    expect(page.locator("#snippet")).to_contain_text(f" {base}/v1/chat/completions")
    page.goto(f"{base}/k/{ferry.admin(relay).secret}/Admin{slash}")
    button(page, "Make invite").click()
    expect(page.locator("#invite-link")).to_contain_text(f"{base}/join/")
    page.goto(page.locator("#invite-link").inner_text() + slash)
    page.get_by_label("Your name").fill("garage")
    button(page, "Get my keys").click()
    expect(page.locator("#join-line")).to_contain_text(f"worker {base}")
    if not slash:
        page.expected_failures += [404, "MIME type"]  # until the page has added the slash
    page.goto(base + slash, wait_until="commit")
    expect(page.locator("#models")).to_contain_text("m")
