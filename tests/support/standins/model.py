"""The model behind every stand-in: a word of the prompt is a token, and so is a `Say`."""

from tests.support.wires.steps import End, Say

_TEXT_FIELDS = ("system", "instructions", "messages", "input", "prompt", "content", "text")
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


def prompt_tokens(value):
    match value:
        case str():
            return len(value.split())
        case list():
            return sum(map(prompt_tokens, value))
        case dict():
            return sum(prompt_tokens(value.get(name)) for name in _TEXT_FIELDS)
    return 0


def limit_of(body):
    """A request's token limit, under whichever name it has."""
    limits = (*map(body.get, _LIMIT_FIELDS), (body.get("options") or {}).get("num_predict"))
    return next((limit for limit in limits if limit is not None), None)


def stops_of(body):
    stops = body.get("stop") or body.get("stop_sequences") or []
    return [stops] if isinstance(stops, str) else stops


def write(received, steps, *, name_stop=None):
    """The steps up to the request's limit or first stop. `name_stop` is a field to tell which."""
    body = received.body
    limit, stops, tokens, written = limit_of(body), stops_of(body), prompt_tokens(body), 0
    if received.dialect == "openai.completions" and "max_tokens" not in body:
        limit = 16  # the default of OpenAI's API, which vLLM and SGLang copy
    for step in steps:
        if isinstance(step, Say):
            if written == limit:
                yield End("length", tokens, written)
                return
            written += 1
            if step.text in stops:
                yield End(
                    "stop", tokens, written, choice={name_stop: step.text} if name_stop else {}
                )
                return
        yield step


def thinking_in_history(body):
    """The index of the first message that has `reasoning_content`, if any has."""
    messages = enumerate(body.get("messages", ()))
    return next((index for index, message in messages if "reasoning_content" in message), None)
