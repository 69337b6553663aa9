"""The pages, their fragments and their files."""

import time
from functools import partial
from typing import Final
from urllib.parse import quote

import trio
from quart import Blueprint, Response

from tokenferry.dialects.ollama.catalog import GREETING
from tokenferry.relay.admin import manage
from tokenferry.relay.store.base import StoreError
from tokenferry.relay.store.records import Ban
from tokenferry.relay.web.pages import files, home
from tokenferry.relay.web.pages.charts import charts
from tokenferry.relay.web.pages.rendering import render
from tokenferry.relay.web.routes.context import Context, audience, scope_of
from tokenferry.runtime.bodies import in_thread
from tokenferry.turn.failure import Failure, Kind

routes = Blueprint("pages", __name__)

_ROWS_SHOWN: Final = 200
_BATCHES_SHOWN: Final = 30
_POLICY: Final = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


@routes.after_request
async def protect(response: Response) -> Response:
    response.headers["content-security-policy"] = _POLICY
    response.headers["referrer-policy"] = "no-referrer"  # a page's URL may hold a key
    response.headers.setdefault("cache-control", "no-store")
    return response


def _html(text: str) -> Response:
    return Response(text, content_type="text/html; charset=utf-8")


def _shell(context: Context, template: str, depth: int) -> Response:
    """A page `depth` segments below the relay's root, with links that hold for its URL as typed."""
    typed = scope_of(context.incoming)["raw_path"].split(b"/")
    named = [place for place, segment in enumerate(typed) if segment]
    if depth:
        root = "../" * (len(typed) - 1 - named[-min(depth, len(named))]) or "./"
    else:
        root = f"./{quote(typed[-1], safe='%')}/" if typed[-1] else "./"
    is_open = context.relay.settings.is_open_to("client")
    return _html(render(template, root=root, open=is_open, may_lack_slash=not named))


def _file(context: Context, file: files.File | None) -> Response:
    if file is None:
        raise Failure(Kind.NOT_FOUND, "the relay serves no file of that name")
    headers = {"etag": f'"{file.etag}"', "cache-control": "no-cache"}
    if context.incoming.if_none_match.contains_weak(file.etag):
        return Response(b"", 304, headers)
    return Response(file.data, 200, headers, content_type=file.content_type)


@routes.get("/")
@audience("public")
async def home_page(context: Context) -> Response:
    incoming = context.incoming
    if any(kind.lower() == "text/html" and wish for kind, wish in incoming.accept_mimetypes):
        return _shell(context, "home.html", 0)
    # A proxy may pass `/llm` on as `/`. From there, only a bare query leads back to the relay.
    if incoming.query_string == b"slash.js":
        return _file(context, files.static_files()["slash.js"])
    return Response(GREETING, content_type="text/plain; charset=utf-8")


@routes.get("/admin")
@audience("public")
async def admin_page(context: Context) -> Response:
    return _shell(context, "admin.html", 1)


@routes.get("/join/<secret>")
@audience("public")
async def join_page(context: Context, secret: str) -> Response:
    """The same for any secret, so that a chat app's preview neither spends nor tests an invite."""
    return _shell(context, "join.html", 2)


@routes.get("/static/<name>")
@audience("public")
async def static_file(context: Context, name: str) -> Response:
    return _file(context, files.static_files().get(name))


@routes.get("/install/<name>")
@audience("public")
async def wheel(context: Context, name: str) -> Response:
    source = context.relay.settings.install_source
    return _file(context, await trio.to_thread.run_sync(files.wheel, source, name))


@routes.get("/fragment")
@audience("client")
async def home_fragment(context: Context) -> Response:
    relay, credits = context.relay, context.relay.recorder.credits()
    return _html(await home.fragment(relay.router, context.caller, relay.overview, credits))


@routes.get("/admin/fragment")
async def admin_fragment(context: Context) -> Response:
    relay, now = context.relay, time.time()
    overview, problems = await relay.overview(), relay.problems()
    try:
        keys, bans = await manage.list_keys(relay.store), await relay.store.all(Ban)
        invites = await manage.list_invites(relay.store)
    except StoreError:  # the workers and requests matter most just when something is down
        keys, bans, invites = [], [], []
        problems.append("keys, invites and bans cannot be listed")
    try:
        batches = await relay.batches.latest(_BATCHES_SHOWN)
    except Failure as failure:
        batches = []
        problems.append(failure.message)
    page = partial(
        render,
        "admin_fragment.html",
        most=_ROWS_SHOWN,
        now=now,
        me=context.caller.id,
        problems=problems,
        overview=overview,
        charts=charts(overview.history),
        keys=sorted(keys, key=lambda key: (key.problem is not None, -key.created)),
        batches=batches,
        key_names={key.id: key.name for key in keys},
        bans=sorted(bans, key=lambda ban: -ban.created),
        invites=[i for i in reversed(invites) if i["expires"] > now and i["used"] < i["uses"]],
        facts={"publicUrl": relay.settings.public_url},
    )
    return _html(await in_thread(page))  # hundreds of rows, and a template to compile at first
