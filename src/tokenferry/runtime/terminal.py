"""Text from others, made safe to print."""


def printable(text: str, *, keep: str = "") -> str:
    """Replace whatever could steer a terminal, but for the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else "?" for c in text)
