"""Reads text as editors and spreadsheets save it."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import chardet

from engine.core.errors import InputError

# Bytes of a sample, and of the ASCII that it keeps before its first other byte.
_BLOCK, _LEAD = 1 << 17, 1024
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# Among all that chardet knows, a short file is often taken for a rare one.
_CANDIDATES = {"auto": [*_UNICODE, "cp1252", "cp1251", "gb18030", "cp932", "big5"], "western": [*_UNICODE, "cp1252"]}


def check_encoding(name: str) -> str:
    try:
        "a".encode("utf-8" if name in _CANDIDATES else name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is no encoding. Write auto, or a name such as utf-8, cp1251 or gbk") from None
    return name


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


@contextmanager
def open_text(path: Path, encoding: str = "auto") -> Iterator[TextIO]:
    """Line ends are kept."""
    encoding = encoding_of(path, encoding)
    try:
        with path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline="") as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f"{path}, line {_first_bad_line(path, encoding)}: this is not text in {encoding}. "
            "Save it as UTF-8 or, if it is data, name its encoding in data.encoding."
        ) from error


def encoding_of(path: Path, encoding: str = "auto") -> str:
    try:
        with path.open("rb") as file:
            # Plain ASCII, however much of it comes first, says nothing of the encoding.
            blocks = iter(lambda: file.read(_BLOCK), b"")
            sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"") + file.read(_BLOCK)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    if encoding not in _CANDIDATES:
        return codecs.lookup(encoding).name
    if first := re.search(rb"[^\x01-\x7f]", sample):
        sample = sample[max(0, first.start() - _LEAD) :]
    detected = chardet.detect(
        sample,
        max_bytes=2 * _BLOCK,
        include_encodings=_CANDIDATES[encoding],
        no_match_encoding="utf-8",
        compat_names=False,
    )
    name = detected["encoding"] or "utf-8"
    if "\0" in sample.decode(name, "ignore"):
        raise InputError(f"{path}: this is not text in a known encoding. Save it as UTF-8.")
    return "utf-8" if name not in _UNICODE and _is_damaged_utf_8(sample) else name


def _is_damaged_utf_8(sample: bytes) -> bool:
    """Any byte is valid in a code page, so reading it in one would garble the sound part without a word."""
    text = sample.decode("utf-8", "replace")
    bad = text.count("\ufffd")
    sound_bytes = len(text.encode()) - len(text.encode("ascii", "ignore")) - 3 * bad
    return sound_bytes >= 2 * bad > 0


def _first_bad_line(path: Path, encoding: str) -> int:
    with path.open(encoding=encoding, errors="replace") as file:
        try:
            return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
        except UnicodeError:  # It lacks the byte-order mark.
            return 1
