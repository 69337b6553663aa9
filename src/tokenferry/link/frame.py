"""What every frame has in common. `frames.py` lists them all."""

from msgspec import Struct


class Frame(Struct, array_like=True, omit_defaults=True):
    """An array that starts with its tag."""
