"""A home line on loopback: `python -m benchmarks.line PORT TARGET_PORT`.

Bytes take their turn on the wire, and arrive half a round trip later. Nothing is lost, and the
kernel's TCP sees only loopback, so there is no slow start.
"""

import asyncio
import sys
import time

import uvloop

ROUND_TRIP = 0.08
DOWN_BITS, UP_BITS = 50e6, 5e6
_SLICE = 8192


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, bits: float) -> None:
    under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def deliver() -> None:
        while (item := await under_way.get())[1]:
            await asyncio.sleep(item[0] - time.monotonic())
            sink.write(item[1])
        sink.close()

    delivering, wire_free = asyncio.create_task(deliver()), 0.0
    while data := await source.read(_SLICE):
        wire_free = max(wire_free, time.monotonic()) + len(data) * 8 / bits
        under_way.put_nowait((wire_free + ROUND_TRIP / 2, data))
    under_way.put_nowait((0, b""))
    await delivering


async def _serve(port: int, target: int) -> None:
    async def join(near_in: asyncio.StreamReader, near_out: asyncio.StreamWriter) -> None:
        far_in, far_out = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(_carry(near_in, far_out, UP_BITS), _carry(far_in, near_out, DOWN_BITS))

    await (await asyncio.start_server(join, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1]), int(sys.argv[2])))
