"""Everything that knows the insides of hypercorn and Quart-Trio, which is why both are pinned."""
