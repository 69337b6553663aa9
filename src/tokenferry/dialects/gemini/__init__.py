"""Google's Gemini API. The model's name is in the URL, so no `read` here sets it."""

from tokenferry.dialects.dialect import Dialect, EngineSide
from tokenferry.dialects.gemini import embeddings, engine, request
from tokenferry.dialects.gemini.common import error_body, model_entry, model_list
from tokenferry.dialects.gemini.reader import ContentReader, TokenCountReader
from tokenferry.dialects.gemini.writer import ContentWriter, CountWriter

__all__ = ["BATCH_EMBED", "COUNT", "EMBED", "GENERATE", "error_body", "model_entry", "model_list"]

GENERATE = Dialect(
    ContentReader.dialect,
    request.read,
    ContentWriter,
    error_body,
    EngineSide(
        "/models/{model}:streamGenerateContent?alt=sse",
        engine.write,
        engine.adopt,
        ContentReader,
        engine.CONVERSATION,
        engine.takes_file,
    ),
)
COUNT = Dialect(
    TokenCountReader.dialect,
    request.read_count,
    CountWriter,
    error_body,
    EngineSide(
        "/models/{model}:countTokens",
        engine.write_count,
        engine.adopt_count,
        TokenCountReader,
        engine.CONVERSATION,
        engine.takes_file,
    ),
)
EMBED = Dialect("gemini.embed", embeddings.read_one, embeddings.OneWriter, error_body)
BATCH_EMBED = Dialect(
    embeddings.BatchReader.dialect,
    embeddings.read_batch,
    embeddings.BatchWriter,
    error_body,
    EngineSide(
        "/models/{model}:batchEmbedContents",
        embeddings.write,
        embeddings.adopt,
        embeddings.BatchReader,
    ),
)
