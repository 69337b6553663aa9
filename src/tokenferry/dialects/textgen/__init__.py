"""text-generation-webui's classic API, as of July 2023. Only clients speak it."""

from tokenferry.dialects.dialect import Dialect
from tokenferry.dialects.textgen import request
from tokenferry.dialects.textgen.catalog import model_reply
from tokenferry.dialects.textgen.writer import ChatWriter, CountWriter, GenerateWriter, error_body

__all__ = ["CHAT", "COUNT", "GENERATE", "error_body", "model_reply"]

GENERATE = Dialect("textgen.generate", request.read_generate, GenerateWriter, error_body)
CHAT = Dialect("textgen.chat", request.read_chat, ChatWriter, error_body)
COUNT = Dialect("textgen.count", request.read_count, CountWriter, error_body)
