"""Reads text as editors and spreadsheets save it, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

import chardet

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.progress import WatchedFile

_BLOCK, _SAMPLE_BYTES = 1 << 16, 1 << 15
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
_WINDOWS = [*(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))), "gb18030", "big5"]
# Signs alone, as in `10² – ½`, stay below this, and a few words of any language get above it.
_LEAST_CONFIDENCE = 0.03
# Bytes beyond ASCII, with the words on either side that tell their language.
_TELLING = re.compile(rb"[ -~]{0,30}(?:[\x80-\xff][ -~]{0,30})+")
_UNWATCHED = Control()


def check_encoding(name: str) -> str:
    try:
        "a".encode("utf-8" if name == "auto" else name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is no encoding. Write auto, or a name such as utf-8, cp1252 or gbk") from None
    return name


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


@contextmanager
def open_text(path: Path, encoding: str = "auto", control: Control = _UNWATCHED) -> Iterator[TextIO]:
    """Line ends are kept."""
    encoding = encoding_of(path, encoding, control)
    try:
        with _open_bytes(path, control) as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding, newline="")
    except UnicodeError as error:
        raise InputError(
            f"{path}, line {_first_bad_line(path, encoding, control)}: this is not text in {encoding}. "
            "Save it as UTF-8 or, if it is data, name its encoding in data.encoding, such as cp1252."
        ) from error


def encoding_of(path: Path, encoding: str = "auto", control: Control = _UNWATCHED) -> str:
    """In doubt it is UTF-8. That fails at the first byte that does not fit, where a code page would garble it."""
    if encoding != "auto":
        return codecs.lookup(encoding).name
    sample = _sample(path, control)
    found = chardet.detect(sample, include_encodings=_UNICODE + _WINDOWS, no_match_encoding=None, compat_names=False)
    name = found["encoding"] or "utf-8"
    text, western, central, utf_8 = (sample.decode(each, "replace") for each in (name, "cp1252", "cp1250", "utf-8"))
    if "\0" in text:
        raise InputError(f"{path}: this is not text in a known encoding. Save it as UTF-8.")
    if name in _UNICODE:
        return name
    if len(re.findall("[^\0-\x7f\ufffd]", utf_8)) >= utf_8.count("\ufffd"):  # It is UTF-8 with a damaged byte.
        return "utf-8"
    if found["confidence"] >= _LEAST_CONFIDENCE and text != western:
        return name
    return "cp1252" if western in (text, central) else "utf-8"


def _sample(path: Path, control: Control) -> bytes:
    """Plain ASCII, however much of it there is, says nothing of the encoding."""
    sample = b""
    with _open_bytes(path, control) as file:
        while len(sample) < _SAMPLE_BYTES and (block := file.read(_BLOCK)):
            if b"\0" in block or block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                return block
            if not (block := block + file.readline(1 << 24)).isascii():
                sample += b" ".join(_TELLING.findall(block)) + b"\n"
    return sample


@contextmanager
def _open_bytes(path: Path, control: Control) -> Iterator[IO[bytes]]:
    try:
        file = io.BufferedReader(WatchedFile(path, control), _BLOCK)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    try:
        with file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: this gzip file is damaged or cut short ({error}). Copy it again.") from error


def _first_bad_line(path: Path, encoding: str, control: Control) -> int:
    with _open_bytes(path, control) as file:
        try:
            lines = enumerate(io.TextIOWrapper(file, encoding, "replace"), 1)
            return next((number for number, line in lines if "\ufffd" in line), 1)
        except UnicodeError:  # It lacks the byte-order mark.
            return 1
