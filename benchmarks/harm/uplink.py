"""A slow uplink to a relay: `python -m benchmarks.harm.uplink RELAY_PORT BITS_PER_SECOND`."""

import sys

import trio

from tests.support.shaping import Proxy, Shape


async def main(target: int, rate: float) -> None:
    async with trio.open_nursery() as nursery:
        proxy = Proxy(target, up=Shape(bits_per_second=rate))
        print(await nursery.start(proxy.serve), flush=True)


if __name__ == "__main__":
    trio.run(main, int(sys.argv[1]), float(sys.argv[2]))
