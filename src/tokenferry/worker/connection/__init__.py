"""Reaching the relay, and the worker's end of the link."""
