"""Editors' and tokenizers' routes."""

from tokenferry.dialects.dialect import Dialect

DIALECTS: tuple[Dialect, ...] = ()
