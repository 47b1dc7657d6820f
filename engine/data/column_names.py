"""The names that data sets give their columns, and how a row's value is found by one."""

import re
from functools import lru_cache
from typing import Any

# By role, likeliest first.
USUAL_NAMES = {
    "image": (
        *("image", "images", "file_name", "file_names", "image_path", "image_paths", "image_file", "image_url"),
        *("img", "picture", "filename", "path", "file"),
    ),
    "prompt": ("prompt", "messages", "question", "problem", "instruction", "query", "input", "conversations"),
    "answer": ("answer", "solution", "ground_truth", "completion", "output", "response", "target", "label"),
    "completion": ("completion", "output", "response"),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
    "label": ("label", "kto_tag"),
    "text": ("text",),
    "system": ("system",),
    "tools": ("tools",),
    "bucket": ("bucket",),
    "history": (),
    "context": (),
}
# These are tried after the usual ones, and only where the values fit the role.
EXTRA_NAMES = {
    "prompt": ("conversation",),
    "answer": ("reward_model.ground_truth",),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "history": ("history",),
    "context": ("context", "contexts"),
}
CONVERSATION_NAMES = ("messages", "conversations", "conversation")


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def is_known_name(name: str) -> bool:
    return any(plain(name) in names for names in (*USUAL_NAMES.values(), *EXTRA_NAMES.values()))


def cell(row: dict[str, Any], column: str | None) -> Any:
    """A dotted name reaches into a column of objects, unless a column has that very name."""
    if not column or column in row:
        return row.get(column or "")
    outer, _, inner = column.partition(".")
    return cell(row[outer], inner) if isinstance(row.get(outer), dict) else None


def dotted_names(row: dict[str, Any]) -> list[str]:
    """Of everything inside the row's columns of objects."""
    objects = {name: value for name, value in row.items() if isinstance(value, dict)}
    return [f"{name}.{inner}" for name, value in objects.items() for inner in [*value, *dotted_names(value)]]
