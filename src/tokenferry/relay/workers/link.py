"""The relay's end of one worker's link."""

import itertools
from typing import Final

import trio

from tokenferry import __version__
from tokenferry.link import frames
from tokenferry.link.frames import Events, Farewell, Hello, Offers, ProtocolError, Start, Up
from tokenferry.relay.hypercorn_patches.exchange import SocketExchange
from tokenferry.relay.workers.fleet import Fleet, Job, Worker
from tokenferry.runtime.link_end import LinkEnd
from tokenferry.runtime.logs import log
from tokenferry.turn.failure import Kind

_HELLO_SECONDS: Final = 10.0
_FAREWELL_SECONDS: Final = 1.0
#: Credit bounds what a worker sends for its jobs. All else is waste, and a worker that wastes too
#: much is dismissed. Waste is counted in bytes, plus this for each message and each offered model.
_ITEM_COST: Final = 1024
#: The allowance for waste, which is renewed over so many seconds.
_MOST_WASTE: Final = 2 * 2**20
_WASTE_SECONDS: Final = 20


async def read_hello(socket: SocketExchange) -> Hello | None:
    """Accept the socket and read its first message. None if that is not a hello in good time."""
    await socket.accept()
    with trio.move_on_after(_HELLO_SECONDS):
        try:
            match frames.decode_up(await socket.receive() or b"\x90"):
                case [Hello() as hello] if hello.version >= 1:
                    return hello
        except ProtocolError:
            pass
        farewell = Farewell("the relay could not read this worker's hello", final=True)
        await socket.send(frames.encode([farewell]))
    return None


class LinkedWorker(Worker):
    def __init__(self, fleet: Fleet, hello: Hello, *, trusted: bool) -> None:
        super().__init__(hello.name, hello.dialects, trusted=trusted)
        self.gpus = hello.gpus
        self._fleet = fleet
        self._end = LinkEnd(leads=True)
        self._end.outbox.put(frames.Welcome(min(hello.version, frames.VERSION), __version__))
        self._jobs: dict[int, Job] = {}
        self._stream_ids = itertools.count()
        self._waste = 0
        self._most_waste = _MOST_WASTE * (32 if trusted else 1)
        self._scope = trio.CancelScope()
        self._farewell: Farewell | None = None

    async def serve(self, socket: SocketExchange) -> None:
        """Returns when the link has ended, with every job on it told so."""
        self._fleet.join(self)
        log.info("worker joined", worker=self.name, id=self.id)
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._end.write, socket.send)
                    await self._read(socket)
                    nursery.cancel_scope.cancel()
        finally:
            self._fleet.leave(self)
            for job in list(self._jobs.values()):
                job.lose(Kind.WORKER_SILENT if self._end.liveness.dead else Kind.WORKER_LOST)
            reason = self._farewell.reason if self._farewell else "the connection closed"
            log.info("worker left", worker=self.name, id=self.id, reason=reason)
        if self._farewell:
            with trio.move_on_after(_FAREWELL_SECONDS):
                await socket.send(frames.encode([self._farewell]))

    async def _read(self, socket: SocketExchange) -> None:
        """Never waits for anything but the socket, so no client can hold up another."""
        try:
            while (message := await socket.receive()) is not None:
                self._end.liveness.unheard = 0
                self._take_message(message)
                if self._waste > self._most_waste:
                    raise ProtocolError("a flood of frames")
        except ProtocolError as error:
            self.dismiss(f"the worker sent {error}", final=False)

    def _take_message(self, message: bytes | str) -> None:
        served: list[Job] = []
        try:
            self._take(frames.decode_up(message), len(message), served)
        finally:
            for job in served:
                job.flush()

    def _take(self, received: list[Up], size: int, served: list[Job]) -> None:
        now, jobs, useful = trio.current_time(), self._jobs, 0
        for frame in received:
            if type(frame) is Events:
                # An unknown id is a job that was just cancelled. Ids are this link's own, so a
                # worker has no way to name another's stream.
                if (job := jobs.get(frame.stream)) and frame.events:
                    job.take(frame.events, now)
                    served.append(job)
                    useful += 1
            elif type(frame) is Offers:
                self._waste += _ITEM_COST * (1 + sum(len(offer.models) for offer in frame.engines))
                if self._waste <= self._most_waste:
                    self._fleet.offer(self, frame.engines)
            elif type(frame) is frames.Received:
                useful += self._end.outbox.received(frame.size)
        if not useful:
            self._waste += size + _ITEM_COST
        elif useful < len(received):
            self._waste += size * (len(received) - useful) // len(received)

    def start(self, job: Job, start: Start, body: bytes) -> None:
        job.stream = start.stream = next(self._stream_ids)
        self._jobs[job.stream] = job
        self._end.outbox.start(start, body)

    def forget(self, job: Job, *, cancel: bool) -> None:
        del self._jobs[job.stream]
        if cancel:
            self._end.outbox.cancel(job.stream)
        else:
            self._end.outbox.abandon_upload(job.stream)

    def credit(self, job: Job, amount: int) -> None:
        self._end.outbox.put(frames.Credit(job.stream, amount))

    def dismiss(self, reason: str, *, final: bool) -> None:
        self._farewell = self._farewell or Farewell(reason, final)
        self._fleet.offer(self, [])
        self._scope.cancel()

    def move_on(self) -> None:
        self._end.outbox.put(frames.Leaving())

    def tick(self) -> None:
        self._waste = max(self._waste - self._most_waste // _WASTE_SECONDS, 0)
        if not self._end.tick():
            self.dismiss("no heartbeat", final=False)
