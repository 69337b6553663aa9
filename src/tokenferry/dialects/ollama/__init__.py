"""Ollama's native API."""

from tokenferry.dialects.dialect import Dialect, EngineSide
from tokenferry.dialects.ollama import embeddings, engine, request, show
from tokenferry.dialects.ollama.reader import ChatReader, GenerateReader
from tokenferry.dialects.ollama.writer import ChatWriter, GenerateWriter, error_body

CHAT = Dialect(
    ChatReader.dialect,
    request.read_chat,
    ChatWriter,
    error_body,
    EngineSide("/api/chat", engine.write_chat, engine.adopt_chat, ChatReader, ("messages",)),
)
GENERATE = Dialect(
    GenerateReader.dialect,
    request.read_generate,
    GenerateWriter,
    error_body,
    EngineSide("/api/generate", engine.write_generate, engine.adopt_generate, GenerateReader),
)
EMBED = Dialect(
    embeddings.EmbedReader.dialect,
    embeddings.read,
    embeddings.EmbedWriter,
    error_body,
    EngineSide("/api/embed", embeddings.write, embeddings.adopt, embeddings.EmbedReader),
)
SHOW = Dialect(
    show.ShowReader.dialect,
    show.read,
    show.ShowWriter,
    error_body,
    EngineSide("/api/show", show.write, show.adopt, show.ShowReader),
)
#: The older route: one prompt, and a vector that is not normalised.
EMBEDDINGS = Dialect(
    embeddings.OneReader.dialect,
    embeddings.read_one,
    embeddings.OneWriter,
    error_body,
    EngineSide("/api/embeddings", embeddings.write_one, embeddings.adopt, embeddings.OneReader),
)
