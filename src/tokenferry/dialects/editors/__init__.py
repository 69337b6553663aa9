"""llama.cpp's `/infill`, the tokenizer routes of llama.cpp and vLLM, and Cohere's reranking."""

from tokenferry.dialects.dialect import Dialect, EngineSide
from tokenferry.dialects.editors import cohere, infill, infill_reply, tokens
from tokenferry.dialects.openai.common import error_body

INFILL = Dialect(
    infill_reply.InfillReader.dialect,
    infill.read,
    infill_reply.InfillWriter,
    error_body,
    EngineSide("/infill", infill.write, infill.adopt, infill_reply.InfillReader),
)
TOKENIZE = Dialect(
    tokens.TokensReader.dialect,
    tokens.read_text,
    tokens.TokenizerWriter,
    error_body,
    EngineSide("/tokenize", tokens.write, tokens.adopt, tokens.TokensReader),
)
DETOKENIZE = Dialect(
    tokens.TextReader.dialect,
    tokens.read_ids,
    tokens.TokenizerWriter,
    error_body,
    EngineSide("/detokenize", tokens.write, tokens.adopt, tokens.TextReader),
)
COHERE_RERANK = Dialect("cohere.rerank", cohere.read, cohere.CohereWriter, cohere.error_body)

DIALECTS = (INFILL, TOKENIZE, DETOKENIZE, COHERE_RERANK)
