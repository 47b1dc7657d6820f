"""The language of the screen. Text is written in English, and `chinese.toml` holds its translation."""

import os
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo
from rich.cells import cell_len
from textual.app import ComposeResult
from textual.widgets import Footer

from engine.core.declaration import extra
from engine.core.errors import Message

LANGUAGES = ("en", "zh")
_WAYS_OUT = ("question_mark", "b", "q", "escape")
_current = "en"


def language_of_locale() -> str:
    name = next(filter(None, map(os.environ.get, ("LC_ALL", "LC_MESSAGES", "LANG"))), "")
    return "zh" if name.lower().startswith("zh") else "en"


def language() -> str:
    return _current


def use_language(name: str) -> None:
    global _current
    _current = name


def say(english: str, **values: object) -> str:
    """In the screen's language, with `values` filled in. What has no translation stays as it is."""
    if isinstance(english, Message):
        values = {name: say(value) if isinstance(value, Message) else value for name, value in english.values.items()}
        english = english.key
    text = chinese().get(english, english) if _current == "zh" else english
    return text.format(**values) if values else text


def label_of(field: FieldInfo) -> str:
    return str(extra(field, "label_zh") if _current == "zh" else field.title)


@cache
def chinese() -> dict[str, str]:
    return tomllib.loads((Path(__file__).parents[1] / "chinese.toml").read_text(encoding="utf-8"))


class KeyHints(Footer):
    def __init__(self) -> None:
        super().__init__(show_command_palette=False, compact=True)

    def compose(self) -> ComposeResult:
        """Those that come last are left out where there is no room, but never the ways out."""
        keys: list[Any] = list(super().compose())  # Their class is private to Textual.
        for key in keys:
            key.description = say(key.description)
        widths = {key: cell_len(f"{key.key_display} {key.description} ") for key in keys}
        room = self.app.size.width - sum(widths[key] for key in keys if key.key in _WAYS_OUT)
        for key in keys:
            if key.key in _WAYS_OUT or (room := room - widths[key]) >= 0:
                yield key

    def on_resize(self) -> None:
        self.screen.refresh_bindings()
