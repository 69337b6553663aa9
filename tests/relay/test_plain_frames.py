"""Most of a link's messages are framed without wsproto. That must make no difference."""

import random
import socket

import pytest
import trio
from wsproto.connection import Connection, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Message, Ping, TextMessage

from tests.support.raw import RawClient, http_request, raw_worker
from tests.support.stack import chat_body, until
from tokenferry.link.frames import Beat, Piece, encode
from tokenferry.relay.hypercorn_patches.plain_frames import FrameSorter, binary_frame
from tokenferry.relay.hypercorn_patches.websocket import SocketExchange
from tokenferry.relay.workers.link import LinkedWorker

SIZES = (0, 1, 3, 4, 5, 125, 126, 127, 2**16 - 1, 2**16)
#: Unmasked, with a reserved bit, a continuation of nothing, and two lengths spelled too long.
BROKEN = (
    b"\x82\x01a",
    b"\xc2\x81\0\0\0\0a",
    b"\x80\x81\0\0\0\0a",
    b"\x82\xfe\0\x01\0\0\0\0a",
    b"\x82\xff\0\0\0\0\0\0\0\x7e\0\0\0\0" + b"a" * 126,
    b"\x82\xff\0\0\0\0\0\0\0\xc8\0\0\0\0" + b"a" * 200,
)


@pytest.mark.parametrize("size", SIZES)
def test_a_frame_is_written_as_wsproto_writes_it(size):
    message = random.Random(size).randbytes(size)
    assert binary_frame(message) == Connection(ConnectionType.SERVER).send(BytesMessage(message))


def some_frames(rng):
    client, frames = Connection(ConnectionType.CLIENT), []
    for _ in range(rng.randrange(1, 8)):
        data, kind = rng.randbytes(rng.choice(SIZES)), rng.random()
        if kind < 0.6:
            frames.append(client.send(BytesMessage(data)))
        elif kind < 0.7:
            frames.append(client.send(TextMessage("é" * rng.randrange(99))))
        elif kind < 0.9:
            frames.append(client.send(BytesMessage(data, message_finished=False)))
            # A ping may come between two fragments, and another message may not.
            frames.append(rng.choice([b"", client.send(Ping(b"?")), b"\x82\x81\0\0\0\0a"]))
            frames.append(client.send(BytesMessage(b"end")))
        else:
            frames.append(rng.choice(BROKEN))
    return frames


def heard_from(pieces):
    """Whole messages and control frames, up to the first refusal."""
    server, heard, begun = Connection(ConnectionType.SERVER), [], []
    for plain, piece in pieces:
        if plain:
            heard.append(piece)
            continue
        server.receive_data(piece)
        for event in server.events():
            if isinstance(event, CloseConnection):
                return [*heard, event.code]
            if not isinstance(event, Message):
                heard.append(event)
                continue
            begun.append(event.data)
            if event.message_finished:
                heard.append(("" if isinstance(event, TextMessage) else b"").join(begun))
                begun = []
    return heard


def test_frames_cut_anywhere_are_read_as_wsproto_reads_them():
    rng, plain, refused = random.Random(1), 0, 0
    for _ in range(400):
        frames = some_frames(rng)
        data = b"".join(frames)
        starts = [len(b"".join(frames[:count])) for count in range(len(frames))]
        cuts = sorted(rng.choice(starts) + rng.randrange(16) for _ in range(rng.randrange(4)))
        sorter, spans = FrameSorter(), zip([0, *cuts], [*cuts, None], strict=True)
        pieces = [piece for start, end in spans for piece in sorter.sort(data[start:end])]
        expected = heard_from([(False, data)])
        assert heard_from(pieces) == expected
        plain += sum(is_plain for is_plain, _ in pieces)
        refused += expected[-1] == 1002
    assert plain > 400 and refused > 50


async def test_a_request_that_the_links_socket_takes_only_in_part_arrives_whole(stack, monkeypatch):
    results, original = [], SocketExchange.send_nowait

    def spy(self, data):
        results.append(original(self, data))
        return results[-1]

    monkeypatch.setattr(SocketExchange, "send_nowait", spy)
    relay = await stack.relay()
    async with raw_worker(relay) as worker:
        [link] = relay.core.connections.open
        link._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)
        body = chat_body(stream=True) | {"messages": [{"role": "user", "content": "a" * 100_000}]}
        request = http_request(body)
        client = await RawClient.open(relay, request)
        start = await worker.job()
        await until(lambda: sum(len(piece.data) for piece in worker.all(Piece)) == start.size)
        assert results == [False]
        assert b"".join(piece.data for piece in worker.all(Piece)) == request.split(b"\r\n\r\n")[1]
        client.close()


async def test_a_links_backlog_is_read_in_a_few_passes_of_the_scheduler(stack, monkeypatch):
    """At one message a pass, an overloaded relay starts requests and finishes hardly any."""

    class Passes(trio.abc.Instrument):
        count = 0

        def before_io_wait(self, timeout):
            self.count += 1

    passes, taken = Passes(), []

    def spy(self, message, take=LinkedWorker._take_message):
        taken.append(passes.count)
        take(self, message)

    monkeypatch.setattr(LinkedWorker, "_take_message", spy)
    trio.lowlevel.add_instrument(passes)
    async with raw_worker(await stack.relay()) as worker:
        await trio.testing.wait_all_tasks_blocked()
        taken.clear()
        frame = Connection(ConnectionType.CLIENT).send(BytesMessage(encode([Beat()])))
        await worker.socket._stream.send_all(frame * 64)
        await until(lambda: len(taken) == 64)
        assert len(set(taken)) <= 5
