"""One conversation under a chat template: the prompt that the model reads, and where its replies lie.

Nothing here knows any template. A conversation that comes out wrong raises ValueError, for the caller to name the row.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from engine.core.prefixes import common_length
from engine.core.records import Message
from engine.data.rows.turns import call_text
from engine.tokens.template_traits import ThinkTags

# Takes messages, and whether to open a new reply after them.
Render = Callable[[list[Message], bool], str]
# Two different tags begin alike, and that much is not shared text.
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
# Letters and digits pass through trimming and `tojson` unchanged.
_MARK = re.compile(r"qZx9(begin|end)(\d+)xZq")


class ReplyPlace(NamedTuple):
    """In characters: where the model would begin it, where its own text ends, and where another's begins."""

    start: int
    text_end: int
    limit: int


class Layout(NamedTuple):
    """Where a template puts each message's text. That is found by rendering them with a mark on each side of it."""

    text: str
    begins: dict[int, int]
    ends: dict[int, int]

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


class Transcript:
    def __init__(self, turns: list[Message], render: Render, tags: ThinkTags) -> None:
        self._turns, self._render, self._tags = turns, render, tags
        self._marked = with_marks(turns, tags.end)

    def prompt(self) -> str:
        """All of the messages, and then the opening of a reply."""
        text, layout = self._render(self._turns, True), self._layout(len(self._turns), True)
        for index, turn in enumerate(self._turns):
            if is_marked(self._marked[index]) and not layout.holds(index) and not self._is_dropped_later(index):
                raise self._left_out(index, "the text of")
            if any(call["function"]["name"] not in text for call in turn.get("tool_calls") or []):
                raise self._left_out(index, "a tool call of")
        return text

    def last_reply(self, prompt: str) -> str:
        """The last message as the template writes it after `prompt`, with its reasoning."""
        last = len(self._turns) - 1
        whole, layout = self._render(self._turns, False), self._layout(last + 1, False)
        if is_marked(self._marked[last]) and not layout.holds(last):
            raise self._left_out(last, "the text of")
        place, mapped = self._place(last, layout), position_map(layout.text, whole)
        start = len(prompt) if whole.startswith(prompt) else mapped(place.start)
        return self._tags.with_reasoning(whole[start : mapped(place.limit)], self._turns[last])

    def replies_in(self, text: str) -> dict[int, ReplyPlace]:
        """By message. `text` is the prompt as its tokens spell it. A reply that nothing asked for has no place."""
        replies = [index for index, turn in enumerate(self._turns) if index and turn["role"] == "assistant"]
        layout = self._layout(len(self._turns), True)
        mapped = position_map(layout.text, text)
        shown = [index for index in replies if layout.holds(index) or not self._says_only_text(index)]
        return {index: ReplyPlace(*map(mapped, self._place(index, layout))) for index in shown}

    def _layout(self, count: int, opens_reply: bool) -> Layout:
        rendered, removed = self._render(self._marked[:count], opens_reply), 0
        places: dict[str, dict[int, int]] = {"begin": {}, "end": {}}
        for mark in _MARK.finditer(rendered):
            places[mark[1]].setdefault(int(mark[2]), mark.start() - removed)
            removed += len(mark[0])
        return Layout(_MARK.sub("", rendered), places["begin"], places["end"])

    def _place(self, index: int, layout: Layout) -> ReplyPlace:
        start = self._start(index, layout)
        others = [(begin, layout.ends.get(other, begin)) for other, begin in layout.begins.items() if other != index]
        limit = min((begin for begin, end in others if end > start), default=len(layout.text))
        text_end = max(layout.ends.get(index, start), self._end_of_calls(index, layout.text, start, limit))
        if not start <= layout.begins.get(index, start) <= text_end <= limit:
            raise ValueError(
                f"the chat template mixes its message {index + 1} (assistant) with the text of another, so that the "
                "reply cannot be trained on alone"
            )
        return ReplyPlace(start, text_end, limit)

    def _start(self, index: int, layout: Layout) -> int:
        """After the message before it, and what the template would add to that message to ask for a reply.

        Counting from there holds however the template rewrites the turns that are further back.
        """
        asked = self._layout(index, True)
        before = max((other for other in asked.ends if other in layout.ends), default=None)
        anchor = 0 if before is None else layout.ends[before]
        asking = asked.text[0 if before is None else asked.ends[before] :]
        following = layout.text[anchor : layout.begins.get(index)]
        if following.startswith(asking):
            return anchor + len(asking)
        asking = asking.removesuffix(self._tags.block_ending(asking))
        return anchor + len(_HALF_A_TAG.sub("", asking[: common_length(asking, following)]))

    def _end_of_calls(self, index: int, text: str, start: int, limit: int) -> int:
        end = start
        for call in self._turns[index].get("tool_calls") or []:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if (named_at := text.find(name, end, limit)) < 0:
                raise self._left_out(index, "a tool call of")
            values = arguments.values() if isinstance(arguments, dict) else []
            pieces = [(call_text(call), end), *((str(value), named_at) for value in [name, *values])]
            end = max(at + len(piece) for piece, first in pieces if (at := text.find(piece, first, limit)) >= 0)
        return end

    def _says_only_text(self, index: int) -> bool:
        return is_marked(self._marked[index]) and not self._turns[index].get("tool_calls")

    def _is_dropped_later(self, index: int) -> bool:
        """What a template writes of the newest reply, and not of an older one, it treats as reasoning."""
        return self._turns[index]["role"] == "assistant" and index > 0 and self._layout(index + 1, False).holds(index)

    def _left_out(self, index: int, what: str) -> ValueError:
        return ValueError(f"the chat template leaves out {what} its message {index + 1} ({self._turns[index]['role']})")
