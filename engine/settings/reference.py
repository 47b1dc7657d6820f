"""Writes the settings reference: `python -m engine.settings.reference > docs/settings.md`."""

import json
from itertools import groupby
from typing import Any

from pydantic.fields import FieldInfo

from engine.core.declaration import Change
from engine.methods.base import Method
from engine.methods.catalogue import METHODS
from engine.settings.keys import FIELDS, TABLES, change_needed, method_fields
from engine.settings.ranges import describe_values

_INTRODUCTION = """# Settings

<!-- Written by `python -m engine.settings.reference > docs/settings.md`. Edit the declarations, not this page. -->

A run needs `model.name`, `data.source`, `method.name` and, if its method samples completions to score, a reward.
`disco` and `gspo_lab` need only the method's name.
Relative paths start at the TOML's folder. The last column says what it takes to change a setting once a run has begun:
an edit (`s` in the app, or `resume --set`), a fork, or a new run. Without a `[curriculum]` table there is no bandit.
"""
_CHANGES = {Change.LIVE: "edit", Change.FORK: "fork", Change.NEW_RUN: "new run"}
_HEADINGS = {"": "Top level", "rewards.NAME": "`[[rewards]]`"}


def reference_page() -> str:
    lines = [_INTRODUCTION]
    for table in TABLES:
        heading = _HEADINGS.get(table, f"`[{table}]`")
        if table != "method":
            fields = {key: field for key, field in FIELDS.items() if key.rpartition(".")[0] == table}
            lines += [f"## {heading}\n", *_table(fields, [])]
            continue
        lines.append(f"## {heading}\n\n`name` is one of the methods below. Changing it takes a fork.\n")
        for _, alike in groupby(METHODS, _meanings):
            family = list(alike)
            fields = {key: field for key, field in method_fields(family[0]).items() if key != "method.name"}
            lines.append(f"### {', '.join(f'`{name}`' for name in family)}\n")
            lines += _table(fields, family[1:]) if fields else ["It has no settings of its own.\n"]
            lines += _train_note(METHODS[family[0]])
    return "\n".join(lines)


def _meanings(method: str) -> list[str | None]:
    """Methods whose settings differ only in their defaults share a table."""
    return [field.description for field in method_fields(method).values()]


def _train_note(method: type[Method]) -> list[str]:
    own = method.train_defaults
    keys = [f"`{key}`" + (f" (default {_spelled(own[key])})" if key in own else "") for key in method.train_keys or ()]
    return [f"Of `[train]` it reads only {', '.join(keys)}.\n"] if keys else []


def _table(fields: dict[str, FieldInfo], related_methods: list[str]) -> list[str]:
    lines = ["| key | values | default | meaning | change |", "|---" * 5 + "|"]
    for key, field in fields.items():
        others = {method: method_fields(method)[key].default for method in related_methods}
        exceptions = [f"{_spelled(value)} for `{method}`" for method, value in others.items() if value != field.default]
        default = "required" if field.is_required() else "; ".join([_spelled(field.default), *exceptions])
        default = "[by method](methods.md#the-learning-rate)" if key == "train.learning_rate" else default
        cells = [f"`{key.rpartition('.')[2]}`", describe_values(field), default, field.description]
        lines.append(f"| {' | '.join(map(str, cells))} | {_CHANGES[change_needed(key)]} |")
    return [*lines, ""]


def _spelled(value: Any) -> str:
    return "unset" if value is None else f"`{json.dumps(value)}`"


if __name__ == "__main__":
    print(reference_page(), end="")
