"""The GPU of an Apple chip, from macOS's registry of devices."""

import re
import subprocess
import sys

import psutil

from tokenferry.worker.gpus.card import Card


def cards() -> list[Card]:
    if sys.platform != "darwin":
        return []
    command = ["/usr/sbin/ioreg", "-r", "-d", "1", "-w", "0", "-c", "IOAccelerator"]
    listing = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=4)
    return parse(listing.stdout.decode(errors="replace"), psutil.virtual_memory().total)


def parse(listing: str, memory: int) -> list[Card]:
    """`memory` is the machine's, which the GPU shares. An Intel Mac's GPUs are left out."""
    if "AGXAccelerator" not in listing:
        return []

    def number(key: str) -> int | None:
        found = re.search(rf'"{key}"=(\d{{1,20}})', listing)
        return int(found[1]) if found else None

    model = re.search(r'"model" = <?"([^"]+)"', listing)
    used, load = number("In use system memory"), number("Device Utilization %")
    return [Card("Apple", "0", model[1] if model else None, memory, used, load)]
