"""Making and changing keys and invites, for the commands and the admin API alike."""

import contextlib
import difflib
import re
import time
from datetime import UTC, datetime
from typing import Final

import msgspec
from msgspec import Struct

from tokenferry.dialects.wire import shaped
from tokenferry.relay.store import records
from tokenferry.relay.store.base import Store
from tokenferry.relay.store.records import Invite, Key, Redemption, Role, Terms, digest, new_id
from tokenferry.turn.failure import Failure, Kind, invalid
from tokenferry.turn.models import Name
from tokenferry.turn.request import Json

_OWN_FIELDS: Final = ("name", "owner", "expires", "trusted")
_SPANS: Final = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_LAST_TIME: Final = 253402300799  # the year 9999
_MOST_USES: Final = 1000
_MAX_VOLUNTEER_NAME: Final = 40


def parse_time(value: object) -> float | None:
    """A span from now such as `30d`, an ISO date or time (UTC unless it says), or Unix time."""
    text = "never" if value is None else str(value).strip().lower()
    moment = -1.0
    if text in ("never", "none"):
        return None
    if span := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text):
        moment = time.time() + float(span[1]) * _SPANS[span[2]]
    elif isinstance(value, int | float) and not isinstance(value, bool):
        moment = value
    else:
        with contextlib.suppress(ValueError, OverflowError):
            when = datetime.fromisoformat(text.upper())
            moment = when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    if not 0 < moment <= _LAST_TIME:
        raise invalid("expires", "should be like 30d, 12h, 2030-01-31 or never")
    return moment


def _split(changes: Json, own: tuple[str, ...]) -> tuple[Json, Json]:
    """The changes to a record's own fields, and to its terms."""
    known = (*own, *Terms.__struct_fields__)
    for name in changes.keys() - set(known):
        nearest = difflib.get_close_matches(name[:64].lower(), known, 1, 0)[0]
        raise invalid(name[:64], f"cannot be set. Did you mean `{nearest}`?")
    terms = {name: value for name, value in changes.items() if name not in own}
    return {name: changes[name] for name in own if name in changes}, terms


def _changed(key: Key, changes: Json) -> Key:
    own, terms = _split(changes, _OWN_FIELDS)
    if "expires" in own:
        own["expires"] = parse_time(own["expires"])
    if terms and key.role != "client":
        raise invalid(next(iter(terms)), "applies only to client keys")
    merged = shaped(msgspec.to_builtins(key.terms) | terms, Terms)
    return shaped(msgspec.to_builtins(key) | own | {"terms": msgspec.to_builtins(merged)}, Key)


def describe(key: Key) -> Json:
    """All about a key but its hash."""
    fields: Json = msgspec.to_builtins(key)
    del fields["digest"]
    terms = fields.pop("terms")
    return {**fields, **terms}


class _NewKey(Struct):
    name: Name
    role: Role = "client"


async def add_key(store: Store, fields: Json) -> tuple[Key, str]:
    wanted = shaped(fields, _NewKey)
    key, secret = Key.make(wanted.name, wanted.role)
    key = _changed(key, {name: value for name, value in fields.items() if name != "role"})
    await store.put(key)
    return key, secret


async def list_keys(store: Store) -> list[Key]:
    return sorted(await store.all(Key), key=lambda key: key.created)


async def _find(store: Store, name: str) -> Key:
    """By its id, its secret, or its name if only one live key has that."""
    keys, name = await list_keys(store), name.strip().lower()
    found = [key for key in keys if key.id == name or key.digest == digest(name)]
    named = [key for key in keys if key.name.lower() == name]
    found = found or [key for key in named if not key.revoked] or named[-1:]
    if not found:
        raise Failure(Kind.NOT_FOUND, "no key has that name or id")
    if len(found) > 1:
        ids = ", ".join(key.id for key in found)
        raise Failure(Kind.CONFLICT, f"several keys have that name; use one of their ids: {ids}")
    return found[0]


async def change_key(store: Store, name: str, changes: Json) -> Key:
    while True:  # so that a change made at the same moment, a revocation above all, is not undone
        old = await _find(store, name)
        if await store.swap(old, new := _changed(old, changes)):
            return new


async def revoke_key(store: Store, name: str) -> Key:
    key = msgspec.structs.replace(await _find(store, name), revoked=True)
    await store.put(key)
    return key


async def add_invite(store: Store, fields: Json) -> tuple[Invite, str]:
    own, terms = _split(fields, ("uses", "expires"))
    uses = shaped(own.get("uses", 1), int, "uses")
    if not 1 <= uses <= _MOST_USES:
        raise invalid("uses", f"must be between 1 and {_MOST_USES}")
    secret = records.new_secret(records.INVITE_PREFIX)
    invite = Invite(
        id=new_id(),
        digest=digest(secret),
        created=time.time(),
        expires=parse_time(own.get("expires", "7d")) or _LAST_TIME,
        uses=uses,
        terms=shaped(terms, Terms),
    )
    await store.put(invite)
    return invite, secret


async def list_invites(store: Store) -> list[Json]:
    used = [redemption.id.partition("-")[0] for redemption in await store.all(Redemption)]
    return [
        {"id": i.id, "expires": i.expires, "uses": i.uses, "used": used.count(i.id)}
        for i in sorted(await store.all(Invite), key=lambda invite: invite.created)
    ]


async def redeem(store: Store, secret: str, name: str) -> Json | None:
    """Make a volunteer's two keys. None if the invite is unknown, expired or used up."""
    name = shaped(name.strip(), Name, "name")
    if len(name) > _MAX_VOLUNTEER_NAME:
        raise invalid("name", f"is longer than {_MAX_VOLUNTEER_NAME} characters")
    invite = next((i for i in await store.all(Invite) if i.digest == digest(secret)), None)
    if invite is None or invite.expires <= time.time():
        return None
    # The suffix keeps a volunteer from taking another's name, and with it their credit.
    owner = f"{name} #{new_id()[:6]}"
    taken = {redemption.id for redemption in await store.all(Redemption)}
    for id in (f"{invite.id}-{use}" for use in range(invite.uses)):
        if id not in taken and await store.swap(None, Redemption(id=id, owner=owner)):
            break
    else:
        return None
    made: Json = {"owner": owner}
    for role in ("worker", "client"):
        key, made[f"{role}_key"] = Key.make(f"{owner} {role}", role)
        key.owner, key.trusted = owner, False
        key.terms = invite.terms if role == "client" else key.terms
        await store.put(key)
    return made
