"""Before any route: the path is tidied, the key found and checked, the origin judged."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, Final
from urllib.parse import urlsplit

from quart import Quart, Response
from quart.wrappers import BaseRequestWebsocket

from tokenferry.relay.access.caller import Caller
from tokenferry.relay.addresses import address_of
from tokenferry.relay.core import Relay
from tokenferry.relay.hypercorn_patches.exchange import SCOPE_KEY, HttpExchange
from tokenferry.relay.settings import RelaySettings
from tokenferry.relay.store.records import Terms
from tokenferry.relay.web.routes.context import CONTEXT_KEY, Audience, Context, incoming, scope_of
from tokenferry.turn.failure import Failure, Kind
from tokenferry.turn.models import model_key

_PATH_SECRET: Final = "tokenferry.secret"
_KEY_PREFIX: Final = re.compile(r"/k/([^/]*)(.*)", re.IGNORECASE | re.DOTALL)
# A base URL that ends in /v1, given to an SDK that adds its own prefix.
_DOUBLED: Final = re.compile(r"^/v1(?=/(v1|v1beta|api)/)")


def tidy_path(scope: dict[str, Any]) -> None:
    """Let routes match whatever their letter case and slashes, and take a key out of the path."""
    path: str = scope["path"]
    if not path.startswith("/"):
        path = path.partition("://")[2].partition("/")[2]
    root = scope.get("root_path", "")
    path = "/" + _without_stray_slashes(path.removeprefix(root))
    if keyed := _KEY_PREFIX.fullmatch(path):
        scope[_PATH_SECRET], path = keyed[1], keyed[2] or "/"
    scope["path"], scope["root_path"] = _DOUBLED.sub("", path.lower()), ""


def _without_stray_slashes(path: str) -> str:
    return "/".join(filter(None, path.split("/")))


def name_in_path(name: str, keys: Collection[str]) -> str:
    """The model that a tidied path names, with the slashes of one such as `/models/x` put back."""
    if (key := model_key(name)) in keys:
        return name
    return next((each for each in keys if _without_stray_slashes(each) == key.strip("/")), name)


def _secrets(source: BaseRequestWebsocket) -> list[str]:
    headers = source.headers
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    found = (
        scope_of(source).get(_PATH_SECRET),
        token if scheme.lower() == "bearer" else scheme,
        headers.get("x-api-key"),
        headers.get("x-goog-api-key"),
        source.args.get("key") if source.query_string else None,
    )
    return [secret.strip() for secret in found if secret and secret.strip()]


def _hostname(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_listed_origin(origin: str, settings: RelaySettings) -> bool:
    plain = origin.isascii() and origin.isprintable()
    return plain and any(
        fnmatchcase(origin.lower(), glob.lower().rstrip("/")) for glob in settings.cors_origins
    )


def _check_keyless(source: BaseRequestWebsocket, settings: RelaySettings) -> None:
    """Without this, any page that the user opens could use an open relay through their browser."""
    host = source.headers.get("host", "")
    if settings.hosts and _hostname(host) not in map(_hostname, settings.hosts):
        raise Failure(Kind.FORBIDDEN, "this Host name is not among the relay's `hosts`")
    origin = source.headers.get("origin")
    if origin is None or origin.lower().partition("://")[2] == host.lower():
        return
    if not _is_listed_origin(origin, settings):
        raise Failure(Kind.FORBIDDEN, "this Origin is not among the relay's `cors_origins`")


def _cross_origin_headers(source: BaseRequestWebsocket, settings: RelaySettings) -> dict[str, str]:
    origin = source.headers.get("origin")
    if origin is None or not _is_listed_origin(origin, settings):
        return {}
    headers = {
        "access-control-allow-origin": origin,
        "access-control-expose-headers": "*",
        "vary": "origin",
    }
    if source.method == "OPTIONS":
        asked = source.headers.get("access-control-request-headers", "")
        headers["access-control-allow-headers"] = ", ".join(re.findall(r"[A-Za-z0-9-]+", asked))
        headers["access-control-allow-methods"] = "GET, POST, PATCH, DELETE"
        headers["access-control-max-age"] = "600"
    return headers


async def admit(app: Quart, relay: Relay) -> Response | None:
    source = incoming()
    scope = scope_of(source)
    if isinstance(exchange := scope[SCOPE_KEY], HttpExchange):
        exchange.headers["x-content-type-options"] = "nosniff"
        exchange.headers |= _cross_origin_headers(source, relay.settings)
    if source.method == "OPTIONS":
        return Response(b"", 204)
    if source.endpoint is None:
        return None  # Quart raises its 404 or 405 next
    peer = scope["client"][0] if scope.get("client") else None
    proxies = tuple(relay.settings.trusted_proxies)
    forwarded = source.headers.getlist("x-forwarded-for") if proxies else []
    address = address_of(peer, forwarded, proxies)
    who: Audience = getattr(app.view_functions[source.endpoint], "audience", "admin")
    if who == "public":
        caller = Caller(address, address, Terms())
    else:
        caller = await relay.authenticator.admit(_secrets(source), who, address)
        if caller.key is None:
            _check_keyless(source, relay.settings)
    scope[CONTEXT_KEY] = context = Context(relay, source, caller)
    source.view_args = {"context": context, **(source.view_args or {})}
    return None
