"""Serving one request: from the link to an engine, and its answer back."""
