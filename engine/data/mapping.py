"""Applies `data.map` in a child process, and keeps the result for as long as the code and the rows are the same."""

import base64
import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, overload

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice, Progress
from engine.core.user_code import Code, collect, digest
from engine.data.formats.text_formats import Row, Rows, StoredRows
from engine.data.map_child import BYTES
from engine.host.home import home
from engine.host.secrets import without_secrets
from engine.settings.data import DataSettings, OneSource

# For one row, or for the file's imports.
MOST_SECONDS = 120.0
_POLL_SECONDS = 0.02


class MappedRows(Sequence[Row]):
    """JSON has no bytes, so an embedded image is kept as text until its row is read."""

    def __init__(self, stored: StoredRows, is_from_arrow: bool) -> None:
        self._stored = stored
        if is_from_arrow:  # Stating its columns says that its objects are padded with nulls.
            self.column_names = list(dict.fromkeys(name for row in stored for name in row))

    def __len__(self) -> int:
        return len(self._stored)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        rows: Row | Sequence[Row] = _with_bytes(
            self._stored[index] if isinstance(index, int) else [*self._stored[index]]
        )
        return rows


def code_of_map(data: DataSettings) -> tuple[Path, str, Code]:
    """Its file, its function, and all the code that it needs. Nothing is run."""
    name, _, function = (data.map or "").rpartition(":")
    if not (file := Path(name)).is_file():
        raise InputError(f"data.map: {file} does not exist. Check the path.")
    return file, function, collect(file, data.map_include or [])


def mapped(rows: Rows, data: OneSource, limit: int | None, control: Control) -> Rows:
    file, function, code = code_of_map(data)
    (cache := home() / "mapped").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache, prefix=".") as scratch:
        given, key, count = (
            Path(scratch) / "given",
            hashlib.sha256(f"{digest(code)} {file.name} {function}".encode()),
            0,
        )
        with given.open("wb") as lines:
            for count, row in enumerate(islice(rows, limit), 1):  # noqa: B007 (the last is the count)
                key.update(line := json.dumps(row, default=_as_json).encode() + b"\n")
                lines.write(line)
        if not (result := cache / f"{key.hexdigest()[:32]}.jsonl").exists():
            _run_child(file, function, Path(scratch), count, data.source, control)
            (Path(scratch) / "mapped").replace(result)
    with result.open(encoding="utf-8") as texts:
        stored = StoredRows(map(str.strip, texts))
    if count and not len(stored):
        raise InputError(
            f"data.map: {function}() returned None for every row of {data.source}, which drops it. Return the row."
        )
    if len(stored) < count:
        control.emit(Notice(f"data.map dropped {count - len(stored)} of the {count} rows of {Path(data.source).name}."))
    return MappedRows(stored, is_from_arrow=bool(getattr(rows, "column_names", None)))


def _run_child(file: Path, function: str, scratch: Path, count: int, source: str, control: Control) -> None:
    """It adds a byte to `done` for each row, and writes `error` if it fails."""
    (done_path := scratch / "done").touch()
    program, nothing = Path(__file__).with_name("map_child.py"), subprocess.DEVNULL
    command = [sys.executable, "-P", "-B", str(program), str(file), function, str(scratch)]
    environment, done, deadline = os.environ | {"PYTHONHASHSEED": "0"}, -1, 0.0
    with subprocess.Popen(
        command, stdin=nothing, stdout=nothing, stderr=nothing, env=environment, start_new_session=True
    ) as child:
        try:
            while child.poll() is None:
                if done != (done := done_path.stat().st_size):
                    deadline = time.monotonic() + MOST_SECONDS
                    control.emit(Progress("mapping the rows", done, count))
                elif time.monotonic() > deadline:
                    raise InputError(
                        f"data.map: {function}() took over {MOST_SECONDS:g} s on row {done + 1} of {source}."
                    )
                control.poll()
                time.sleep(_POLL_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
    if (error := scratch / "error").exists():
        row, cause = json.loads(error.read_bytes())
        where = f"{function}() failed on row {row} of {source}" if row else f"{file.name} could not be used"
        raise InputError(f"data.map: {where}: {without_secrets(cause).rstrip('.')}.")
    if (done := done_path.stat().st_size) < count or not (scratch / "mapped").exists():
        raise InputError(f"data.map: its process ended with status {child.returncode} on row {done + 1} of {source}.")


def _as_json(value: Any) -> Any:
    return {BYTES: base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def _with_bytes(value: Any) -> Any:
    if isinstance(value, dict):
        return (
            base64.b64decode(value[BYTES])
            if BYTES in value
            else {key: _with_bytes(each) for key, each in value.items()}
        )
    return list(map(_with_bytes, value)) if isinstance(value, list) else value
