"""Events added up into a whole reply."""

from typing import Literal, assert_never

from msgspec import Struct

from tokenferry.turn.events import (
    ArgumentsDelta,
    CallStart,
    Choice,
    Done,
    Dropped,
    Event,
    Extra,
    Failed,
    Opaque,
    Signature,
    TextDelta,
    ThinkingDelta,
    Vector,
)

BlockKind = Literal["text", "thinking", "call", "extra"]


class Block(Struct):
    kind: BlockKind
    pieces: list[str] = []
    id: str = ""
    name: str = ""
    data: bytes = b""  # a thinking block's signature, or an extra's JSON

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Reply:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.choices = [self.blocks]
        self.vectors: list[bytes] = []
        self.opaque: list[bytes] = []
        self.done = Done()
        self._current = self.blocks
        self._calls: dict[int, Block] = {}
        self._index = 0

    def add(self, event: Event) -> None:
        match event:
            case TextDelta(text):
                self._open("text").pieces.append(text)
            case ThinkingDelta(text):
                self._open("thinking").pieces.append(text)
            case Signature(data=data):
                self._open("thinking").data = data
            case CallStart(id, name):
                self._calls[self._index] = call = Block("call", id=id, name=name)
                self._current.append(call)
            case ArgumentsDelta(text):
                self._calls[self._index].pieces.append(text)
            case Extra(data=data):
                self._current.append(Block("extra", data=data))
            case Choice(index):
                self.choices += ([] for _ in range(len(self.choices), index + 1))
                self._index, self._current = index, self.choices[index]
            case Vector(data):
                self.vectors.append(data)
            case Opaque(data):
                self.opaque.append(data)
            case Done():
                self.done = event
            case Dropped() | Failed():
                pass
            case _:
                assert_never(event)

    def _open(self, kind: BlockKind) -> Block:
        blocks = self._current
        if not blocks or blocks[-1].kind != kind or blocks[-1].data:
            blocks.append(Block(kind))
        return blocks[-1]


def joined(blocks: list[Block], kind: BlockKind) -> str:
    return "".join(block.text for block in blocks if block.kind == kind)
