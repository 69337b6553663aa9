"""The only ways in which an answer through the relay may differ from the engine's own.

A rule never skips a comparison. It says what the right answer is instead: the engine's answer to
another request, another value for a field, or a refusal. The rules run in the table's order.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tests.parity.cases.kit import HUGE, OMIT, PIXEL, TOO_LONG
from tests.parity.comparing import brief, fields
from tests.parity.engines import CONTEXT
from tests.parity.trial import Trial

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MESSAGES = "/v1/messages"


def _holds(trial: Trial, words: str) -> bool:
    return words in str(trial.sent)


def _ollamas_v1(trial: Trial) -> bool:
    return trial.engine == "ollama" and trial.path in (CHAT, TEXT, RESPONSES, MESSAGES)


def guards(trial: Trial) -> None:
    if trial.engine == "ollama" and _holds(trial, PIXEL):
        trial.refusal = "does not support images"
    if _ollamas_v1(trial) and _holds(trial, TOO_LONG):
        trial.refusal = "prompt is too long"


def host(trial: Trial) -> None:
    options = trial.sent.get("options", {})
    for name in {"id_slot", "num_gpu"} & {*trial.sent, *options}:
        kept = {key: value for key, value in options.items() if key != name}
        trial.ask_instead(**{name: OMIT, "options": kept or OMIT})
        named = any(each.endswith(name) for each in trial.relayed.dropped)
        trial.require(named, f"X-Tokenferry-Dropped does not name {name}")
    if trial.path == "/api/show":
        trial.require("/blobs/" not in str(trial.relayed.body), "a path on the host is shown")
        for each in (trial.expected, trial.got):  # its FROM line holds the path
            each.pop("modelfile", None)
            each.pop("details.parent_model", None)
            # Ollama lists them in any order.
            each["parameters"] = "\n".join(sorted((each.get("parameters") or "").split("\n")))
        for path, trained in trial.expected.items():
            if path.endswith(".context_length"):
                trial.expected[path] = min(trained, CONTEXT)


def developer(trial: Trial) -> None:
    key = "input" if trial.path == RESPONSES else "messages"
    if _holds(trial, "'role': 'developer'"):
        turns = [
            turn | {"role": "system"} if turn.get("role") == "developer" else turn
            for turn in trial.asked[key]
        ]
        trial.ask_instead(**{key: turns})


def honoured(trial: Trial) -> None:
    if not _ollamas_v1(trial):
        return
    if limit := trial.sent.get("max_completion_tokens"):
        trial.ask_instead(max_tokens=limit)
    if trial.sent.get("response_format", {"type": "text"}) not in (None, {"type": "text"}):
        trial.ask_instead(reasoning_effort="none")  # or a format waits for a thought to end
    if trial.sent.get("text") == {"format": {"type": "json_object"}}:
        any_object = {"type": "json_schema", "name": "any", "schema": {"type": "object"}}
        trial.ask_instead(text={"format": any_object})
        kept = {key: each for key, each in trial.expected.items() if not key.startswith("text.")}
        trial.expected = kept | {"text.format.type": "json_object"}
    choice = trial.sent.get("tool_choice", "auto")
    if choice == "none":
        trial.ask_instead(tools=OMIT, tool_choice=OMIT)
    elif choice != "auto":
        # The call is forced through a schema, so the prompt and the counts are not Ollama's own.
        # The tool's name, its arguments and the ending must still be those of an unforced call.
        for path in filter(re.compile(r"usage\.\w+_tokens").fullmatch, trial.expected):
            if trial.got.get(path):
                trial.expected[path] = trial.got[path]
    if trial.sent.get("max_tokens") == 0 and trial.path == CHAT:
        _nothing_is_written(
            trial, "delta.content" if trial.sent.get("stream") else "message.content"
        )


def _nothing_is_written(trial: Trial, text: str) -> None:
    trial.expected |= {
        f"choices.0.{text}": "",
        "choices.0.finish_reason": "length",
        "usage.completion_tokens": 0,
        "usage.total_tokens": trial.expected.get("usage.prompt_tokens"),
    }


def fitted(trial: Trial) -> None:
    for name in ("max_tokens", "max_output_tokens"):
        if trial.sent.get(name) == HUGE and trial.direct.refused:
            trial.ask_instead(**{name: CONTEXT // 4})
            if trial.expected.get(name) and 0 < (trial.got.get(name) or 0) <= HUGE:
                trial.expected[name] = trial.got[name]  # a response repeats its limit


def refusal(trial: Trial) -> None:
    if trial.refusal is None and trial.direct.refused:
        said = f"{trial.direct.status} {brief(trial.direct.body, 200)}"
        if not trial.relayed.refused:
            dropped = dict.fromkeys(trial.relayed.dropped, OMIT)
            trial.ask_instead(**dropped | (trial.case.plainly or {}))
        if trial.direct.refused:
            trial.refusal = "."
            trial.require(trial.relayed.refused, f"the engine refused: {said}")
    if trial.refusal is None:
        return
    ours, shown = trial.relayed, f"{trial.relayed.status} {brief(trial.relayed.body, 300)}"
    # A Responses stream tells of a long prompt in `response.failed`, which Codex looks for.
    failed = trial.got.get("last_event") == "response.failed" and _holds(trial, TOO_LONG)
    message = trial.got.get("error" if trial.path.startswith("/api/") else "error.message")
    trial.require(
        (ours.status in (400, 413, 422) or failed)
        and (trial.path != MESSAGES or trial.got.get("type") == "error")
        and re.search(trial.refusal, message or ""),
        f"expected a 400 that matches {trial.refusal!r}, got {shown}",
    )


def raw_text(trial: Trial) -> None:
    if (
        (trial.engine, trial.path) != ("ollama", TEXT)
        or trial.refusal
        or not trial.sent.get("prompt")
    ):
        return
    body = trial.asked
    same = ("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty")
    options = {name: body[name] for name in same if name in body}
    options["num_predict"] = body.get("max_tokens", -1)
    raw = {"model": body["model"], "prompt": body["prompt"], "raw": True, "stream": False}
    raw |= {"logprobs": bool(body.get("logprobs")), "top_logprobs": body.get("logprobs") or 0}
    if body.get("max_tokens") == 0:  # which Ollama takes for no limit
        options["num_predict"] = 1
    own = trial.site.direct("/api/generate", raw | {"options": options}).body
    read, written = own.get("prompt_eval_count", 0), own.get("eval_count", 0)
    choice = {"text": own["response"], "finish_reason": own["done_reason"]}
    choice["logprobs"] = {"content": own.get("logprobs")}
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    kept = {path: value for path, value in trial.expected.items() if ".logprobs" not in path}
    trial.expected = kept | fields({"choices": [choice], "usage": usage})
    if body.get("max_tokens") == 0:
        _nothing_is_written(trial, "text")


def incomplete(trial: Trial) -> None:
    if trial.path != RESPONSES or trial.refusal or trial.expected.get("status") != "completed":
        return
    if trial.expected.get("usage.output_tokens") == trial.sent.get("max_output_tokens"):
        last = max(re.findall(r"\boutput\.(\d+)\.", " ".join(trial.expected)), key=int, default=0)
        trial.expected |= {
            "status": "incomplete",
            "incomplete_details.reason": "max_output_tokens",
            f"output.{last}.status": "incomplete",
            "completed_at": None,
        }
        if "last_event" in trial.expected:
            trial.expected["last_event"] = "response.incomplete"


def prefill(trial: Trial) -> None:
    if trial.engine != "llamacpp" or trial.refusal or trial.sent.get("stream"):
        return
    last = (trial.sent.get("messages") or [{}])[-1]
    if last.get("role") == "assistant":
        path = "content.0.text" if trial.path == MESSAGES else "choices.0.message.content"
        trial.expected[path] = trial.expected[path].removeprefix(last["content"])


def model(trial: Trial) -> None:
    if not trial.refusal and "model" in trial.expected | trial.got:
        trial.expected["model"] = trial.sent["model"]


def _defined_by_the_api(trial: Trial) -> dict[str, object]:
    """Patterns of the fields that the relay may add, each with the value that it must have."""
    kind = {CHAT: "chat.completion", TEXT: "text_completion", RESPONSES: "response"}.get(trial.path)
    added: dict[str, object] = {
        r"id|output\.\d+\.id|.*\.tool_calls\.\d+\.id": "<id>",
        r"created|created_at|completed_at|\w+_duration": "<time>",
        r"object": "chat.completion.chunk"
        if trial.path == CHAT and trial.sent.get("stream")
        else kind,
        r"role|choices\.\d+\.(message|delta)\.role": "assistant",
    }
    if trial.path == RESPONSES:  # a response repeats its settings, or their defaults
        defaults = {
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "truncation": "disabled",
            "service_tier": "default",
            "top_p": 1,
            "text": {"format": {"type": "text"}},
        }
        settings = fields(defaults | trial.sent)
        added |= {re.escape(path): value for path, value in settings.items()}
        added[r"output\.\d+\.status"] = trial.expected.get("status")
    return added


def empty(trial: Trial) -> None:
    if trial.refusal:
        return
    trial.expected = {path: value for path, value in trial.expected.items() if value}
    trial.got = {path: value for path, value in trial.got.items() if value}
    added = _defined_by_the_api(trial)
    for path in trial.got.keys() - trial.expected.keys():
        for pattern, value in added.items():
            if re.fullmatch(pattern, path):
                trial.expected[path] = value


@dataclass(frozen=True)
class Difference:
    name: str
    reason: str
    rule: Callable[[Trial], None]


DIFFERENCES = [
    Difference(
        "Guards", "Ollama answers although it saw no image, or only part of the prompt.", guards
    ),
    Difference("The host", "A client may neither claim its resources nor learn its paths.", host),
    Difference("Developer messages", "Local chat templates do not know the role.", developer),
    Difference("Settings that Ollama ignores", "The client asked for them.", honoured),
    Difference("Fitted limits", "A generous token limit is no reason to refuse.", fitted),
    Difference(
        "Refusals", "Engines blame themselves for bad requests, in shapes of their own.", refusal
    ),
    Difference(
        "Raw text", "Ollama's /v1/completions wraps the text in the chat template.", raw_text
    ),
    Difference("Incomplete responses", "Some engines call a cut answer completed.", incomplete),
    Difference(
        "Prefills", "llama-server repeats one in a whole reply, but not in a stream.", prefill
    ),
    Difference("The model's name", "A client knows a model by the name that it asked for.", model),
    Difference(
        "Empty and added fields", "SDKs read both alike, and need what the API defines.", empty
    ),
]
