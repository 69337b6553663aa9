"""`tokenferry key`."""

import msgspec
import trio
from cyclopts import App

from tokenferry.cli.options import with_settings
from tokenferry.relay.settings import RelaySettings, StoreSettings
from tokenferry.relay.store.records import Key, Role
from tokenferry.relay.store.sqlite import open_sqlite
from tokenferry.runtime.settings import UsageError
from tokenferry.turn.models import Name

keys = App(name="key", help="Manage the relay's keys.")


@keys.command
@with_settings(RelaySettings, flags_of=StoreSettings)
def add(settings: RelaySettings, name: str, *, role: Role = "client") -> None:
    """Make a key and print its secret, which is shown this once.

    Parameters
    ----------
    name
        What to call the key.
    role
        A client key calls models, a worker key joins a worker, and an admin key manages the relay.
    """
    try:
        key, secret = Key.make(msgspec.convert(name, Name), role)
    except msgspec.ValidationError:
        raise UsageError("a key's name is 1 to 256 printable characters") from None

    async def store_it() -> None:
        async with open_sqlite(settings.data) as store:
            await store.put(key)

    trio.run(store_it)
    print(secret)
