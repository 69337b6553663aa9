"""Chat templates as Hugging Face defines them."""

import json
import re
import secrets
from datetime import datetime
from functools import lru_cache
from typing import Any, Final, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenferry.dialects.wire import present, replayed_arguments
from tokenferry.turn.failure import Failure, Kind, uncarried
from tokenferry.turn.history import arrange, result_text, split_results, text_of
from tokenferry.turn.models import THINKING, TOOLS
from tokenferry.turn.request import Json, Message, Request, Thinking, Tool, ToolCall

#: Marks the assistant's words for training, and means nothing when rendering.
_GENERATION_TAG: Final = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def _refuse(message: object) -> NoReturn:
    raise Failure(Kind.BAD_REQUEST, f"the model's chat template refuses this request: {message}")


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


_JINJA: Final = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
_JINJA.filters["tojson"] = _to_json
_JINJA.globals["raise_exception"] = _refuse
_JINJA.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


@lru_cache(maxsize=16)  # a runner repeats its template in every status
def _compile(source: str) -> jinja2.Template:
    plain = _GENERATION_TAG.sub(lambda m: f"{m[1]}{'endif' if m[2] else 'if true'}{m[3]}", source)
    try:
        return _JINJA.from_string(plain)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template is wrong at line {error.lineno}: {error}") from None


class Template:
    def __init__(self, source: str, bos: str = "", eos: str = "") -> None:
        """Raises `ValueError` if `source` is not Jinja."""
        self._template = _compile(source)
        self._tokens = {"bos_token": bos, "eos_token": eos}
        # Some models put XML between the same tags, which the reader would not understand.
        calls = "tools" in source and "<tool_call>" in source and "<function=" not in source
        able = {TOOLS: calls, THINKING: "<think>" in source}
        self.abilities = frozenset(name for name, has in able.items() if has)

    def render(self, request: Request) -> str:
        """The prompt. If the assistant has the last word, it ends in the middle of that turn."""
        system, turns = arrange(request.messages)
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for turn in turns:
            messages += [_answer(turn)] if turn.role == "assistant" else _questions(turn)
        if not request.prefill:
            return self._render(request, messages, add_generation_prompt=True)

        # Cutting at a mark works with any template, and keeps spaces that it would have trimmed.
        mark = secrets.token_hex(16)
        messages[-1]["content"] += mark
        prompt, found, _ = self._render(request, messages).partition(mark)
        if not found:
            raise uncarried("messages", "the chat template leaves out a closing assistant message")
        return prompt

    def _render(
        self, request: Request, messages: list[Json], *, add_generation_prompt: bool = False
    ) -> str:
        wish = request.thinking
        try:
            return self._template.render(
                messages=messages,
                tools=[_tool(tool) for tool in request.offered_tools()] or None,
                add_generation_prompt=add_generation_prompt,
                **self._tokens,
                **({"enable_thinking": wish.enabled} if wish else {}),
            )
        except Failure:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            _refuse(error)


def _tool(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def _answer(turn: Message) -> Json:
    calls = [
        {
            "id": part.id,
            "type": "function",
            "function": {"name": part.name, "arguments": replayed_arguments(part.arguments)},
        }
        for part in turn.parts
        if isinstance(part, ToolCall)
    ]
    thinking = "".join(part.text for part in turn.parts if isinstance(part, Thinking))
    more = present(reasoning_content=thinking or None, tool_calls=calls or None)
    return {"role": "assistant", "content": text_of(turn.parts), **more}


def _questions(turn: Message) -> list[Json]:
    results, rest = split_results(turn.parts)
    messages: list[Json] = [
        {"role": "tool", "content": result_text(r), "name": r.name, "tool_call_id": r.call_id}
        for r in results
    ]
    if rest or not results:
        messages.append({"role": "user", "content": text_of(rest)})
    return messages
