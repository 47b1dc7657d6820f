"""A completion's character edits against its answer: the very edits that CER counts.

Dropped characters are put back where they belong. Each edit is then coloured, or marked on a line beneath.
"""

from collections.abc import Callable
from enum import Enum

from rapidfuzz.distance import Levenshtein
from rich.cells import cell_len
from rich.text import Text

from engine.core.records import Group, Rollout
from engine.rewards.ocr_metrics import closest_answer
from engine.settings.rewards import TRANSCRIPTION_REWARDS
from tui.widgets.language import say

# Backgrounds, so that a space shows too. Every edit is a mistake, so none is green.
_COLOURS = {"insert": "#ffffff on #af0000", "delete": "strike #d0d0d0 on #5f005f", "replace": "#ffffff on #af5f00"}
_EMPHASES = {"insert": "bold", "delete": "dim strike", "replace": "bold italic"}
_MARKS = {"insert": "+", "delete": "-", "replace": "^"}
MEANINGS = {"insert": "inserted", "delete": "dropped", "replace": "changed"}
_MARK_OF_EMPHASIS = {_EMPHASES[tag]: mark for tag, mark in _MARKS.items()}


class Diff(Enum):
    COLOURED = "in colour"
    MARKED = "with marks"
    OFF = "off"


def is_transcription(group: Group) -> bool:
    """An episode is shown as its transcript, until its edits are asked for."""
    if group.answer is None or group.environment:
        return False
    return bool(group.images) or any(name in TRANSCRIPTION_REWARDS for name in group.rollouts[0].rewards)


def with_edits(rollout: Rollout, answer: object, diff: Diff, spell: Callable[[str], str]) -> Text:
    """`spell` makes text safe to print. A completion that is still being written is shown as it is."""
    completion = rollout.completion
    closest = None if diff is Diff.OFF or rollout.finish is None else closest_answer(completion, answer)
    if closest is None:
        return Text(spell(completion))
    text, styles = Text(), _COLOURS if diff is Diff.COLOURED else _EMPHASES
    for edit in Levenshtein.opcodes(closest, completion):
        part = spell(completion[edit.dest_start : edit.dest_end] or closest[edit.src_start : edit.src_end])
        if edit.tag == "equal":
            text.append(part)
        else:
            # Wrapping swallows a space or a line break, and its edit would go unseen.
            text.append(part.replace(" ", "·").replace("\n", "↵"), styles[edit.tag])
    return text


def with_marks_beneath(lines: list[Text]) -> list[Text]:
    """Each line, already wrapped, and then one that marks its edits."""
    marked = []
    for line in lines:
        marks = [" "] * len(line)
        for span in line.spans:
            if mark := _MARK_OF_EMPHASIS.get(str(span.style)):
                marks[span.start : span.end] = mark * (span.end - span.start)
        beneath = "".join(mark * cell_len(character) for mark, character in zip(marks, line.plain, strict=False))
        marked += [line, Text(beneath.rstrip())]
    return marked


def legend(diff: Diff) -> Text:
    if diff is Diff.MARKED:
        return Text("  ".join(f"{mark} {say(MEANINGS[tag])}" for tag, mark in _MARKS.items()))
    return Text(" ").join(Text(say(MEANINGS[tag]), style) for tag, style in _COLOURS.items() if diff is Diff.COLOURED)
