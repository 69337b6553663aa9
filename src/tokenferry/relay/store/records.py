"""The things that are stored. Each is JSON, so a new field needs a default and no migration."""

import hashlib
import secrets
import time
from typing import ClassVar, Final, Literal

from msgspec import Struct

from tokenferry.turn.models import Name

Role = Literal["client", "worker", "admin"]
KEY_PREFIX: Final = "tfk_"


class Record(Struct, omit_defaults=True):
    kind: ClassVar[str]
    id: str


def digest(secret: str) -> str:
    """A secret is 192 random bits, so a fast hash is as safe as a slow one."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Key(Record):
    kind = "key"
    name: Name
    role: Role
    digest: str
    created: float

    @classmethod
    def make(cls, name: str, role: Role) -> tuple["Key", str]:
        """Return the key and its secret, which is not kept."""
        secret = KEY_PREFIX + secrets.token_hex(24)
        return cls(secrets.token_hex(6), name, role, digest(secret), time.time()), secret
