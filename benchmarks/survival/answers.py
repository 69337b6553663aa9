"""The one true answer to each question, which engines write and clients check.

Each token is a function of the question and of all the text before it. A continuation that is
given one character too few or too many therefore goes on differently from the true answer.
"""

import json
import random
import zlib
from collections.abc import Iterator
from itertools import accumulate, islice

MODEL = "oracle"
#: What a short question counts as.
PROMPT_TOKENS = 10
#: Ends every question, so that a text completion can be told from its prompt.
QUESTION_MARK = "?"
TOOLS = ("read_file", "write_file")
#: Characters of a call's arguments in each of the engine's chunks.
FRAGMENT = 4
_DIMENSIONS = 768
_WORDS = (
    *" the| ferry| crosses| a| wide| river| at| dawn|ing|s|,|.| Fähre| 渡し| ⛴| 🌊".split("|"),
    *(" ", "\n", "\n\n", "\r\n", "\t", ' "', "\\", "\u2028", " data: ", " [DONE]"),
)


def tokens_after(question: str, text: str = "", tools: bool = False) -> Iterator[str]:
    """The rest of the text that begins with `text`. A whole one has 80 to 200 characters.

    Before tool calls it has half of that, or none at all.
    """
    state = zlib.crc32(question.encode())
    length = 80 + state % 121
    if tools:
        length = random.Random(question).choice((0, length // 2))
    left, state = length - len(text), zlib.crc32(text.encode(), state)
    while left > 0:
        word = _WORDS[state % len(_WORDS)]
        yield word
        state, left = zlib.crc32(word.encode(), state), left - len(word)


def tokens_in(question: str, text: str, tools: bool = False) -> int | None:
    """How many tokens of the true answer `text` is. None if the answer does not begin so."""
    starts = list(accumulate(tokens_after(question, tools=tools), initial=""))
    return starts.index(text) if text in starts else None


def calls_after(question: str, text: str) -> list[tuple[str, str]]:
    """The name and arguments of the one or two calls that follow the whole `text`."""
    chance, calls = random.Random(f"calls {question}{text}"), []
    for number in range(chance.choice((1, 1, 2))):
        content = "".join(islice(tokens_after(f"{number}{question}"), chance.randint(5, 25)))
        arguments = {"path": f"{number}/{chance.getrandbits(32):x}.txt", "content": content}
        calls.append((chance.choice(TOOLS), json.dumps(arguments, ensure_ascii=False)))
    return calls


def vector_of(text: str) -> list[float]:
    """As long as a real embedding. Its numbers are exact in single precision too."""
    return [(byte - 128) / 128 for byte in random.Random(text).randbytes(_DIMENSIONS)]
