"""Small questions to an engine, off the token path."""

from collections.abc import Mapping
from typing import Final, TypeVar

import httpx2
import msgspec
import trio

from tokenferry.dialects.engine_errors import refuses_key
from tokenferry.dialects.wire import dumps
from tokenferry.runtime.addresses import Address
from tokenferry.worker.streaming import engine_tls

T = TypeVar("T")
_QUESTION_SECONDS: Final = 10.0


class Unreachable(Exception):
    """The engine is not there, or not ready."""


class Slow(Unreachable):
    """The engine did not answer in time, which a busy one may not."""


class KeyRefused(Unreachable):
    pass


def open_client(*, secure: bool) -> httpx2.AsyncClient:
    # Without `trust_env=False`, HTTP_PROXY would capture requests to a local engine.
    return httpx2.AsyncClient(
        trust_env=False,
        timeout=None,
        verify=engine_tls() if secure else False,  # loading certificates costs time and memory
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
    )


class Endpoint:
    def __init__(
        self, client: httpx2.AsyncClient, address: Address, headers: Mapping[str, str]
    ) -> None:
        self._client = client
        self.address = address
        self.headers = {"User-Agent": "tokenferry", **headers}

    async def call(
        self, path: str, body: object = None, seconds: float = _QUESTION_SECONDS
    ) -> tuple[int, bytes]:
        """GET, or POST if there is a body: bytes as they are, anything else as JSON."""
        try:
            with trio.fail_after(seconds):
                response = await self._client.request(
                    "GET" if body is None else "POST",
                    self.address.url + path,
                    content=body if isinstance(body, bytes | None) else dumps(body),
                    headers={"Content-Type": "application/json", **self.headers},
                )
        except trio.TooSlowError:
            raise Slow(f"it did not answer in {seconds:g} s") from None
        except httpx2.ConnectError as error:
            certificate = "CERTIFICATE" in str(error)
            raise Unreachable(str(error) if certificate else "nothing is listening") from None
        except httpx2.HTTPError as error:
            raise Unreachable(f"the connection failed ({type(error).__name__})") from None
        if response.is_error and refuses_key(response.status_code, response.text):
            raise KeyRefused("it wants a key, or another one: set --engine-key")
        if response.status_code == 503:
            raise Unreachable("it is not ready yet")
        return response.status_code, response.content

    async def ask(
        self, path: str, shape: type[T], body: object = None, seconds: float = _QUESTION_SECONDS
    ) -> T | None:
        """None if the engine has no such route, or answers in another shape."""
        status, content = await self.call(path, body, seconds)
        try:
            return msgspec.json.decode(content, type=shape, strict=False) if status == 200 else None
        except (msgspec.DecodeError, ValueError, RecursionError):
            return None
