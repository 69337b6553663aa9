"""Opening a WebSocket to the relay. This is the only module that knows trio-websocket."""

import contextlib
import ssl
from collections.abc import AsyncIterator
from typing import Final

import msgspec
import trio
import trio_websocket

from tokenferry.link import frames
from tokenferry.runtime.addresses import Address
from tokenferry.runtime.settings import UsageError

_CONNECT_SECONDS: Final = 15.0
_CLOSE_SECONDS: Final = 1.0


class Disconnected(Exception):
    """The relay cannot be reached just now. The message says why."""


class Socket:
    def __init__(self, connection: trio_websocket.WebSocketConnection) -> None:
        self._connection = connection

    async def send(self, message: bytes) -> None:
        # The reader still has the relay's last words to take, and then ends the link.
        with contextlib.suppress(trio_websocket.ConnectionClosed):
            await self._connection.send_message(message)

    async def receive(self) -> bytes | str:
        try:
            return await self._connection.get_message()
        except trio_websocket.ConnectionClosed:
            raise Disconnected("the connection closed") from None

    async def close(self) -> None:
        with trio.move_on_after(_CLOSE_SECONDS):
            await self._connection.aclose()


async def _secure(stream: trio.SocketStream, relay: Address) -> trio.SSLStream[trio.SocketStream]:
    """The handshake is done here because trio-websocket shows any failure of it as a timeout."""
    context = ssl.create_default_context()
    secured = trio.SSLStream(stream, context, server_hostname=relay.host, https_compatible=True)
    try:
        await secured.do_handshake()
    except trio.BrokenResourceError as error:
        if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
            raise UsageError(
                f"the certificate of {relay.origin} is not valid: {cause.verify_message}. Check "
                "the URL and this machine's clock, or name a private CA in SSL_CERT_FILE."
            ) from None
        hint = "; if the relay has no TLS, start its URL with http://"
        raise Disconnected(f"the TLS handshake failed{hint}") from None
    return secured


def _refusal(rejection: trio_websocket.ConnectionRejected) -> Exception:
    status = rejection.status_code
    try:
        said = str(msgspec.json.decode(rejection.body or b"")["error"]["message"])[:300]
    except (msgspec.DecodeError, ValueError, LookupError, TypeError):
        said = ""
    if status == 401 or (status == 403 and said):  # a bare 403 is some proxy's, and may pass
        return UsageError(f"the relay refused this worker: {said or status}. Check --key.")
    if 300 <= status < 400:
        return Disconnected(f"it redirects ({status}); its URL probably starts with https://")
    return Disconnected(f"it answered {status}: {said or 'is that the URL of a tokenferry relay?'}")


@contextlib.asynccontextmanager
async def dial(relay: Address, key: str | None) -> AsyncIterator[Socket]:
    """Raises `Disconnected` if trying again may help, and `UsageError` if it cannot."""
    headers = [(b"authorization", f"Bearer {key}".encode())] if key else []
    deadline = trio.current_time() + _CONNECT_SECONDS
    try:
        with trio.fail_at(deadline):
            stream = await trio.open_tcp_stream(relay.host, relay.port)
    except (OSError, trio.TooSlowError) as error:
        raise Disconnected(getattr(error, "strerror", None) or "nothing answers") from None
    try:
        async with trio.open_nursery() as nursery:
            with trio.move_on_at(deadline) as patience:
                connection = await trio_websocket.wrap_client_stream(
                    nursery,
                    await _secure(stream, relay) if relay.secure else stream,
                    relay.authority,
                    relay.path + frames.PATH,
                    extra_headers=headers,
                    max_message_size=frames.MAX_MESSAGE,
                    message_queue_size=4,
                    receive_buffer_size=2**16,
                )
            if patience.cancelled_caught:
                raise Disconnected("it did not finish the WebSocket handshake")
            yield Socket(connection)
            nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise _first_cause(group) from None
    finally:
        stream.socket.close()


def _first_cause(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, trio_websocket.ConnectionRejected):
        return _refusal(error)
    return error
