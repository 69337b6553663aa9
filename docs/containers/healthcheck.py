"""The image's health check. A relay must answer /healthz, and a worker must hold a link."""

import os
import socket
import sys
from pathlib import Path

from tokenferry.runtime.addresses import RELAY_PORT, parse_bind, parse_url

ESTABLISHED = "01"


def relay_answers(bind: str) -> bool:
    if bind.startswith("unix:"):
        relay = socket.socket(socket.AF_UNIX)
        relay.connect(bind.removeprefix("unix:"))
    else:
        host, port = parse_bind(bind)
        relay = socket.create_connection(
            ({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
        )
    with relay:
        relay.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        return relay.makefile("rb").readline().startswith(b"HTTP/1.1 200")


def is_connected_to(port: int) -> bool:
    """A worker opens no port to ask it on. But the relay hangs up on one that falls silent."""
    tables = Path("/proc/net").glob("tcp*")
    rows = (line.split() for table in tables for line in table.read_text().splitlines())
    return any(row[2].endswith(f":{port:04X}") and row[3] == ESTABLISHED for row in rows)


if url := os.environ.get("TOKENFERRY_RELAY_URL"):
    if not is_connected_to(parse_url(url, "TOKENFERRY_RELAY_URL", RELAY_PORT).port):
        sys.exit("the worker has no link to the relay")
elif not relay_answers(os.environ["TOKENFERRY_BIND"]):
    sys.exit("the relay is stopping")
