"""Writes the settings reference: `python -m engine.settings.reference > docs/settings.md`."""

import json
from collections import Counter
from typing import Any

from pydantic.fields import FieldInfo

from engine.core.declaration import Change, describe_values
from engine.methods.base import Method
from engine.methods.catalogue import METHODS
from engine.settings.keys import FIELDS, TABLES, change_needed, method_fields

_INTRODUCTION = """# Settings

<!-- Written by `python -m engine.settings.reference > docs/settings.md`. Edit the declarations, not this page. -->

A run needs `model.name`, `data.source`, `method.name` and, if its method samples completions to score, a reward.
`disco` and `gspo_lab` need only the method's name.
Relative paths start at the TOML's folder. The last column says what it takes to change a setting once a run has begun:
an edit (`s` in the app, or `resume --set`), a fork, or a new run.
"""
_CHANGES = {Change.LIVE: "edit", Change.FORK: "fork", Change.NEW_RUN: "new run"}
_HEADINGS = {"": "Top level", "rewards.NAME": "`[[rewards]]`"}
_GROUP = [name for name, method in METHODS.items() if method.family == "group"]
# One setting, as each method that has it declares it. Outside `[method]` there is one declaration.
_Declared = dict[str, FieldInfo]


def reference_page() -> str:
    lines = [_INTRODUCTION]
    for table in TABLES:
        lines.append(f"## {_HEADINGS.get(table, f'`[{table}]`')}\n")
        own = [(key, {"": field}) for key, field in FIELDS.items() if key.rpartition(".")[0] == table]
        lines += _method_sections() if table == "method" else _table(own)
    return "\n".join(lines)


def _method_sections() -> list[str]:
    """Each setting comes once, with all the methods that give it the same meaning."""
    by_meaning: dict[tuple[str, str | None], _Declared] = {}
    for name in METHODS:
        for key, field in method_fields(name).items():
            if key != "method.name":
                by_meaning.setdefault((key, field.description), {})[name] = field
    settings = [(key, declared) for (key, _), declared in by_meaning.items()]
    shared = [each for each in settings if len(each[1]) > 1 and not set(each[1]) <= set(_GROUP)]
    lines = [f"`name` is one of {', '.join(f'`{name}`' for name in METHODS)}. Changing it takes a fork.\n"]
    lines += ["### Shared by several methods\n", *_table(sorted(shared, key=lambda each: each[0]), lists_methods=True)]
    lines.append(f"### Group methods\n\nThese are {', '.join(f'`{name}`' for name in _GROUP)}.\n")
    lines += _table([each for each in settings if set(each[1]) <= set(_GROUP)], lists_methods=True)
    for name, method in METHODS.items():
        if name not in _GROUP and (own := [each for each in settings if list(each[1]) == [name]]):
            lines += [f"### `{name}`\n", *_table(own), *_train_note(method)]
    return lines


def _train_note(method: type[Method]) -> list[str]:
    own = method.train_defaults
    keys = [f"`{key}`" + (f" (default {_spelled(own[key])})" if key in own else "") for key in method.train_keys or ()]
    return [f"Of `[train]` it reads only {', '.join(keys)}.\n"] if keys else []


def _table(settings: list[tuple[str, _Declared]], lists_methods: bool = False) -> list[str]:
    columns = ["key", *(["methods"] if lists_methods else []), "values", "default", "meaning", "change"]
    lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    for key, declared in settings:
        cells = {
            "key": f"`{key.rpartition('.')[2]}`",
            "methods": _listed(list(declared)),
            "values": _with_exceptions({name: describe_values(field) for name, field in declared.items()}),
            "default": _with_exceptions({name: _default(key, field) for name, field in declared.items()}),
            "meaning": str(next(iter(declared.values())).description),
            "change": _CHANGES[change_needed(key)],
        }
        lines.append(f"| {' | '.join(cells[column] for column in columns)} |")
    return [*lines, ""]


def _with_exceptions(by_method: dict[str, str]) -> str:
    usual, *others = (text for text, _ in Counter(by_method.values()).most_common())
    exceptions = [f"{text} for {_listed([name for name in by_method if by_method[name] == text])}" for text in others]
    return "; ".join([usual, *exceptions])


def _listed(methods: list[str]) -> str:
    if set(_GROUP) <= set(methods):
        return ", ".join(["group methods", *(f"`{name}`" for name in methods if name not in _GROUP)])
    return ", ".join(f"`{name}`" for name in methods)


def _default(key: str, field: FieldInfo) -> str:
    if key == "train.learning_rate":
        return "[by method](methods.md#the-learning-rate)"
    return "required" if field.is_required() else _spelled(field.default)


def _spelled(value: Any) -> str:
    return "unset" if value is None else f"`{json.dumps(value)}`"


if __name__ == "__main__":
    print(reference_page(), end="")
