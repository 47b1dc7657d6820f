"""Undoes what pandas and spreadsheets do to a cell: a blank written as NaN, and a list written as its text."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from engine.data.column_names import USUAL_NAMES, plain
from engine.data.formats.text_formats import Row
from engine.data.images import looks_like_image
from engine.data.rows.image_columns import may_name_images
from engine.data.rows.turns import is_chat_turn

_BEGINS_AS_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*(['"])(role|from)\1:\s*\1(system|user|human|assistant|gpt)\1,\s*\1(content|value)\1"""
)
# NumPy writes an array with spaces in place of commas. Python would join two strings so written into one.
_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[]}\d])(\s+(?=['"[{\d-]))?""")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def parsed(value: Any) -> Any:
    """A list or an object from its JSON or its Python text. Anything else stays as it is."""
    if not (isinstance(value, str) and (text := value.strip())[:1] + text[-1:] in ("[]", "{}")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_ITEM_END.sub(lambda end: f"{end[1]}, " if end[2] else end[1], text))
    return value


def restored(row: Row, columns: Collection[str]) -> Row:
    """Only in those columns, since a reward expects the others as they were written."""
    changed = [name for name, value in row.items() if name in columns and not _is_plain_text(value)]
    if not changed:
        return row
    cells = row | {name: _restored(row[name], name) for name in changed}
    texts = [name for name in changed if isinstance(row[name], str) and isinstance(cells[name], list)]
    # As the only messages of a row, a whole dialogue in its answer is the JSON that the model is to write.
    if len(texts) == 1 and plain(texts[0]) in USUAL_NAMES["answer"] and len(cells[texts[0]]) > 1:
        cells[texts[0]] = row[texts[0]]
    return cells


def _is_plain_text(value: Any) -> bool:
    return isinstance(value, str) and not value.lstrip().startswith(("[", "{"))


def _restored(value: Any, column: str) -> Any:
    if not isinstance(value, str):
        return _without_nan(value)
    if (inner := parsed(value)) is value:
        if _BEGINS_AS_MESSAGES.match(value):
            raise ValueError(f"its column '{column}' holds messages as text that is neither JSON nor a Python list")
        return value
    items = as_list(inner)
    if may_name_images(column) and all(map(looks_like_image, items)):
        return inner
    return _without_nan(inner) if items and all(map(is_chat_turn, items)) else value


def _without_nan(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_nan, value))
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    return None if value != value else value
