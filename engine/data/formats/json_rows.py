"""The rows of a JSON or JSONL file, one at a time, each as the text that it was written as."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from engine.core import limits
from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.text_files import open_text

_BLOCK = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")
_HALF, _ESCAPED_HALF = re.compile("[\ud800-\udfff]"), re.compile(r"\\u[dD][89a-fA-F]")
_WRAPPERS = ("data", "rows")
# An error this near the end of what has been read may only be a word cut in two.
_LONGEST_WORD = 16


class WrittenNumber(float):
    """A JSON number that Python would spell differently, such as `1.50` or `1e3`."""

    written: str

    def __str__(self) -> str:
        return self.written


def _parse_float(text: str) -> float:
    if repr(float(text)) == text:
        return float(text)
    number = WrittenNumber(text)
    number.written = text
    return number


_DECODER = json.JSONDecoder(parse_float=_parse_float)


def parse_row(text: str) -> dict[str, Any]:
    row: dict[str, Any] = _DECODER.raw_decode(text)[0]
    return row


def json_row_texts(path: Path, label: str, encoding: str, control: Control) -> Iterator[str]:
    """Objects one after another, an array of them, or `{"data": [...]}`, whatever the file's suffix."""
    with open_text(path, encoding, control) as file:
        wrapper = _Reader(file, label).wrapper()
        for number, text in enumerate(_Reader(file, label).rows(wrapper), 1):
            if not text.startswith("{"):
                raise InputError(f'{label}, row {number}: a row must be an object, such as {{"prompt": "…"}}.')
            if half := _half_of_a_character(text):
                raise InputError(
                    f"{label}, row {number}: {half!a} is half of a character, as when text is cut in the middle of an "
                    "emoji. No model can read it. Remove it."
                )
            yield text


def _half_of_a_character(row_text: str) -> str | None:
    if not _ESCAPED_HALF.search(row_text):
        return None
    half = _HALF.search(json.dumps(json.loads(row_text), ensure_ascii=False))
    return half and half[0]


class _Reader:
    def __init__(self, file: TextIO, label: str) -> None:
        file.seek(0)
        self._file, self._label = file, label
        self._text, self._position, self._lines_dropped = "", 0, 0

    def wrapper(self) -> str | None:
        """The key that holds the rows, if the file is a single object and has one."""
        if self._peek() != "{" or not any(f'"{name}"' in self._text for name in _WRAPPERS):
            return None
        holding = []
        for key in self._keys():
            is_list = self._peek() == "["
            if {text[0] for text in self._values()} <= {"{"} and is_list:
                holding.append(key)
        return None if self._peek() else next((name for name in _WRAPPERS if name in holding), None)

    def rows(self, wrapper: str | None) -> Iterator[str]:
        if wrapper:
            yield from (text for key in self._keys() for text in self._values() if key == wrapper)
        while self._peek():
            yield from self._values()

    def _values(self) -> Iterator[str]:
        """The next one, or the elements of it if it is an array."""
        if self._peek() == "[":
            yield from (self._value() for _ in self._members("[", "]"))
        else:
            yield self._value()

    def _keys(self) -> Iterator[str]:
        """The caller reads each one's value."""
        for _ in self._members("{", "}"):
            key = json.loads(self._value())
            self._expect(":")
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self._peek() != closing:
            yield
            while self._peek() != closing:
                self._expect(",")
                yield
        self._position += 1

    def _expect(self, sign: str) -> None:
        if self._peek() != sign:
            raise self._invalid(self._position, f"Expecting {sign!r}")
        self._position += 1

    def _peek(self) -> str:
        while space := _SPACE.match(self._text, self._position):
            self._position = space.end()
            if self._position < len(self._text) or not self._read_more():
                break
        return self._text[self._position : self._position + 1]

    def _value(self) -> str:
        self._peek()
        while True:
            try:
                end = _DECODER.raw_decode(self._text, self._position)[1]
                if end + _LONGEST_WORD < len(self._text) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_WORD >= len(self._text)
                if not (may_be_cut and self._read_more()):
                    raise self._invalid(error.pos, error.msg) from error
            except (RecursionError, ValueError) as error:
                raise self._invalid(self._position, "it is nested too deeply, or a number is too long") from error
        self._check_size(end)
        text, self._position = self._text[self._position : end], end
        return text

    def _read_more(self) -> bool:
        """As much again as is waiting, so that a long row is parsed only a few times. At the end, nothing moves."""
        self._check_size(len(self._text) - _LONGEST_WORD)
        if more := self._file.read(max(_BLOCK, len(self._text) - self._position)):
            self._lines_dropped += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _check_size(self, end: int) -> None:
        if end - self._position > limits.MOST_ROW_CHARACTERS:
            raise InputError(f"{self._label}, line {self._line(self._position)}: {limits.ROW_TOO_LARGE}. Remove it.")

    def _line(self, position: int) -> int:
        return self._lines_dropped + self._text.count("\n", 0, position) + 1

    def _invalid(self, position: int, cause: str) -> InputError:
        line, first_line = self._line(position), self._line(self._position)
        begun = f" in the value begun on line {first_line}" if first_line != line else ""
        return InputError(f"{self._label}, line {line}: this is not valid JSON ({cause}{begun}). Mend or remove it.")
