"""Anthropic's Messages API and its token count."""

from tokenferry.dialects.anthropic import engine, request
from tokenferry.dialects.anthropic.common import error_body, model_entry, model_list
from tokenferry.dialects.anthropic.reader import MessageReader, TokenCountReader
from tokenferry.dialects.anthropic.writer import CountWriter, MessageWriter
from tokenferry.dialects.dialect import Dialect, EngineSide
from tokenferry.dialects.wire import is_pdf

__all__ = ["COUNT", "MESSAGES", "error_body", "model_entry", "model_list"]

MESSAGES = Dialect(
    MessageReader.dialect,
    request.read,
    MessageWriter,
    error_body,
    EngineSide(
        "/messages", engine.write, engine.adopt, MessageReader, ("system", "messages"), is_pdf
    ),
)
COUNT = Dialect(
    TokenCountReader.dialect,
    request.read_count,
    CountWriter,
    error_body,
    EngineSide(
        "/messages/count_tokens",
        engine.write_count,
        engine.adopt_count,
        TokenCountReader,
        ("system", "messages"),
        is_pdf,
    ),
)
