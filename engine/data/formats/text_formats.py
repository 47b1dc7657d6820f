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
from itertools import chain
from pathlib import Path
from typing import Any, overload

from engine.data.formats.csv_rows import csv_rows
from engine.data.formats.json_rows import WrittenNumber as WrittenNumber
from engine.data.formats.json_rows import json_row_texts, parse_row

Row = dict[str, Any]

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv", ".txt")


def read_json_rows(path: Path, label: str, encoding: str = "auto") -> list[Row]:
    return list(map(parse_row, json_row_texts(path, label, encoding)))


def read_csv_rows(path: Path, label: str, encoding: str = "auto") -> list[Row]:
    return list(csv_rows(path, label, encoding))


def row_texts(path: Path, label: str, is_csv: bool, encoding: str) -> Iterator[str]:
    """Each row as a JSON object."""
    return map(json.dumps, csv_rows(path, label, encoding)) if is_csv else json_row_texts(path, label, encoding)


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

    @classmethod
    def joined(cls, parts: Sequence["StoredRows"]) -> "StoredRows":
        return cls(chain.from_iterable(map(part._store.text, part._chosen) for part in parts))


class _Store:
    def __init__(self, texts: Iterable[str]) -> None:
        self._file, self.ends = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for text in texts:
            self.ends.append(self.ends[-1] + self._file.write(text.encode()))
        self._file.flush()

    def text(self, index: int) -> str:
        return os.pread(self._file.fileno(), self.ends[index + 1] - self.ends[index], self.ends[index]).decode()
