"""The engine side of Ollama's MLX runner protocol, in its early and its newest version.

A runner only continues text. Chat templates, stop strings, thinking and tool calls are all its
caller's work, and so are done here.
"""

from tokenferry.dialects.mlx.reader import CompletionReader, TokenizeReader
from tokenferry.dialects.mlx.request import prompt_of, write
from tokenferry.dialects.mlx.status import Status, read_status
from tokenferry.dialects.mlx.template import Template
from tokenferry.dialects.mlx.template_files import load_template

__all__ = [
    "CompletionReader",
    "Status",
    "Template",
    "TokenizeReader",
    "load_template",
    "prompt_of",
    "read_status",
    "write",
]
