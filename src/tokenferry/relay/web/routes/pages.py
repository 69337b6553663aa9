"""The pages, their fragments and their files."""

from typing import Final
from urllib.parse import quote

import trio
from quart import Blueprint, Response

from tokenferry.dialects.ollama.catalog import GREETING
from tokenferry.relay.web.pages import admin, files, home
from tokenferry.relay.web.pages.rendering import render
from tokenferry.relay.web.routes.context import audience, current_context, scope_of
from tokenferry.turn.failure import Failure, Kind

routes = Blueprint("pages", __name__)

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


def _shell(template: str, depth: int) -> Response:
    """A page `depth` segments below the relay's root, with links that hold for its URL as typed."""
    context = current_context()
    typed = scope_of(context.incoming)["raw_path"].split(b"/")
    named = [place for place, segment in enumerate(typed) if segment]
    if depth:
        root = "../" * (len(typed) - 1 - named[-min(depth, len(named))]) or "./"
    else:
        root = f"./{quote(typed[-1], safe='%')}/" if typed[-1] else "./"
    is_open = context.relay.settings.is_open_to("client")
    return _html(render(template, root=root, open=is_open, may_lack_slash=not named))


def _file(file: files.File | None) -> Response:
    if file is None:
        raise Failure(Kind.NOT_FOUND, "the relay serves no file of that name")
    headers = {"etag": f'"{file.etag}"', "cache-control": "no-cache"}
    if current_context().incoming.if_none_match.contains_weak(file.etag):
        return Response(b"", 304, headers)
    return Response(file.data, 200, headers, content_type=file.content_type)


@routes.get("/")
@audience("public")
async def home_page() -> Response:
    incoming = current_context().incoming
    if any(kind.lower() == "text/html" and wish for kind, wish in incoming.accept_mimetypes):
        return _shell("home.html", 0)
    # A proxy may pass `/llm` on as `/`. From there, only a bare query leads back to the relay.
    if incoming.query_string == b"slash.js":
        return _file(files.static_files()["slash.js"])
    return Response(GREETING, content_type="text/plain; charset=utf-8")


@routes.get("/admin")
@audience("public")
async def admin_page() -> Response:
    return _shell("admin.html", 1)


@routes.get("/join/<secret>")
@audience("public")
async def join_page(secret: str) -> Response:
    """The same for any secret, so that a chat app's preview neither spends nor tests an invite."""
    return _shell("join.html", 2)


@routes.get("/static/<name>")
@audience("public")
async def static_file(name: str) -> Response:
    return _file(files.static_files().get(name))


@routes.get("/install/<name>")
@audience("public")
async def wheel(name: str) -> Response:
    source = current_context().relay.settings.install_source
    return _file(await trio.to_thread.run_sync(files.wheel, source, name))


@routes.get("/fragment")
@audience("client")
async def home_fragment() -> Response:
    context = current_context()
    return _html(await home.fragment(context.relay, context.caller))


@routes.get("/admin/fragment")
async def admin_fragment() -> Response:
    context = current_context()
    return _html(await admin.fragment(context.relay, context.caller))
