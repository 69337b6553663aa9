"""A command's question to a running relay."""

from collections.abc import Mapping
from typing import TypeVar

import httpx2
import msgspec

from tokenferry.runtime.addresses import RELAY_PORT, is_loopback, parse_url
from tokenferry.runtime.settings import UsageError

T = TypeVar("T")


class WrongRole(UsageError):
    """The key is good, but not for this route."""


class _Problem(msgspec.Struct):
    message: str


class _Refusal(msgspec.Struct):
    error: _Problem


def ask(url: str, key: str, path: str, query: Mapping[str, object], shape: type[T]) -> T:
    """GET `path`, with those of `query` that are not None."""
    relay = parse_url(url, "the relay's URL", RELAY_PORT)
    try:
        reply = httpx2.get(
            relay.url + path,
            params={name: str(value) for name, value in query.items() if value is not None},
            headers={"authorization": f"Bearer {key.strip()}"} if key.strip() else {},
            trust_env=not is_loopback(relay.host),
            timeout=httpx2.Timeout(10, read=120),
        )
        if reply.is_success:
            return msgspec.json.decode(reply.content, type=shape)
        message = msgspec.json.decode(reply.content, type=_Refusal).error.message
    except httpx2.HTTPError as error:
        raise UsageError(f"cannot reach {relay.origin}: {error}") from None
    except msgspec.DecodeError:
        problem = f"answered {reply.status_code}, but not as a relay of this release does"
        raise UsageError(f"{relay.origin} {problem}") from None
    raise (WrongRole if reply.status_code == 403 else UsageError)(message)
