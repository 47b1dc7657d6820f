"""JSON, JSONL and CSV rows with their values as written.

The loaders of `datasets` infer a type per column, which turns `007` into 7, `1.50` into 1.5, `NA` into a
missing value and `2024-01-02` into a timestamp. So these formats are parsed here.
"""

import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from pathlib import Path
from typing import Any, overload

from engine.core.control import Control
from engine.data.formats.csv_rows import csv_rows
from engine.data.formats.json_rows import json_row_texts, parse_row

Row = dict[str, Any]

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv", ".txt")
DATA_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet")


def suffix_of(path: Path) -> str:
    """That of what is inside, if it is gzipped."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def row_texts(path: Path, label: str, is_csv: bool, encoding: str, control: Control) -> Iterator[str]:
    """Each row as a JSON object."""
    if is_csv:
        return map(json.dumps, csv_rows(path, label, encoding, control))
    return json_row_texts(path, label, encoding, control)


Rows = Sequence[Row]


class StoredRows(Sequence[Row]):
    """Kept in a file of their own: they take no memory, and do not change when the original does."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._store = _Store(texts)
        self._chosen: Sequence[int] = range(len(self._store.ends) - 1)

    def __len__(self) -> int:
        return len(self._chosen)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> "StoredRows": ...

    def __getitem__(self, index: int | slice) -> "Row | StoredRows":
        if not isinstance(index, slice):
            return parse_row(self._store.text(self._chosen[index]))
        part = copy(self)
        part._chosen = self._chosen[index]
        return part

    def __iter__(self) -> Iterator[Row]:
        return map(parse_row, self.texts())

    def texts(self) -> Iterator[str]:
        return map(self._store.text, self._chosen)


class _Store:
    def __init__(self, texts: Iterable[str]) -> None:
        self._file, self.ends = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for text in texts:
            self.ends.append(self.ends[-1] + self._file.write(text.encode()))
        self._file.flush()

    def text(self, index: int) -> str:
        return os.pread(self._file.fileno(), self.ends[index + 1] - self.ends[index], self.ends[index]).decode()
