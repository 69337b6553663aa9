"""One public address for LLMs that run on machines nobody can reach."""

__version__ = "0.1.0"
