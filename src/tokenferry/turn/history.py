"""Conversations put into the shape that every chat template accepts."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from tokenferry.turn.request import (
    Content,
    File,
    Image,
    Message,
    Part,
    Role,
    Text,
    ToolCall,
    ToolResult,
)


def text_of(parts: Iterable[Part]) -> str:
    return "\n\n".join(part.text for part in parts if isinstance(part, Text) and part.text)


def result_text(result: ToolResult) -> str:
    """A result for an API whose tool messages hold text alone, and no error flag."""
    text = text_of(result.parts)
    if not text and any(isinstance(part, Image) for part in result.parts):
        text = "The image follows."
    elif not text and any(isinstance(part, File) for part in result.parts):
        text = "The file follows."
    return f"Error: {text}" if result.is_error and not text.lower().startswith("error") else text


def split_results(parts: Sequence[Part]) -> tuple[list[ToolResult], list[Content]]:
    """A user turn's results, and what must follow: their attachments, then the user's own words."""
    results = [part for part in parts if isinstance(part, ToolResult)]
    rest: list[Content] = [p for r in results for p in r.parts if not isinstance(p, Text)]
    return results, rest + [part for part in parts if isinstance(part, Content)]


def arrange(messages: Sequence[Message], late_system: Role = "user") -> tuple[str, list[Message]]:
    """Return the system text, and turns that alternate between user and assistant.

    System text that comes after the assistant first spoke stays where it is, in the role
    `late_system`: moved to the top, it would void the engine's prefix cache. A turn's tool results
    come first, in the order of their calls, which is all that some APIs go by.
    """
    system: list[Part] = []
    turns: list[Message] = []
    answered = False
    for message in messages:
        answered |= message.role == "assistant"
        role = late_system if message.role == "system" else message.role
        if message.role == "system" and not answered:
            system += message.parts
        elif turns and turns[-1].role == role:
            turns[-1].parts += message.parts
        else:
            turns.append(Message(role, list(message.parts)))

    calls: dict[str, tuple[int, str]] = {}
    for turn in turns:
        results = []
        for position, part in enumerate(turn.parts):
            if isinstance(part, ToolCall):
                calls[part.id] = position, part.name
            elif isinstance(part, ToolResult):
                order, name = calls.get(part.call_id, (0, ""))
                part.name = part.name or name
                results.append((order, position, part))
        if results:
            rest = [part for part in turn.parts if not isinstance(part, ToolResult)]
            turn.parts = [*(result for _, _, result in sorted(results)), *rest]
    if attached := [part for part in system if isinstance(part, Image | File)]:
        if not turns or turns[0].role != "user":
            turns.insert(0, Message("user", []))
        turns[0].parts += attached
    return text_of(system), turns


def pair_results(messages: Sequence[Message]) -> None:
    """Give calls and results the ids that Ollama and Gemini let clients leave out.

    A result goes to the call with its id, else the first unanswered one with its name, else the
    first unanswered one. Ids are made up the same way each time, for the prefix cache's sake, and
    are nine letters and digits long, as Mistral's templates demand.
    """
    made = 0
    calls: list[ToolCall] = []
    results: list[ToolResult] = []

    def make_id() -> str:
        nonlocal made
        made += 1
        return f"call{made:05d}"

    def settle() -> None:
        waiting = {call.id: call for call in calls}
        for result in results:
            waiting.pop(result.call_id, None)
        by_name: defaultdict[str, deque[str]] = defaultdict(deque)
        for call in waiting.values():
            by_name[call.name].append(call.id)
        for result in results:
            if not result.call_id and by_name[result.name]:
                result.call_id = waiting.pop(by_name[result.name].popleft()).id
        unanswered = iter(waiting)
        for result in results:
            result.call_id = result.call_id or next(unanswered, "") or make_id()
        calls.clear()
        results.clear()

    for message in messages:
        if message.role == "assistant" and results:
            settle()
        elif message.role == "user" and not results and not _has_result(message):
            calls.clear()  # the user spoke instead, so these calls stay unanswered
        for part in message.parts:
            if isinstance(part, ToolCall):
                part.id = part.id or make_id()
                calls.append(part)
            elif isinstance(part, ToolResult):
                results.append(part)
    settle()


def _has_result(message: Message) -> bool:
    return any(isinstance(part, ToolResult) for part in message.parts)


def fuse(parts: Iterable[Part]) -> list[Part]:
    """Join neighbouring texts, for APIs that cut one answer into many parts."""
    fused: list[Part] = []
    run: list[str] = []
    for part in (*parts, None):
        if isinstance(part, Text):
            run.append(part.text)
            continue
        if run:
            fused.append(Text("".join(run)))
            run.clear()
        if part is not None:
            fused.append(part)
    return fused
