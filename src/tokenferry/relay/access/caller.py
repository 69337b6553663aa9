"""Whoever is at the other end of a request or a link."""

from msgspec import Struct

from tokenferry.relay.store.records import Key


class Caller(Struct):
    #: What fairness and limits go by: the key, else the address.
    id: str
    address: str
    key: Key | None = None
    priority: float = 0
