"""The form's lines: which settings it shows, and a label, value and note for each."""

import re
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from engine.core.declaration import Change, bounds, extra
from engine.data.sources import TASKS
from engine.methods.base import RowKind
from engine.methods.catalogue import METHODS
from engine.settings.keys import change_needed
from engine.settings.library import PREFIX, TASK_KEYS
from engine.settings.tables import ADDITION_TASK, PER_PROMPT
from sessions.formatting.wording import one_line
from sessions.new.models import is_text_only
from tui.form.draft import ADD_REWARD, ENVIRONMENT_FILE, RUN_NAME, TYPE_KEYS, Draft, spelled
from tui.widgets.language import label_of, say
from tui.widgets.text import fitted

_ESSENTIALS = re.compile(
    rf"{ADD_REWARD}|{RUN_NAME}|rewards\..*|model\.name|lora\.rank|data\.source|curriculum\.mode"
    r"|method\.(name|beta|temperature|num_generations|max_completion_length|teacher_model|environment|lmbda|kl_coef)"
    r"|train\.(learning_rate|steps|batch_size|eval_every|success)"
)
_ESSENTIALS_OF_EPISODES = re.compile(r"environment\.(file|name|tools|max_turns|timeout)")
_OF_IMAGES = (
    *("lora.vision", "lora.language", "data.image_splitting", "data.max_pixels", "data.columns.image"),
    "train.image_cache_mb",
)
_OF_LORA = ("lora.alpha", "lora.target_modules", "lora.layers", "lora.dropout", "model.quantize")
_OF_LEARNABILITY = ("success", "success_range", "initial_score", "decay", "temperature")
LABEL_WIDTH, NOTE_WIDTH = 23, 14
CHANGES = {Change.LIVE: "live", Change.FORK: "needs a fork", Change.NEW_RUN: "new run only"}


@dataclass
class View:
    """The essentials, every setting that applies, or those among the latter that a filter finds."""

    shows_all: bool = False
    wanted: str = ""

    def sections(self, draft: Draft, texts: dict[str, str], needed: set[str]) -> dict[str, list[str]]:
        """`needed` are shown whatever else holds. So is a setting that has been given a value."""
        idle, words = _idle_keys(draft, texts), self.wanted.lower().split()

        def is_shown(key: str) -> bool:
            is_given = draft.was_typed(key) or (key not in TYPE_KEYS.values() and texts[key] != _default(draft, key))
            if words:
                return (is_given or key not in idle) and all(word in _names(draft, key) for word in words)
            if key in needed or draft.was_typed(key) or (key == "sweep" and is_given):
                return True
            is_of_episodes = draft.has_environment and _ESSENTIALS_OF_EPISODES.fullmatch(key)
            is_wanted = self.shows_all or _ESSENTIALS.fullmatch(key) or is_of_episodes
            return (is_given or key not in idle) and bool(is_wanted)

        sections = {name: list(filter(is_shown, keys)) for name, keys in draft.sections().items()}
        return {name: keys for name, keys in sections.items() if keys}


def _default(draft: Draft, key: str) -> str:
    field = draft.field(key)
    return "" if field.is_required() else spelled(field.default)


def _names(draft: Draft, key: str) -> str:
    field = draft.field(key)
    return f"{key} {key.replace('_', ' ')} {field.title} {extra(field, 'label_zh')}".lower()


def _idle_keys(draft: Draft, texts: dict[str, str]) -> set[str]:
    """Those that would change nothing, given the others."""
    method, source, mode = METHODS[draft.method], texts.get("data.source", ""), texts.get("curriculum.mode")
    rows, samples = method.needs.rows, "temperature" in method.model_fields
    is_task = source in TASKS or source.startswith(PREFIX)
    is_local = is_task or source.startswith("bundled:") or Path(source).is_absolute()
    is_scored = method.needs.rewards or any(key.startswith("rewards.") for key in texts)
    idle_if = {
        _OF_IMAGES: not method.needs.images or source == ADDITION_TASK or is_text_only(texts.get("model.name", "")),
        _OF_LORA: texts.get("lora.rank") == "0",
        ("model.revision",): texts.get("model.name", "").startswith(("/", "bundled:")),
        ("data.revision", "data.subset"): is_local,
        tuple(key for key in texts if key.startswith(("data.encoding", "data.columns."))): is_task,
        tuple(f"data.{key}" for key in TASK_KEYS): PREFIX not in source,
        ("data.max_length", "data.columns.completion"): method.needs.rewards,
        ("data.columns.chosen",): rows is RowKind.PROMPTS,
        ("data.columns.rejected",): rows not in (RowKind.PAIRS, RowKind.LABELS),
        ("data.columns.label",): rows not in (RowKind.RESPONSES, RowKind.LABELS),
        ("data.columns.text",): rows is not RowKind.RESPONSES,
        ("train.success", "train.eval_samples", "train.eval_max_length", "data.conversational"): not is_scored,
        ("train.eval_temperature",): method.needs.model and not (samples or is_scored),
        ("method.reward_model_weight",): not texts.get("method.reward_model"),
        ("method.max_resample_times",): texts.get("method.dynamic_sampling") != "true",
        ("data.map_include",): not texts.get("data.map"),
        ("train.min_learning_rate",): texts.get("train.lr_schedule") == "constant",
        ("train.report_groups_every",): not texts.get("train.report_to"),
        ("method.track_kl",): texts.get("method.beta") not in ("0", "0.0"),
        ("curriculum.target",): mode != "target-only",
        ("curriculum.exploration",): mode not in ("learnability", PER_PROMPT),
        tuple(f"curriculum.{key}" for key in _OF_LEARNABILITY): mode != "learnability",
    }
    unnamed = {type_key for key, type_key in TYPE_KEYS.items() if not texts.get(key)}
    return unnamed.union(*(keys for keys, holds in idle_if.items() if holds))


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
            shown = one_line(texts[key] or placeholder(draft, key))
            value = Text(shown, "dim" if key in locked or not texts[key] else "")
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
        hint = say("Type remove as a reward's weight to drop it. Its code is edited with e, once the run is open.")
        return Text(hint)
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
    if draft.choices(key):
        return "←→"
    return say("usually {value}", value=_default(draft, key)) if isinstance(field.default, int | float) else ""
