"""Watching and calling engines, with a file per kind: how to recognise it, and its quirks."""
