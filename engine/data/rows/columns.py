"""Recognises which column plays which role, and whether those that a method needs are there."""

from collections.abc import Sequence
from typing import Any

from engine.core.errors import InputError, nearest
from engine.data.column_names import EXTRA_NAMES, USUAL_NAMES, cell, dotted_names, is_known_name, plain
from engine.data.formats.text_formats import Row
from engine.data.rows.cells import as_list
from engine.data.rows.image_columns import image_columns, may_name_images
from engine.data.rows.messages import read_history
from engine.data.rows.questions import is_part_of_a_question
from engine.data.rows.turns import is_turn, with_rounds_split
from engine.methods.base import Method, RowKind
from engine.settings.data import DataSettings, OneSource

Roles = dict[str, str | None]

_ANSWERS_BESIDE_AN_IMAGE = ("text", "transcription", "latex", "formula", "latex_formula", "caption")
_LABELS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
# A role to show as an example, and the columns that would do.
_NEEDED_COLUMNS = {
    RowKind.PROMPTS: ("prompt", f"one of {', '.join(USUAL_NAMES['prompt'])}, or an image"),
    RowKind.RESPONSES: ("completion", "prompt with completion or answer, messages that end with a reply, or text"),
    RowKind.PAIRS: ("rejected", "chosen and rejected, or messages with rejected_response"),
    RowKind.LABELS: ("label", "label with completion or messages, or chosen and rejected"),
}


def find_roles(names: list[str], data: OneSource, sample: Sequence[Row], need: RowKind) -> Roles:
    """`sample` holds the first rows. Their values tell a column from one that is only named like it."""
    names = list(dict.fromkeys([*names, *(name for row in sample for name in dotted_names(row))]))
    by_plain_name = {plain(name): name for name in reversed(names)}
    mapped = data.columns.named
    roles: Roles = {}
    for role, usual in USUAL_NAMES.items():
        chosen = _mapped_column(role, mapped[role], names, data) if role in mapped else None
        if role == "image":
            free = [name for name in names if name not in mapped.values()]
            roles[role] = (chosen or next(iter(image_columns(free, sample, data, None)), None)) if data.images else None
        elif role in mapped:
            roles[role] = chosen
        else:
            if role == "answer" and roles["image"]:
                usual += _ANSWERS_BESIDE_AN_IMAGE
            free = [by_plain_name[name] for name in usual if name in by_plain_name]
            extra = [by_plain_name[name] for name in EXTRA_NAMES.get(role, ()) if name in by_plain_name]
            free += [name for name in extra if _can_play(role, name, roles, sample)]
            free = [name for name in free if name not in mapped.values()]
            roles[role] = next(iter(free), None)

    if need is RowKind.PROMPTS and not roles["prompt"] and "text" not in mapped and "test_list" in by_plain_name:
        roles["prompt"] = roles["text"]  # MBPP's name for it.
    conversation = next((by_plain_name[name] for name in ("messages", "conversations") if name in by_plain_name), None)
    if need is not RowKind.PROMPTS and "prompt" not in mapped and conversation and not roles["completion"]:
        roles["prompt"] = conversation  # Such data often repeats the first turn as `prompt`.
    if "answer" in mapped and "completion" not in mapped:
        roles["completion"] = roles["answer"]
    has_replies = bool(roles["completion"]) or ends_with_reply(roles["prompt"], sample)
    if roles["answer"] == roles["label"] and need is not RowKind.PROMPTS:
        roles["answer" if has_replies or need is RowKind.LABELS else "label"] = None
    if need is RowKind.RESPONSES and any(read_label(cell(row, roles["label"])) is None for row in sample):
        roles["label"] = None
    if roles["prompt"] or roles["image"] or roles["chosen"] or need is not RowKind.RESPONSES:
        roles["text"] = roles["text"] if "text" in mapped else None
    return roles


def unignored(names: list[str], data: DataSettings) -> list[str]:
    ignored = set(map(plain, data.columns.ignore or ()))
    return [name for name in names if plain(name) not in ignored]


def may_have_a_role(name: str, data: DataSettings) -> bool:
    mapped = [plain(each.partition(".")[0]) for each in data.columns.named.values()]
    is_named = plain(name) in (*mapped, *_ANSWERS_BESIDE_AN_IMAGE, "reward_model")
    return is_named or is_known_name(name) or may_name_images(name) or is_part_of_a_question(name)


def column_of(role: str, names: list[str], data: DataSettings) -> str | None:
    """For a role that is told by its name alone."""
    mapped = getattr(data.columns, role)
    wanted = [mapped] if mapped else [*USUAL_NAMES[role], *EXTRA_NAMES.get(role, ())]
    return next((name for each in wanted for name in unignored(names, data) if plain(name) == plain(each)), mapped)


def check_roles(roles: Roles, names: list[str], data: OneSource, sample: Sequence[Row], method: Method | None) -> None:
    need = method.needs.rows if method else RowKind.PROMPTS
    has_conversations = any(isinstance(cell(row, roles["chosen"]), list) for row in sample)
    has_conversations |= bool(roles["chosen"] and roles["rejected"]) and need is not RowKind.PROMPTS
    has_prompts = any((roles["prompt"], roles["image"], roles["text"], data.instruction, has_conversations))
    has_responses = any(roles[role] for role in ("completion", "answer", "chosen", "text"))
    has_responses |= ends_with_reply(roles["prompt"], sample)
    suits = {
        RowKind.PROMPTS: True,
        RowKind.RESPONSES: has_responses,
        RowKind.PAIRS: has_responses and roles["rejected"],
        RowKind.LABELS: has_responses and (roles["label"] or roles["rejected"]),
    }
    if not (has_prompts and suits[need]):
        lacking = RowKind.PROMPTS if suits[need] else need
        role, columns = _NEEDED_COLUMNS[lacking]
        raise InputError(
            f"{data.source}: found the columns {', '.join(names)}, but {method.name if method else 'training'} needs "
            f"{lacking.value}: {columns}. Choose another method, or name the columns under [data.columns]: "
            f'{role} = "…".'
        )


def read_label(value: Any) -> bool | None:
    return _LABELS.get(str(value).strip().lower())


def _can_play(role: str, column: str, roles: Roles, sample: Sequence[Row]) -> bool:
    """These names are common words, so the values have to fit the role too."""
    values = [value for row in sample if (value := cell(row, column)) not in (None, "")]
    if role == "prompt":
        return all(isinstance(value, list) for value in values)
    if role not in ("history", "context"):
        return True
    if not roles["prompt"] or any(isinstance(cell(row, roles["prompt"]), list) for row in sample):
        return False
    if role == "context":
        return all(isinstance(each, str) for value in values for each in as_list(value))
    return not values or any(map(_is_history, values))


def _is_history(value: Any) -> bool:
    try:
        read_history(value)
    except ValueError:
        return False
    return True


def _mapped_column(role: str, wanted: str, names: list[str], data: OneSource) -> str:
    if alike := [name for name in names if plain(name) == plain(wanted)]:
        return wanted if wanted in alike else alike[0]
    raise InputError(
        f"data.columns.{role}: {data.source} has no column '{wanted}'. "
        f"The nearest is '{nearest(wanted, names or [''])}', of {', '.join(names)}."
    )


def ends_with_reply(column: str | None, sample: Sequence[Row]) -> bool:
    lists = (turns for row in sample if isinstance(turns := cell(row, column), list))
    lasts = (last for turns in lists for last in with_rounds_split(turns)[-1:])
    return any(is_turn(last) and (last.get("role") or last["from"]) not in ("user", "human") for last in lasts)
