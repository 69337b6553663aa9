"""OpenAI's chat completions, text completions and embeddings, and the rerank route beside them."""

from tokenferry.dialects.dialect import Dialect, EngineSide
from tokenferry.dialects.openai import (
    chat_engine,
    chat_request,
    completion_request,
    embeddings,
    rerank,
)
from tokenferry.dialects.openai.common import error_body
from tokenferry.dialects.openai.reader import ChatReader, CompletionReader
from tokenferry.dialects.openai.writer import ChatWriter, CompletionWriter

CHAT = Dialect(
    ChatReader.dialect,
    chat_request.read,
    ChatWriter,
    error_body,
    EngineSide(
        "/chat/completions",
        chat_engine.write,
        chat_engine.adopt,
        ChatReader,
        ("messages",),
        chat_engine.takes_file,
    ),
)
COMPLETIONS = Dialect(
    CompletionReader.dialect,
    completion_request.read,
    CompletionWriter,
    error_body,
    EngineSide(
        "/completions", completion_request.write, completion_request.adopt, CompletionReader
    ),
)
EMBEDDINGS = Dialect(
    embeddings.EmbeddingReader.dialect,
    embeddings.read,
    embeddings.EmbeddingWriter,
    error_body,
    EngineSide("/embeddings", embeddings.write, embeddings.adopt, embeddings.EmbeddingReader),
)
RERANK = Dialect(
    rerank.RerankReader.dialect,
    rerank.read,
    rerank.RerankWriter,
    error_body,
    EngineSide("/rerank", rerank.write, rerank.adopt, rerank.RerankReader),
)
