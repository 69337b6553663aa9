"""Requests to a server that may be anything, bounded in time and size."""

import contextlib
import ssl
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

import httpx2
import msgspec
import trio

from tokenferry.runtime.addresses import Address, is_loopback
from tokenferry.runtime.settings import UsageError
from tokenferry.runtime.tls import system_trust

_SECONDS: Final = 15.0
_MOST_BYTES: Final = 8 * 2**20


class NoAnswer(Exception):
    def __init__(self, cause: BaseException) -> None:
        while not isinstance(cause, ssl.SSLError) and (
            deeper := cause.__cause__ or cause.__context__
        ):
            cause = deeper
        while isinstance(cause, BaseExceptionGroup):  # an attempt for each of the name's addresses
            cause = cause.exceptions[0]
        late = isinstance(cause, trio.TooSlowError | trio.Cancelled)
        super().__init__(f"no answer in {_SECONDS:g} s" if late else str(cause))
        self.cause = cause


@dataclass
class Answer:
    status: int
    certificate: Mapping[str, Any] | None
    body: bytearray = field(default_factory=bytearray)
    #: When each piece of the body came.
    times: list[float] = field(default_factory=list)

    def get(self, *path: str) -> Any:
        try:
            value = msgspec.json.decode(self.body)
            for name in path:
                value = value[name]
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError):
            return None
        return value

    def __str__(self) -> str:
        message = self.get("error", "message")
        return f"HTTP {self.status}" + (f", {str(message)[:300]}" if message else "")


@dataclass
class Visitor:
    relay: Address
    key: str
    _http: httpx2.AsyncClient

    async def get(self, path: str, headers: Mapping[str, str] | None = None) -> Answer:
        try:
            with trio.fail_after(_SECONDS):
                async with self._http.stream("GET", self.relay.url + path, headers=headers) as got:
                    tls = got.extensions["network_stream"].get_extra_info("ssl_object")
                    answer = Answer(got.status_code, tls and tls.getpeercert())
                    if answer.status != 101:
                        await _read(got, answer)
                    return answer
        except (httpx2.HTTPError, trio.TooSlowError, OSError) as error:
            raise NoAnswer(error) from None

    async def get_with_key(self, path: str) -> Answer:
        return await self.get(path, {"authorization": f"Bearer {self.key}"} if self.key else None)


async def _read(response: httpx2.Response, answer: Answer) -> None:
    async for piece in response.aiter_bytes():
        answer.body += piece
        answer.times.append(trio.current_time())
        if len(answer.body) > _MOST_BYTES:
            return


@contextlib.asynccontextmanager
async def visiting(relay: Address, key: str, ca_file: str | None) -> AsyncIterator[Visitor]:
    tls = system_trust()
    if ca_file:
        try:
            tls.load_verify_locations(ca_file)
        except OSError as error:
            raise UsageError(f"cannot read a certificate in --ca-file: {error.strerror}") from None
    # A worker would go through HTTPS_PROXY too.
    proxied = not is_loopback(relay.host)
    async with httpx2.AsyncClient(verify=tls, trust_env=proxied, timeout=None) as http:
        yield Visitor(relay, key, http)
