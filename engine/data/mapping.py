"""Applies `data.map` in a child process. Each session keeps its result, so that it resumes on the same rows."""

import base64
import hashlib
import io
import json
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.events import Notice
from engine.core.progress import Meter, WatchedFile, watched
from engine.core.user_code import Code, collect, digest
from engine.data.formats.text_formats import Row, Rows, StoredRows
from engine.data.map_child import BYTES
from engine.host.home import private_folder
from engine.host.partials import scratch_in
from engine.settings.data import DataSettings, OneSource
from engine.workers.worker import Worker, WorkerError, WorkerLost, WorkerTimeout

# For one row, or for the file's imports.
MOST_SECONDS = 120.0
# In the home folder.
FOLDER = "mapped"


class MappedRows(StoredRows):
    """JSON has no bytes, so an embedded image is kept as text until its row is read."""

    def __getitem__(self, index: int) -> Row:
        return dict(json.loads(self.text(index), object_hook=_with_bytes))


def code_of_map(data: DataSettings) -> tuple[Path, str, Code]:
    """Its file, its function, and all the code that it needs. Nothing is run."""
    name, _, function = (data.map or "").rpartition(":")
    if not (file := Path(name)).is_file():
        raise InputError(f"data.map: {file} does not exist. Check the path.")
    return file, function, collect(file, data.map_include or [])


def owner_of(data: DataSettings) -> str:
    """It marks the results of one session's copy of a map, which its forks share."""
    return _start_of_key(*code_of_map(data)).hexdigest()[:16]


def _start_of_key(file: Path, function: str, code: Code) -> "hashlib._Hash":
    return hashlib.sha256(f"{digest(code)} {file.name} {function} {file.stat().st_mtime_ns}".encode())


def mapped(rows: Rows, data: OneSource, limit: int | None, control: Control) -> tuple[Rows, set[str]]:
    """With the names of the columns that the map was given."""
    file, function, code = code_of_map(data)
    cache, count, names = private_folder(FOLDER), min(len(rows), limit or len(rows)), set[str]()
    # Nothing can tell all that a map depends on, so only the session that ran it gets its result again. Each session
    # writes its own copy of the code, and the time of that tells them apart.
    is_sessions = (file.parent.parent.parent / "session.toml").is_file()
    key = _start_of_key(file, function, code)
    with scratch_in(cache) as scratch:
        with (scratch / "given").open("wb") as lines:
            for row in watched(islice(rows, count), control, "preparing the rows", count):
                key.update(line := json.dumps(row, default=_as_json).encode() + b"\n")
                lines.write(line)
                names.update(row)
        kept = cache / key.hexdigest()[:32]
        if not (is_sessions and kept.exists()):
            _run_child(file, function, scratch, count, data.source, control)
            if is_sessions:
                _keep(scratch / "mapped", kept, control)
        if is_sessions:
            kept.with_suffix(f".{owner_of(data)}").touch()
        with (kept if is_sessions else scratch / "mapped").open(encoding="utf-8") as texts:
            stored = MappedRows(watched(map(str.strip, texts), control, "storing the rows", count))
    if count and not len(stored):
        raise InputError(
            f"data.map: {function}() returned None for every row of {data.source}, which drops it. Return the row."
        )
    if len(stored) < count:
        control.emit(Notice(f"data.map dropped {count - len(stored)} of the {count} rows of {Path(data.source).name}."))
    return stored, names


def _keep(result: Path, link: Path, control: Control) -> None:
    """Sessions that got the same rows share one file."""
    with io.BufferedReader(WatchedFile(result, control)) as file:
        name = f"{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}.jsonl"
    result.replace(link.with_name(name))
    result.symlink_to(name)
    result.replace(link)


def _run_child(file: Path, function: str, scratch: Path, count: int, source: str, control: Control) -> None:
    request = {"file": str(file), "function": function, "scratch": str(scratch)}
    meter = Meter(control, "mapping the rows")
    try:
        with closing(Worker("engine.data.map_child")) as worker:
            worker.call(request, MOST_SECONDS, control, lambda part: meter.update(part["done"], count))
    except WorkerError as error:
        if not (done := scratch / "done").exists():
            raise InputError(f"data.map: {file.name} could not be used: {str(error).rstrip('.')}.") from error
        place = f"on row {done.stat().st_size + 1} of {source}"
        if isinstance(error, WorkerTimeout):
            raise InputError(f"data.map: {function}() took over {MOST_SECONDS:g} s {place}.") from error
        if isinstance(error, WorkerLost):
            raise InputError(f"data.map: {error} {place}.") from error
        raise InputError(f"data.map: {function}() failed {place}: {str(error).rstrip('.')}.") from error


def _as_json(value: Any) -> Any:
    return {BYTES: base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def _with_bytes(value: dict[str, Any]) -> Any:
    return base64.b64decode(value[BYTES]) if BYTES in value else value
