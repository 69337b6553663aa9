from itertools import groupby, pairwise

from hypothesis import given
from hypothesis import strategies as st

from tokenferry.runner.spelling import Speller

TEXT = st.text(" aé語🙂", min_size=1, max_size=12)


@given(TEXT, TEXT, st.sets(st.integers(1, 40)))
def test_tokens_that_cut_characters_spell_the_same_text(prompt, answer, cuts):
    data = answer.encode()
    pieces = [prompt.encode(), *(data[a:b] for a, b in pairwise([0, *sorted(cuts), len(data)]))]
    speller = Speller(lambda ids: b"".join(pieces[i] for i in ids).decode(errors="replace"), [0])
    assert "".join(speller.add(token) for token in range(1, len(pieces))) == answer


def sentencepiece(tokens: list[int]) -> str:
    """A leading space is dropped, and one bad byte spoils its whole run."""
    text = ""
    for _, group in groupby(tokens, lambda byte: byte < 128):
        run = bytes(group)
        try:
            text += run.decode()
        except UnicodeDecodeError:
            text += "\ufffd" * len(run)
    return text.removeprefix(" ")


@given(TEXT, TEXT)
def test_byte_fallback_keeps_spaces_and_characters(prompt, answer):
    speller = Speller(sentencepiece, list(prompt.encode()))
    assert "".join(map(speller.add, answer.encode())) == answer
