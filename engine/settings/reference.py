"""Writes the settings reference: `python -m engine.settings.reference > docs/settings.md`."""

import json
from typing import Any

from engine.settings.declaration import Change
from engine.settings.keys import FIELDS, TABLES, change_needed
from engine.settings.methods import METHODS

_INTRODUCTION = """# Settings

<!-- Written by `python -m engine.settings.reference > docs/settings.md`. Edit the declarations, not this page. -->

A run needs `model.name`, `data.source`, `method.name` and one reward. Relative paths start at the TOML's folder.
The last column says what it takes to change a setting once a run has begun: an edit (`s` in the app, or
`resume --set`), a fork, or a new run. Without a `[curriculum]` table there is no bandit.
"""
_CHANGES = {Change.LIVE: "edit", Change.FORK: "fork", Change.NEW_RUN: "new run"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}
_HEADINGS = {"": "Top level", "rewards.NAME": "`[[rewards]]`"}


def reference_page() -> str:
    lines = [_INTRODUCTION]
    for table, declared in TABLES.items():
        schemas = declared.model_json_schema()["properties"]
        lines += [f"## {_HEADINGS.get(table, f'`[{table}]`')}\n", "| key | values | default | meaning | change |"]
        lines.append("|---" * 5 + "|")
        for key, field in FIELDS.items():
            parent, _, name = key.rpartition(".")
            if parent == table:
                cells = [f"`{name}`", _values(schemas[name]), _default(key), field.description]
                lines.append(f"| {' | '.join(map(str, cells))} | {_CHANGES[change_needed(key)]} |")
        lines.append("")
    return "\n".join(lines)


def _values(schema: dict[str, Any]) -> str:
    schema = schema.get("anyOf", [schema])[0]
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    bounds = ", ".join(f"{sign} {schema[bound]:g}" for bound, sign in _BOUNDS.items() if bound in schema)
    return f"{schema['type'].replace('object', 'table')} {bounds}".strip()


def _default(key: str) -> str:
    field, (table, _, name) = FIELDS[key], key.rpartition(".")
    if field.is_required():
        return "required"
    defaults = {method: each.model_fields[name].default for method, each in METHODS.items() if table == "method"}
    exceptions = [f"{_spelled(value)} for `{method}`" for method, value in defaults.items() if value != field.default]
    return "; ".join([_spelled(field.default), *exceptions])


def _spelled(value: Any) -> str:
    return "unset" if value is None else f"`{json.dumps(value)}`"


if __name__ == "__main__":
    print(reference_page(), end="")
