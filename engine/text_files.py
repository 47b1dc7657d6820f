"""Reads text as editors and spreadsheets save it."""

import codecs
from pathlib import Path

from engine.errors import InputError


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 with its byte-order mark, or failing those Windows-1252. Line ends are kept."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in raw:
        encodings = []
    elif raw.startswith(codecs.BOM_UTF8) or not raw.decode("utf-8", "ignore").isascii():
        # Part of it is UTF-8, so reading a damaged rest as Windows-1252 would garble that part.
        encodings = ["utf-8-sig"]
    else:
        encodings = ["utf-8", "cp1252"]
    where = ""
    for encoding in encodings:
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            where = f", line {line}"
    raise InputError(f"{path}{where}: this is not text in a known encoding. Save it as UTF-8.")
