"""One public address for LLMs that run on machines nobody can reach."""

from tokenferry import aliases

__version__ = "0.1.0"
aliases.install()
