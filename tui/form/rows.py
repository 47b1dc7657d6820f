"""The form's lines of text: a heading per section, and a label, value and note per setting."""

from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from engine.core.declaration import Change
from engine.settings.keys import change_needed
from engine.settings.ranges import bounds, extra
from sessions.formatting.wording import one_line
from tui.form.draft import ADD_REWARD, ENVIRONMENT_FILE, TYPE_KEYS, Draft
from tui.widgets.columns import fitted
from tui.widgets.language import label_of, say

LABEL_WIDTH, NOTE_WIDTH = 23, 14
CHANGES = {Change.LIVE: "live", Change.FORK: "needs a fork", Change.NEW_RUN: "new run only"}


@dataclass(frozen=True)
class Line:
    """A heading has no key."""

    key: str | None
    label: Text
    value: Text
    note: Text

    def drawn(self, width: int) -> Text:
        return self.label + fitted(self.value, width - self.label.cell_len - self.note.cell_len) + self.note


def lines_of(
    draft: Draft,
    sections: dict[str, list[str]],
    texts: dict[str, str],
    faulty: set[str],
    current: str,
    allowed: Change | None,
) -> list[Line]:
    """`allowed` is None before a run has begun. No label or note is cut short."""
    keys = [key for each in sections.values() for key in each]
    locked = {key for key in keys if allowed is not None and change_needed(key) > allowed}
    labels = {key: one_line(_label(draft, key)) for key in keys}
    notes = {
        key: say(CHANGES[change_needed(key)]) if key in locked or allowed is Change.LIVE else _range(draft, key)
        for key in keys
    }
    label_width = max([LABEL_WIDTH, *(cell_len(label) + 4 for label in labels.values())])
    note_width = max([NOTE_WIDTH, *(cell_len(note) + 1 for note in notes.values())])
    lines = []
    for section, own in sections.items():
        lines.append(Line(None, fitted(Text.assemble((say(section), "bold underline")), label_width), Text(), Text()))
        for key in own:
            mark = "✗" if key in faulty else "›" if key == current else " "
            style = "bold red" if key in faulty else "bold" if key == current else "dim" if key in locked else ""
            value = Text(
                one_line(texts[key] or placeholder(draft, key)), "dim" if key in locked or not texts[key] else ""
            )
            note = Text(set_cell_size(f" {notes[key]}", note_width), "dim")
            lines.append(Line(key, Text(set_cell_size(f"{mark} {labels[key]}", label_width), style), value, note))
    return lines


def placeholder(draft: Draft, key: str) -> str:
    if key == ADD_REWARD:
        return say("a built-in or file.py:name, then enter")
    if key == ENVIRONMENT_FILE:
        return say("none: each rollout is one turn")
    if key in TYPE_KEYS.values():
        return say("from its config")
    return say("required" if draft.field(key).is_required() else "unset")


def help_for(draft: Draft, key: str) -> Text:
    if key == ADD_REWARD:
        return Text(
            say("Type remove as a reward's weight to drop it. Its code is edited with e, once the run is open.")
        )
    field = draft.field(key)
    limits = f" ({bounds(field)})" if bounds(field) else ""
    return Text.assemble((f"{key}{limits} ", "dim"), say(field.description or "").replace("`", ""))


def remark_on_value(draft: Draft, key: str, text: str) -> str:
    """A value may be allowed and still be far from what people use."""
    usual = extra(draft.field(key), "usual")
    try:
        is_unusual = usual and not usual[0] <= float(text) <= usual[1]
    except ValueError:
        return ""
    return say("Allowed, but {low:g} to {high:g} is usual.", low=usual[0], high=usual[1]) if is_unusual else ""


def _label(draft: Draft, key: str) -> str:
    if key == ADD_REWARD:
        return say("Add a reward")
    owner = f"{key.split('.')[1]} · " if key.startswith("rewards.") else ""
    return owner + label_of(draft.field(key))


def _range(draft: Draft, key: str) -> str:
    field = draft.field(key)
    if draft.is_swept(key):
        return say("set by sweep")
    if usual := extra(field, "usual"):
        return say("usually {low:g}–{high:g}", low=usual[0], high=usual[1])
    return "←→" if draft.choices(key) else bounds(field)
