"""The two versions spell one key as `eval_count` and as `EvalCount`."""

from typing import TypeVar

import msgspec

T = TypeVar("T")


def decode_folded(payload: bytes, shape: type[T]) -> T:
    """Decode an object into a struct that was declared with `rename=fold`."""
    fields = msgspec.json.decode(payload, type=dict[str, object])
    return msgspec.convert({fold(k): v for k, v in fields.items() if v is not None}, shape)


def fold(key: str) -> str:
    return key.lower().replace("_", "")
