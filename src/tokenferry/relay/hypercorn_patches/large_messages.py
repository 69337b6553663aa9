"""Letting one admitted WebSocket take larger messages than the server's limit for all."""

import io
from collections.abc import Callable

from hypercorn.protocol.ws_stream import WebsocketBuffer, WSStream
from wsproto.events import BytesMessage, Message

from tokenferry.relay.hypercorn_patches.exchange import SocketExchange
from tokenferry.turn.failure import Failure


class _CountedBuffer(WebsocketBuffer):
    """Gathers text as UTF-8, a quarter of what hypercorn's would take, and counts as it goes."""

    def __init__(self, most: int, grow: Callable[[int], None], clear: Callable[[], None]) -> None:
        super().__init__(most)
        self._grow = grow
        self._clear = clear

    def extend(self, event: Message) -> None:  # type: ignore[type-arg]
        data = event.data.encode() if isinstance(event.data, str) else event.data
        try:
            self._grow(len(data))
        except Failure:
            self.max_length = -1  # so it is refused as too large
        self.value = self.value or io.BytesIO()
        super().extend(BytesMessage(data))

    def clear(self) -> None:
        super().clear()
        self._clear()


def allow_large_messages(
    socket: SocketExchange, most: int, grow: Callable[[int], None], clear: Callable[[], None]
) -> None:
    """Call it before accepting. `grow` hears of each part of a message, and may refuse it.

    `clear` is called once a message is whole. Under HTTP/2 the server's own limit stays.
    """
    stream = getattr(socket.connection.protocol.protocol, "stream", None)
    if isinstance(stream, WSStream):
        stream.buffer = _CountedBuffer(most, grow, clear)
