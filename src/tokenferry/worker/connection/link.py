"""The worker's end of one link."""

import io
from collections.abc import Awaitable, Callable
from typing import Final

import trio

from tokenferry.link import frames
from tokenferry.link.frames import COUNTS_AT_ONCE, EngineOffer, Hello, ProtocolError, Start
from tokenferry.link.liveness import TICK
from tokenferry.runtime.link_end import LinkEnd
from tokenferry.runtime.settings import UsageError
from tokenferry.turn.events import Failed
from tokenferry.turn.failure import Kind
from tokenferry.worker.connection.dial import Socket
from tokenferry.worker.connection.transport import Disconnected
from tokenferry.worker.jobs.sender import Sender

#: All the request bodies that one relay may make this worker hold.
_BODY_BUDGET: Final = 2**30
#: Each start earns a reply, so a relay that asks and never reads would fill this worker's memory.
_MOST_UNANSWERED: Final = 2**16


class _Stream:
    def __init__(self, start: Start, sender: Sender) -> None:
        self.start = start
        self.sender = sender
        self.scope = trio.CancelScope()
        self.body: io.BytesIO | None = io.BytesIO()  # None once it is whole
        self.size = start.size + len(start.continuation)


class Link:
    def __init__(
        self,
        socket: Socket,
        hello: Hello,
        offers: Callable[[], list[EngineOffer]],
        run_job: Callable[[Start, Sender, bytes], Awaitable[None]],
        job_ended: Callable[[], None],
    ) -> None:
        self._socket, self._hello = socket, hello
        self._offers, self._run_job, self._job_ended = offers, run_job, job_ended
        self._end = LinkEnd(leads=False)
        self.streams: dict[int, _Stream] = {}
        self.welcomed = trio.Event()
        #: The relay is draining, so it is time to dial again.
        self.leaving = trio.Event()
        self._held = 0
        self._unanswered = 0

    async def run(self) -> None:
        """Raises `Disconnected` or `UsageError`, unless `close` ends it. Its jobs end with it."""
        await self._socket.send(frames.encode([self._hello]))
        self.offer()
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._write)
            self._nursery.start_soon(self._beat)
            try:
                while True:
                    message = await self._socket.receive()
                    self._end.liveness.unheard = 0
                    for frame in frames.decode_down(message):
                        self._take(frame)
            except ProtocolError as error:
                raise Disconnected(f"the relay sent {error}") from None

    def offer(self) -> None:
        self._end.outbox.put(frames.Offers(self._offers()))

    def close(self) -> None:
        """Send what is pending, then hang up. The relay moves unfinished answers elsewhere."""
        self._end.finish()

    async def _send(self, message: bytes) -> None:
        await self._socket.send(message)
        self._unanswered = 0

    async def _write(self) -> None:
        await self._end.write(self._send)
        await self._socket.close()
        self._nursery.cancel_scope.cancel()

    async def _beat(self) -> None:
        while self._end.tick():  # noqa: ASYNC110
            await trio.sleep(TICK)
        raise Disconnected("the relay stopped answering")

    def _take(self, frame: frames.Down) -> None:
        match frame:
            case frames.Credit(id, amount) if stream := self.streams.get(id):
                stream.sender.credit(amount)
            case Start():
                self._begin(frame)
            case frames.Piece(id, data):
                self._receive(id, data)
            case frames.Cancel(id) if stream := self.streams.get(id):
                stream.sender.ended = True
                stream.scope.cancel()
                self._forget(stream)
            case frames.Beat():
                self._end.beat()
            case frames.Welcome():
                self.welcomed.set()
            case frames.Leaving():
                self.leaving.set()
            case frames.Farewell(reason, True):
                raise UsageError(f"the relay sent this worker away: {reason}")
            case frames.Farewell(reason):
                raise Disconnected(reason)

    def _begin(self, start: Start) -> None:
        if start.stream in self.streams:
            raise ProtocolError("a stream id that is in use")
        self._unanswered += 1
        if self._unanswered > _MOST_UNANSWERED:
            raise ProtocolError("requests without reading the answers")
        sender = Sender(self._end.outbox, start.stream)
        stream = _Stream(start, sender)
        offers = self._offers()
        if not any(offer.id == start.engine for offer in offers):
            sender.put(Failed(Kind.DECLINED, "the worker is not taking requests"))
        elif len(self.streams) >= sum(offer.capacity + COUNTS_AT_ONCE for offer in offers):
            sender.put(Failed(Kind.DECLINED, "the worker has no free slot"))
        elif self._held + stream.size > _BODY_BUDGET:
            sender.put(Failed(Kind.DECLINED, "the worker is holding too many large requests"))
        else:
            self._held += stream.size
            self.streams[start.stream] = stream
            self._receive(start.stream, b"")

    def _receive(self, id: int, data: bytes) -> None:
        self._end.outbox.acknowledge(len(data))
        if (stream := self.streams.get(id)) is None or stream.body is None:
            return
        stream.body.write(data)
        if stream.body.tell() > stream.start.size:
            raise ProtocolError("a body longer than it announced")
        if stream.body.tell() == stream.start.size:
            self._nursery.start_soon(self._serve, stream, stream.body.getvalue())
            stream.body = None

    async def _serve(self, stream: _Stream, body: bytes) -> None:
        try:
            with stream.scope:
                await self._run_job(stream.start, stream.sender, body)
        finally:
            self._forget(stream)

    def _forget(self, stream: _Stream) -> None:
        if self.streams.get(stream.start.stream) is stream:
            del self.streams[stream.start.stream]
            self._held -= stream.size
            self._job_ended()
