"""Checking keys, against a copy in memory so that no request waits for the store."""

import trio

from tokenferry.relay.access.caller import Caller
from tokenferry.relay.settings import RelaySettings
from tokenferry.relay.store.base import Store
from tokenferry.relay.store.records import KEY_PREFIX, Key, Role, digest
from tokenferry.turn.failure import Failure, Kind


class Gate:
    def __init__(self, store: Store, settings: RelaySettings) -> None:
        self._store = store
        self.settings = settings
        self._keys: dict[str, Key] = {}
        self._lent: dict[str, Key] = {}
        self._revision = -1
        self._refreshed = -float("inf")
        self._refreshing = trio.Lock()

    async def refresh(self) -> None:
        asked = trio.current_time()
        async with self._refreshing:
            if self._refreshed > asked:
                return
            self._refreshed = trio.current_time()
            if (revision := await self._store.revision()) != self._revision:
                self._keys = {key.digest: key for key in await self._store.all(Key)} | self._lent
                self._revision = revision

    def lend(self, key: Key) -> None:
        """Honour a key until this process ends, without storing it."""
        self._lent[key.digest] = self._keys[key.digest] = key

    async def admit(self, secrets: list[str], role: Role, address: str) -> Caller:
        """`secrets` are all that was sent as a key: an SDK may add a dummy beside the real one."""
        secret = next((each for each in secrets if each.lower().startswith(KEY_PREFIX)), None)
        if secret is None:
            if self.settings.open and role != "admin":
                return Caller(address, address)  # SDKs insist on sending some key
            problem = "this is not a tokenferry key" if secrets else "no key was sent"
            advice = (
                f"the relay's operator can make one with `tokenferry key add NAME --role {role}`"
            )
            raise Failure(Kind.UNAUTHENTICATED, f"{problem}; {advice}")
        if digest(secret) not in self._keys:  # it may have been made a moment ago
            await self.refresh()
        if (key := self._keys.get(digest(secret))) is None:
            raise Failure(Kind.UNAUTHENTICATED, "this key is not known to the relay")
        if key.role != role:
            raise Failure(Kind.FORBIDDEN, f"this needs a key of role {role}, not {key.role}")
        return Caller(key.id, address, key)
