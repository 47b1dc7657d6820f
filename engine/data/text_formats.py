"""JSON, JSONL and CSV rows with their values as written.

The loaders of `datasets` infer a type per column, which turns `007` into 7, `1.50` into 1.5, `NA` into a
missing value and `2024-01-02` into a timestamp. So these formats are parsed here.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.text_files import read_text

Row = dict[str, Any]

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv", ".txt")
_DELIMITERS = ",\t;|"
_SPACE = re.compile(r"[\s\ufeff]*")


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


def read_json_rows(path: Path, label: str) -> list[Row]:
    """Objects one after another, or an array of them, whatever the file's suffix."""
    text = read_text(path)
    values = list(_json_values(text, label))
    if len(values) == 1 and isinstance(values[0], dict):
        values = [_wrapped_rows(values[0])]
    rows = [row for value in values for row in (value if isinstance(value, list) else [value])]
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f'{label}, row {number}: a row must be an object, such as {{"prompt": "…"}}.')
    return rows


def _wrapped_rows(document: Row) -> list[Any]:
    """The rows of `{"data": [...]}`, or else the object as the only row."""
    wrapped = [document[key] for key in ("data", "rows") if isinstance(document.get(key), list)]
    return wrapped[0] if wrapped and all(isinstance(row, dict) for row in wrapped[0]) else [document]


def _json_values(text: str, label: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(parse_float=_parse_float)
    position = 0
    while (space := _SPACE.match(text, position)) and (position := space.end()) < len(text):
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            first_line = text.count("\n", 0, position) + 1
            begun = f" in the value begun on line {first_line}" if first_line != error.lineno else ""
            raise InputError(
                f"{label}, line {error.lineno}: this is not valid JSON ({error.msg}{begun}). Mend or remove it."
            ) from error
        yield value


def read_csv_rows(path: Path, label: str) -> list[Row]:
    """Every cell stays text."""
    text = read_text(path)
    if declared := re.match(r"sep=(.)\r?\n", text):  # Excel's way of naming the delimiter.
        delimiter, text = declared[1], "\n" + text[declared.end() :]
    else:
        delimiter = _delimiter(text)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # A space after the delimiter is layout if the header has it too, and otherwise part of the value.
    first = next((line for line in text[:65536].splitlines() if delimiter in line), "")
    is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        records = [(reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells)]
    except csv.Error as error:
        raise InputError(f"{label}, line {reader.line_num}: {error}. Check the quotes up to there.") from error
    if not records:
        return []
    (header_line, header), *body = _without_title(records)
    header = [name.strip() for name in header]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{label}, line {header_line}: two columns are named '{repeated[0]}'. Rename one.")
    width = max(index for index, name in enumerate(header) if name) + 1
    for line, cells in body:
        if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{label}, line {line}: {len(cells)} cells, but the header on line {header_line} has {width}. "
                f"Fill in what is missing, and put quotes around a cell that holds {delimiter!r}."
            )
    return [{name: cell for name, cell in zip(header, cells, strict=False) if name} for _, cells in body]


def _delimiter(text: str) -> str:
    """The one that splits the most of the first lines evenly, beginning soonest."""

    def evenness(delimiter: str) -> tuple[bool, bool, int]:
        sample = io.StringIO(text[:65536], newline="")
        widths = [len(cells) for cells in csv.reader(sample, delimiter=delimiter) if cells][:50] or [1]
        usual, count = Counter(widths).most_common(1)[0]
        return usual > 1, widths[0] == usual, count

    best = max(_DELIMITERS, key=evenness)
    return best if evenness(best)[0] else ","


def _without_title(records: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """Drop lines of one cell above a header whose cells all read as column names."""
    for index, (_, cells) in enumerate(records[:10]):
        filled = [cell.strip() for cell in cells if cell.strip()]
        if len(filled) > 1:
            is_header = all(re.fullmatch(r"[^\W\d][\w .-]{0,39}", cell) for cell in filled)
            return records[index:] if is_header else records
    return records
