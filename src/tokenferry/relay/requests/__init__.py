"""Running requests: the Trio side of `pipeline`, and the sending of replies."""
