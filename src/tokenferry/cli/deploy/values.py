"""Values from the command line, held to forms that mean nothing to nginx or systemd.

Each has its own quoting and variables, so a value that would need either is refused, not escaped.
"""

import ipaddress
import os
import re
from typing import Final, NamedTuple, Self

from tokenferry.runtime.addresses import parse_bind
from tokenferry.runtime.settings import UsageError

_PATH: Final = re.compile(r"[\w./+@=,~-]{1,1024}")
_HOST: Final = re.compile(r"(?=.{1,253}\Z)[a-z0-9_][a-z0-9_-]*(\.[a-z0-9_-]+)*")
_SUB_PATH: Final = re.compile(r"(/[\w~-][\w.~-]{0,63}){0,8}", re.ASCII)
_ACCOUNT: Final = re.compile(r"[a-zA-Z_][\w-]{0,30}", re.ASCII)
_SITE: Final = re.compile(r"(?:https://|http://)?([^/:]*)(?::([0-9]{1,5}))?(/.*)?", re.I | re.S)
_LONGEST_SOCKET: Final = 100
_MOST_RELAYS: Final = 256


def path(text: str, flag: str) -> str:
    whole = os.path.abspath(os.path.expanduser(text.strip()))
    if not (text.strip() and _PATH.fullmatch(whole)):
        raise UsageError(f"{flag} must be a path of letters, digits and ./+@=,~-_ only: {whole!r}")
    return whole


def account(text: str, flag: str) -> str:
    if not _ACCOUNT.fullmatch(text := text.strip()):
        raise UsageError(f"{flag} must be the name of a user or group, not {text!r}")
    return text


def within(number: float, least: int, most: int, flag: str) -> None:
    if not least <= number <= most:
        raise UsageError(f"{flag} must be from {least} to {most}, not {number}")


def ip_address(text: str, flag: str) -> str:
    """In brackets if it is IPv6."""
    try:
        address = ipaddress.ip_address(text.strip().strip("[]"))
    except ValueError:
        address = None
    if address is None or "%" in text:  # a zone may be any text
        raise UsageError(f"{flag} must be an IP address, not {text!r}")
    return f"[{address}]" if address.version == 6 else str(address)


def host(text: str, flag: str) -> str:
    try:
        name = text.strip().rstrip(".").encode("idna").decode().lower()
    except UnicodeError:
        name = ""
    if not _HOST.fullmatch(name):
        raise UsageError(f"{flag} must be a host name such as llm.example.com, not {text!r}")
    return name


def sub_path(text: str) -> str:
    """Empty, or with a slash before and none after."""
    tidy = "".join(f"/{part}" for part in text.strip().split("/") if part)
    if not _SUB_PATH.fullmatch(tidy):
        raise UsageError(f"the sub-path must look like /llm, not {text!r}")
    return tidy


def site(text: str) -> tuple[str, int | None, str]:
    """The name, port and sub-path in `--domain`, where people also paste a whole URL."""
    if not (found := _SITE.fullmatch(text.strip())):
        raise UsageError(f"--domain must be a host name such as llm.example.com, not {text!r}")
    return host(found[1], "--domain"), int(found[2]) if found[2] else None, found[3] or ""


class Bind(NamedTuple):
    """Where a relay listens. Without a port, `place` is a unix socket's path."""

    place: str
    port: int | None

    @classmethod
    def read(cls, text: str, flag: str) -> Self:
        text = text.strip()
        if text.lower().startswith(("unix:", "/")):
            socket = path(text if text[0] == "/" else text[5:], flag)
            if len(socket.encode()) > _LONGEST_SOCKET:
                raise UsageError(f"{flag}: a socket's path is at most {_LONGEST_SOCKET} bytes")
            return cls(socket, None)
        wrong = UsageError(f"{flag} must look like 127.0.0.1:1984 or unix:PATH, not {text!r}")
        if not re.fullmatch(r"(?i)(http://)?[\w.:\[\]-]+/*", text):
            raise wrong
        try:
            name, port = parse_bind(text)
        except UsageError:
            raise wrong from None
        within(port, 1, 65535, f"the port in {flag}")
        return cls(ip_address(name, flag) if ":" in name else host(name, flag), port)

    def instances(self, count: int) -> list[str]:
        """What tells each of several relays apart: its port, or its socket's number."""
        within(count, 1, _MOST_RELAYS, "--relays")
        first = self.port or 1
        within(first + count - 1, 1, 65535, "the last relay's port")
        return [str(first + offset) for offset in range(count)]

    def address(self, instance: str | None = None) -> str:
        if self.port:
            return f"{self.place}:{instance or self.port}"
        stem, suffix = os.path.splitext(self.place)
        return f"unix:{stem}-{instance}{suffix}" if instance else f"unix:{self.place}"
