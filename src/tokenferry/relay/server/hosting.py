"""Starting hypercorn with our guards, from our own command or from hypercorn's."""

import logging
from collections.abc import Awaitable, Callable
from typing import Final

import hypercorn.trio.run
import trio
from hypercorn.config import Config, Sockets
from hypercorn.typing import AppWrapper

from tokenferry.link.frames import MAX_MESSAGE
from tokenferry.relay.server import connection
from tokenferry.relay.server.connection import Connections

_worker_serve: Final = hypercorn.trio.run.worker_serve
#: Above the 60 s for which nginx keeps an upstream connection, so that nginx closes first.
IDLE_SECONDS: Final = 75.0
_BACKLOG: Final = 4096


def _harden(config: Config) -> None:
    """These hold whatever hypercorn's own config says, since other values break streams."""
    config.backlog = max(config.backlog, _BACKLOG)
    config.keep_alive_max_requests = 2**31
    config.read_timeout = None  # a client is silent for as long as its answer takes
    config.websocket_max_message_size = MAX_MESSAGE
    config.websocket_ping_interval = None
    config.h11_max_incomplete_size = 2**16
    config.include_server_header = False
    config.accesslog = None  # a URL may hold a key, and the relay logs each request itself
    config.graceful_timeout = 1.0  # the relay has drained by then
    if config.keep_alive_timeout == Config.keep_alive_timeout:
        config.keep_alive_timeout = IDLE_SECONDS


async def host(
    app: AppWrapper,
    config: Config,
    sockets: Sockets,
    connections: Connections,
    until: Callable[[], Awaitable[None]],
    task_status: trio.TaskStatus[list[str]] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until `until` returns, and report the URLs served through `task_status`."""
    connection.install()
    _harden(config)
    config.connections = connections  # type: ignore[attr-defined]
    for listener in (*sockets.insecure_sockets, *sockets.secure_sockets):
        listener.listen(config.backlog)
    try:
        await _worker_serve(
            app, config, sockets=sockets, shutdown_trigger=until, task_status=task_status
        )
    finally:
        connections.abort_all()


def quiet_config(bind: str) -> Config:
    config = Config()
    config.bind = [bind]
    config.errorlog = logging.getLogger("tokenferry.hypercorn")
    config.umask = 0o007  # of a unix socket: its group, which is the proxy's, may connect
    return config
