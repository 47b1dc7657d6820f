"""Reads text as editors and spreadsheets save it."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from engine.core.errors import InputError

_BLOCK = 1 << 20
# UTF-32's marks begin as UTF-16's do.
_MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def open_text(path: Path) -> TextIO:
    """UTF-8, UTF-16 or UTF-32, or failing those Windows-1252. Line ends are kept."""
    try:
        return path.open(encoding=_encoding_of(path), newline="")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error


def _encoding_of(path: Path) -> str:
    head = next(_blocks(path), b"")
    stated = next((name for name, marks in _MARKS.items() if head.startswith(marks)), None) or _unmarked_utf_16(head)
    line = _first_bad_line(path, stated or "utf-8")
    if line is None:
        return stated or "utf-8-sig"
    # If part of it is UTF-8, reading a damaged rest as Windows-1252 would garble that part.
    is_partly_unicode = stated or not all(block.decode("utf-8", "ignore").isascii() for block in _blocks(path))
    if not is_partly_unicode and (line := _first_bad_line(path, "cp1252")) is None:
        return "cp1252"
    raise InputError(f"{path}, line {line}: this is not text in a known encoding. Save it as UTF-8.")


def _unmarked_utf_16(head: bytes) -> str | None:
    """Data and TOML begin in ASCII, where every other byte of it is 0."""
    firsts, seconds = head[0:8:2], head[1:8:2]
    if seconds and all(firsts) and not any(seconds):
        return "utf-16-le"
    return "utf-16-be" if seconds and all(seconds) and not any(firsts) else None


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in _blocks(path):
            text, is_binary, _ = decoder.decode(block).partition("\0")
            line += text.count("\n")
            if is_binary:
                return line
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            yield block
