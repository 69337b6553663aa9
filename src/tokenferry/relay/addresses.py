"""The address that a caller is counted under."""

import functools
import ipaddress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from tokenferry.runtime.settings import UsageError


@functools.lru_cache(8)
def parse_networks(proxies: tuple[str, ...]) -> list[IPv4Network | IPv6Network]:
    names = [name.lower() for name in proxies if name.lower() != "unix"]
    if "localhost" in names:
        names = [*(name for name in names if name != "localhost"), "127.0.0.1", "::1"]
    try:
        return [ipaddress.ip_network(name, strict=False) for name in names]
    except ValueError as error:
        raise UsageError(f"`trusted_proxies`: {error}") from None


@functools.lru_cache(4096)
def _parse(text: str) -> IPv4Address | IPv6Address | None:
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:  # some proxies add the port
        text = text.partition(":")[0]
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


@functools.lru_cache(4096)
def _name(address: IPv4Address | IPv6Address) -> str:
    # One household or server has a whole /64.
    return str(address if address.version == 4 else IPv6Network((address, 64), strict=False))


def address_of(peer: str | None, forwarded: list[str], proxies: tuple[str, ...]) -> str:
    """Walk X-Forwarded-For back from the peer, for as long as each hop is a trusted proxy."""
    address = _parse(peer) if peer else None
    for hop in reversed(",".join(forwarded).split(",")[-16:] if proxies else ()):
        if address is None:
            trusted = "unix" in map(str.lower, proxies)
        else:
            trusted = any(address in network for network in parse_networks(proxies))
        if not trusted or (earlier := _parse(hop.strip()[:64])) is None:
            break
        address = earlier
    return _name(address) if address else "unix"
