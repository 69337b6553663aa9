"""A file per kind of engine: how to recognise it, what it offers, and its quirks."""
