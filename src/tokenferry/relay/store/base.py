"""What the relay asks of a store."""

from abc import ABC, abstractmethod
from typing import TypeVar

from tokenferry.relay.store.records import Record

R = TypeVar("R", bound=Record)


class StoreError(Exception):
    """The store cannot be read or written just now."""


class Store(ABC):
    @abstractmethod
    async def revision(self) -> int:
        """A number that changes whenever any record does."""

    @abstractmethod
    async def all(self, shape: type[R]) -> list[R]: ...

    @abstractmethod
    async def put(self, record: Record) -> None: ...
