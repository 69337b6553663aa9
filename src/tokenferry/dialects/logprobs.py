"""Log probabilities, put into the shape that a client's dialect has for them.

The common form is a list of `{token, logprob, bytes, top_logprobs}`, which OpenAI's chat, Responses
and Ollama all use.
"""

from tokenferry.dialects.wire import objects
from tokenferry.turn.request import Json


def for_client(dialect: str, tokens: list[Json]) -> Json:
    """The fields of an `Extra` that the dialect's writer turns into its own reply."""
    match dialect:
        case "openai.chat":
            return {"choice": {"logprobs": {"content": list(map(_complete, tokens))}}}
        case "openai.responses":
            return {"logprobs": list(map(_complete, tokens))}
        case "openai.completions":
            return {"choice": {"logprobs": _columns(tokens)}}
        case "gemini.generate":
            chosen = list(map(_candidate, tokens))
            top = [{"candidates": list(map(_candidate, _others(each)))} for each in tokens]
            result = {"chosenCandidates": chosen, "topCandidates": top}
            return {"candidate": {"logprobsResult": result}}
    return {"logprobs": tokens}


def from_columns(columns: Json) -> list[Json]:
    """From the older shape, of text completions."""
    tokens, values, tops = (columns.get(n) for n in ("tokens", "token_logprobs", "top_logprobs"))
    if not (isinstance(tokens, list) and isinstance(values, list)):
        return []
    tops = tops if isinstance(tops, list) and len(tops) == len(tokens) else [None] * len(tokens)
    return [
        {"token": token, "logprob": value, "top_logprobs": _rows(top)}
        for token, value, top in zip(tokens, values, tops, strict=False)
    ]


def from_candidates(result: Json) -> list[Json]:
    """From Gemini's shape. Its JSON leaves out a log probability of zero."""

    def row(each: Json) -> Json:
        return {"token": each.get("token", ""), "logprob": each.get("logProbability", 0.0)}

    tops = iter(objects(result.get("topCandidates")))
    return [
        row(each) | {"top_logprobs": list(map(row, objects(next(tops, {}).get("candidates"))))}
        for each in objects(result.get("chosenCandidates"))
    ]


def _rows(top: object) -> list[Json]:
    return [{"token": k, "logprob": v} for k, v in top.items()] if isinstance(top, dict) else []


def _others(token: Json) -> list[Json]:
    return objects(token.get("top_logprobs"))


def _with_bytes(token: Json) -> Json:
    return token if "bytes" in token else token | {"bytes": list(str(token.get("token")).encode())}


def _complete(token: Json) -> Json:
    """OpenAI's types require the fields that others leave out when they are empty."""
    return _with_bytes(token) | {"top_logprobs": list(map(_with_bytes, _others(token)))}


def _columns(tokens: list[Json]) -> Json:
    return {
        "tokens": [each.get("token") for each in tokens],
        "token_logprobs": [each.get("logprob") for each in tokens],
        "top_logprobs": [
            {str(other.get("token")): other.get("logprob") for other in _others(each)}
            for each in tokens
        ],
    }


def _candidate(token: Json) -> Json:
    return {"token": token.get("token"), "logProbability": token.get("logprob")}
