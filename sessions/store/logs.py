"""Append-only JSON lines. A last line that is not whole is one that a writer did not finish, and is ignored."""

import bisect
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, BinaryIO

import stringzilla

from engine.core.errors import InputError, writing
from engine.host.secrets import without_secrets
from sessions.store.atomic import set_aside

Row = dict[str, Any]

_BLOCK, _SEARCH_BLOCK = 1 << 16, 1 << 18


class Log:
    def __init__(self, path: Path, key: str = "step") -> None:
        """`key` is what every row has."""
        self.path, self._key = path, key

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def append(self, rows: Iterable[Row]) -> None:
        with writing(self.path), self.path.open("ab") as file:
            file.write("".join(map(self._line, rows)).encode())

    def _line(self, row: Row) -> str:
        return json.dumps(row, separators=(",", ":")) + "\n"

    def rows(self, offset: int = 0) -> Iterator[Row]:
        return (row for row, _ in self.rows_with_ends(offset))

    def rows_with_ends(self, offset: int) -> Iterator[tuple[Row, int]]:
        """Each row from a byte offset on, with the offset of the next."""
        with self._open() as file:
            end = offset if file.seek(0, os.SEEK_END) == offset else _end_of_whole_rows(file)
            file.seek(offset)
            while offset < end and (line := file.readline()).endswith(b"\n"):
                offset += len(line)
                yield self.parse(line), offset

    def row_at(self, offset: int) -> Row:
        """For an offset that is known to start a whole row. Unlike `rows`, it does not read the log's end first."""
        with self._open() as file:
            file.seek(offset)
            return self.parse(file.readline())

    def last(self) -> Row | None:
        with self._open() as file:
            end = _end_of_whole_rows(file)
            file.seek(_line_start(file, end - 1) if end else 0)
            return self.parse(file.readline()) if end else None

    def drop_torn_line(self) -> bool:
        with self._open() as file:
            end = _end_of_whole_rows(file)
        return self._truncate(end)

    def _truncate(self, size: int) -> bool:
        if longer := self.size() > size:
            os.truncate(self.path, size)
        return longer

    def _open(self) -> BinaryIO:
        return self.path.open("rb") if self.path.exists() else io.BytesIO()

    def parse(self, line: bytes) -> Row:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict) or self._key not in row:
            raise InputError(f"{self.path}: the line that begins {line[:60]!r} is damaged. Remove it.")
        return row


class StepLog(Log):
    """Rows in order of their `step`. A step is found by bisecting the file, so there is no index to go stale."""

    def _line(self, row: Row) -> str:
        """A row of the data may bring a secret, in its prompt or in a column for the rewards."""
        line = super()._line(row)
        return super()._line(without_secrets(json.loads(line))) if without_secrets(line) != line else line

    def last_step(self) -> int | None:
        return row["step"] if (row := self.last()) else None

    def at(self, step: int) -> Iterator[Row]:
        return takewhile(lambda row: row["step"] == step, self.rows(self._offset_of(step)))

    def samples(self, first: int, places: int, most: int) -> list[list[Row]]:
        """Up to `most` rows from each of some `places`, evenly spread from step `first` on. None comes twice."""
        start = self._offset_of(first)
        with self._open() as file:
            end = _end_of_whole_rows(file)
            ends = {_line_start(file, start + (end - start) * place // places) for place in range(places + 1)}
            samples = []
            for begin, stop in pairwise(sorted(ends)):
                file.seek(begin)
                lines = (file.readline() for _ in range(most) if file.tell() < stop)
                samples.append(list(map(self.parse, lines)))
        return samples

    def between(self, first: int | None, last: int | None) -> Iterator[Row]:
        return (self.parse(line) for line, _ in self.lines_between(first, last))

    def lines_between(
        self, first: int | None, last: int | None, containing: str = "", poll: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[bytes, int]]:
        """Those that hold `containing` in any case, and perhaps a few others, with their offsets."""
        offset, clue = self._offset_of(first or 0), bytes(_folded(bytearray(containing.encode())))
        end = self._offset_of(sys.maxsize if last is None else last + 1)
        with self._open() as file:
            while offset < end:
                poll()
                file.seek(offset)
                block = bytearray(min(_SEARCH_BLOCK, end - offset) - 1)
                file.readinto(block)  # type: ignore[attr-defined]
                block += file.readline()
                if block and _holds(_folded(block), clue):  # Most blocks end here, without a second look.
                    file.seek(offset)
                    yield from _lines_holding(file.read(len(block)), block, clue, offset)
                offset += len(block) or end

    def drop_after(self, step: int) -> bool:
        return self._truncate(self._offset_of(step + 1))

    def set_aside_after(self, step: int) -> Path | None:
        """As `drop_after`, but what is dropped is kept in a file."""
        if (end := self._offset_of(step + 1)) >= self.size():
            return None
        copy = set_aside(self.path.parent, self.path, end)
        self._truncate(end)
        return copy

    def copy_through(self, step: int, target: Path) -> None:
        remaining = self._offset_of(step + 1)
        with self._open() as source, target.open("wb") as copy:
            while chunk := source.read(min(remaining, _BLOCK)):
                remaining -= copy.write(chunk)

    def _offset_of(self, step: int) -> int:
        """Where the first row of `step` or later begins, or else where the whole lines end."""
        with self._open() as file:

            def step_at(offset: int) -> int:
                file.seek(_line_start(file, offset))
                return int(self.parse(file.readline())["step"])

            return bisect.bisect_left(range(_end_of_whole_rows(file)), step, key=step_at)


def _folded(text: bytearray) -> bytearray:
    """In place. One bit makes a capital small, several times faster than `lower`. It merges a few other signs too."""
    import numpy as np  # Commands that search nothing start faster without it.

    np.frombuffer(text, np.uint8)[:] |= 0x20
    return text


def _holds(text: bytearray, clue: bytes) -> bool:
    """Several times faster than `in`."""
    return not clue or bool(stringzilla.contains(text, clue))


def _lines_holding(block: bytes, folded: bytearray, clue: bytes, offset: int) -> Iterator[tuple[bytes, int]]:
    start = 0
    while start < len(block) and (position := folded.find(clue, start)) >= 0:
        begin, start = block.rfind(b"\n", 0, position) + 1, block.find(b"\n", position) + 1 or len(block)
        yield block[begin:start], offset + begin


def _end_of_whole_rows(file: BinaryIO) -> int:
    """After a power cut, a last line may have its line end and not its middle."""
    end = _line_start(file, file.seek(0, os.SEEK_END))
    start = file.seek(_line_start(file, end - 1) if end else 0)
    try:
        json.loads(file.read(end - start))
    except ValueError:
        return start
    return end


def _line_start(file: BinaryIO, offset: int) -> int:
    """The offset just after the last line end before `offset`."""
    while offset > 0:
        start = max(0, offset - _BLOCK)
        file.seek(start)
        if (position := file.read(offset - start).rfind(b"\n")) >= 0:
            return start + position + 1
        offset = start
    return 0
