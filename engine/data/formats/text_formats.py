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
from pathlib import Path
from typing import Any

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


class StoredRows:
    """Kept in a file of their own: they take no memory, and do not change when the original does."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._file, self._ends = tempfile.TemporaryFile(), array("q", [0])  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for text in texts:
            self._ends.append(self._ends[-1] + self._file.write(text.encode()))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Row:
        return parse_row(self.text(index))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def text(self, index: int) -> str:
        return os.pread(self._file.fileno(), self._ends[index + 1] - self._ends[index], self._ends[index]).decode()


# The sequence is a list, or a data set in Arrow.
Rows = Sequence[Row] | StoredRows
