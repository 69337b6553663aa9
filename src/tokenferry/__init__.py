"""One public address for LLMs that run on machines nobody can reach."""

from tokenferry import aliases  # noqa: F401  (importing it puts the old paths in force)

__version__ = "0.1.0"
