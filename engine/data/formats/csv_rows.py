"""The rows of a delimited file, one at a time. Every cell stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from engine.core import limits
from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.text_files import open_text
from engine.data.column_names import is_known_name

_DELIMITERS = ",\t;|"
_SAMPLE_CHARACTERS = 65536
_MOST_TITLE_LINES = 10

csv.field_size_limit(limits.MOST_ROW_CHARACTERS)


def csv_rows(path: Path, label: str, encoding: str, control: Control) -> Iterator[dict[str, str]]:
    with open_text(path, encoding, control) as file:
        sample = file.read(_SAMPLE_CHARACTERS)
        file.seek(0)
        declared = re.match(r"sep=(.)\r?\n", sample)  # Excel's way of naming the delimiter.
        delimiter, skipped = (declared[1], 1) if declared else (_delimiter(sample), 0)
        # A space after the delimiter is layout if the header has it too, and otherwise part of the value.
        first = next((line for line in sample.splitlines()[skipped:] if delimiter in line), "")
        is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
        records = islice(_records(file, label, delimiter, is_spaced), skipped, None)
        if not (top := _without_title(list(islice(records, _MOST_TITLE_LINES)))):
            return
        header_line, header = top[0][0], [name.strip() for name in top[0][1]]
        if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
            raise InputError(f"{label}, line {header_line}: two columns are named '{repeated[0]}'. Rename one.")
        width = max(index for index, name in enumerate(header) if name) + 1
        for line, cells in chain(top[1:], records):
            if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{label}, line {line}: {len(cells)} cells, but the header on line {header_line} has {width}. "
                    f"Fill in what is missing, and put quotes around a cell that holds {delimiter!r}."
                )
            yield {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _records(file: TextIO, label: str, delimiter: str, is_spaced: bool) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with its last line's number."""
    room = limits.MOST_ROW_CHARACTERS

    def lines() -> Iterator[str]:
        nonlocal room
        while line := file.readline(room + 1):
            if (room := room - len(line)) < 0:
                raise InputError(f"{label}, line {reader.line_num + 1}: {limits.ROW_TOO_LARGE}. Check its quotes.")
            yield line

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            room = limits.MOST_ROW_CHARACTERS
            if any(cell.strip() for cell in cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{label}, line {reader.line_num}: {error}. Check the quotes up to there.") from error


def _delimiter(text: str) -> str:
    """The one that splits the most of the first lines evenly, beginning soonest."""

    def evenness(delimiter: str) -> tuple[bool, bool, int]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        records = list(enumerate(islice(filter(None, reader), 50))) or [(0, [""])]
        widths = [len(cells) for _, cells in records]
        usual, count = Counter(widths).most_common(1)[0]
        # Under a header of one column, it is only part of the text.
        return usual > 1 and len(_without_title(records)[0][1]) > 1, widths[0] == usual, count

    best = max(_DELIMITERS, key=evenness)
    return best if evenness(best)[0] else ","


def _without_title(records: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """Drop lines of one cell above a header whose cells all read as column names."""
    for index, (_, cells) in enumerate(records):
        filled = [cell.strip() for cell in cells if cell.strip()]
        if len(filled) > 1:
            is_header = all(re.fullmatch(r"[^\W\d][\w .-]{0,39}", cell) for cell in filled)
            is_one_column = is_known_name(records[0][1][0]) and not any(map(is_known_name, filled))
            return records[index:] if is_header and not is_one_column else records
    return records
