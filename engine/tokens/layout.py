"""Where a chat template puts each message. It is found by rendering them with a mark on each side of their text."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from rapidfuzz.distance import Levenshtein

from engine.core.records import Message

# Letters and digits pass through trimming and `tojson` unchanged.
_MARK = re.compile(r"qZx9(begin|end)(\d+)xZq")


@dataclass(frozen=True)
class Layout:
    """A rendering without its marks, and where in it the text of each message begins and ends."""

    text: str
    begins: dict[int, int]
    ends: dict[int, int]

    @classmethod
    def of(cls, rendered: str) -> Self:
        places: dict[str, dict[int, int]] = {"begin": {}, "end": {}}
        removed = 0
        for mark in _MARK.finditer(rendered):
            places[mark[1]].setdefault(int(mark[2]), mark.start() - removed)
            removed += len(mark[0])
        return cls(_MARK.sub("", rendered), places["begin"], places["end"])

    def holds(self, index: int) -> bool:
        return index in self.begins and index in self.ends


def with_marks(turns: list[Message], think_end: str) -> list[Message]:
    """A reply's reasoning stays outside its marks, since templates drop it on purpose."""

    def around(text: str, index: int, is_reply: bool) -> str:
        reasoning, tag, said = text.rpartition(think_end) if is_reply else ("", "", text)
        core = said.strip()
        return reasoning + tag + said.replace(core, f"qZx9begin{index}xZq{core}qZx9end{index}xZq", 1) if core else text

    def marked(turn: Message, index: int) -> Message:
        content = turn["content"]
        if isinstance(content, str):
            return turn | {"content": around(content, index, turn["role"] == "assistant")}
        parts = [part | {"text": around(part["text"], index, False)} if "text" in part else part for part in content]
        return turn | {"content": parts}

    return [marked(turn, index) for index, turn in enumerate(turns)]


def is_marked(turn: Message) -> bool:
    return bool(_MARK.search(str(turn["content"])))


def position_map(source: str, target: str) -> Callable[[int], int]:
    """From a position in one text to the same place in another that is nearly the same."""
    edits = Levenshtein.opcodes(source, target, score_hint=abs(len(source) - len(target)))
    starts = [edit.src_start for edit in edits]

    def mapped(position: int) -> int:
        edit = edits[bisect_right(starts, position) - 1]
        return min(edit.dest_start + position - edit.src_start, edit.dest_end)

    return mapped
