"""Short questions to a running relay."""

import re
from collections.abc import Mapping
from typing import Annotated, NamedTuple, Self, TypeVar
from urllib.parse import urlencode

import httpx2
import msgspec
from msgspec import Struct

from tokenferry.runtime.addresses import RELAY_PORT, Address, is_loopback, parse_url
from tokenferry.runtime.settings import UsageError, about

T = TypeVar("T")


class RemoteSettings(Struct, kw_only=True):
    relay_url: Annotated[str, about("The relay's URL.")] = f"127.0.0.1:{RELAY_PORT}"
    key: Annotated[str, about("A key from the relay's operator.", pattern=r"\A[ -~]*\Z")] = ""


class AdminSettings(RemoteSettings, kw_only=True):
    key: Annotated[str, about("An admin key.", pattern=r"\A[ -~]*\Z")] = ""


class Refused(UsageError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Problem(Struct):
    message: str


class _Refusal(Struct):
    error: _Problem


class Remote(NamedTuple):
    address: Address
    key: str

    @classmethod
    def of(cls, settings: RemoteSettings) -> Self:
        """A key in the URL is taken out of it, so that the address is safe to show."""
        address = parse_url(settings.relay_url, "the relay's URL", RELAY_PORT)
        if keyed := re.fullmatch(r"(.*)/k/([^/]+)", address.path, re.IGNORECASE):
            return cls(address._replace(path=keyed[1]), keyed[2])
        return cls(address, settings.key.strip())

    def get(self, path: str, shape: type[T], query: Mapping[str, object] | None = None) -> T:
        """Values of `query` that are None are left out."""
        given = {name: str(value) for name, value in (query or {}).items() if value is not None}
        return self.ask("GET", f"{path}?{urlencode(given)}" if given else path, shape)

    def ask(self, method: str, path: str, shape: type[T], body: object = None) -> T:
        origin = self.address.origin
        try:
            reply = httpx2.request(
                method,
                self.address.url + path,
                json=body,
                headers={"authorization": f"Bearer {self.key}"} if self.key else {},
                timeout=httpx2.Timeout(10, read=120),  # a report may take long
                follow_redirects=False,
                trust_env=not is_loopback(self.address.host),
            )
        except httpx2.HTTPError as error:
            raise UsageError(f"cannot reach {origin}: {error}") from None
        if reply.is_redirect:
            raise UsageError(f"{origin} redirects. Use the final URL, which is probably https.")
        try:
            if reply.is_success:
                return msgspec.json.decode(reply.content, type=shape)
            said = msgspec.json.decode(reply.content, type=_Refusal).error.message
        except msgspec.DecodeError:
            raise UsageError(f"no relay answers at {origin} (HTTP {reply.status_code})") from None
        raise Refused(reply.status_code, f"{origin} says: {said}")
