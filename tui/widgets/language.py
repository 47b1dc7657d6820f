"""The language of the screen. Text is written in English, and `chinese.toml` holds its translation."""

import os
import re
import tomllib
from functools import cache
from pathlib import Path

from pydantic.fields import FieldInfo
from rich.cells import cell_len
from textual.app import ComposeResult
from textual.widgets import Footer

from engine.settings.ranges import extra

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
    text = chinese()["phrases"].get(english, english) if _current == "zh" else english
    return text.format(**values) if values else text


def retell(message: str) -> str:
    """As `say`, for what was put into words outside the app."""
    if _current == "zh" and message not in chinese()["phrases"]:
        for english, translated in chinese()["messages"].items():
            if match := re.fullmatch(re.sub(r"\\{(\w+)\\}", r"(?P<\1>.+?)", re.escape(english)), message):
                return translated.format(**match.groupdict())
    return say(message)


def label_of(field: FieldInfo) -> str:
    return str(extra(field, "label_zh") if _current == "zh" else field.title)


@cache
def chinese() -> dict[str, dict[str, str]]:
    return tomllib.loads((Path(__file__).parents[1] / "chinese.toml").read_text(encoding="utf-8"))


class KeyHints(Footer):
    def __init__(self) -> None:
        super().__init__(show_command_palette=False, compact=True)

    def compose(self) -> ComposeResult:
        """Those that come last are left out where there is no room, but never the ways out."""
        keys, widths = list(super().compose()), []
        for key in keys:
            if description := getattr(key, "description", ""):
                key.description = say(description)  # type: ignore[attr-defined]
            widths.append(cell_len(f"{getattr(key, 'key_display', '')} {say(description)} ") * bool(description))
        is_kept = [getattr(key, "key", "") in _WAYS_OUT for key in keys]
        room = self.app.size.width - sum(width for width, kept in zip(widths, is_kept, strict=True) if kept)
        for key, width, kept in zip(keys, widths, is_kept, strict=True):
            room -= width * (not kept)
            if kept or room >= 0:
                yield key

    def on_resize(self) -> None:
        self.screen.refresh_bindings()
