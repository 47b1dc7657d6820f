"""Writes that happen whole or not at all, and lose nothing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TextIO

from safetensors import SafetensorError

from engine.core.errors import InputError
from engine.host.partials import partial_of, reclaim


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def new_file(path: Path) -> Iterator[TextIO]:
    """As `write_file`, for text that is too large to hold."""
    _prepare_parent(path)
    with _replacing(path) as partial:
        with _creating(path):
            partial.touch()
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file


@contextmanager
def new_folder(path: Path, mode: int = 0o700) -> Iterator[Path]:
    """A folder to fill, which becomes `path` once it is whole. `path` must be absent or empty.

    It is private to its owner, unless `mode` says otherwise.
    """
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not an empty folder. Choose another.")
    if path == Path.cwd():
        raise InputError(f"{path} is the working directory. Name a new folder inside it.")
    _prepare_parent(path)
    with partial_of(path) as partial:
        with _creating(path):
            partial.mkdir(mode)
        try:
            yield partial
        except (RuntimeError, SafetensorError):
            _check_room(partial)
            raise
        for file in partial.rglob("*"):
            sync(file)
        partial.rename(path)
        sync(path.parent)


def set_aside(session_folder: Path, file: Path, offset: int = 0) -> Path:
    """Keeps what would be overwritten or cut: the file from `offset` on, under a name that nothing has yet."""
    folder = session_folder / "set-aside"
    folder.mkdir(exist_ok=True)
    copy = next(path for number in count(1) if not (path := folder / f"{number}-{file.name}").exists())
    with file.open("rb") as source, copy.open("xb") as target:
        source.seek(offset)
        shutil.copyfileobj(source, target)
    return copy


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    with partial_of(path) as partial:
        yield partial
        sync(partial)
        partial.replace(path)


def _prepare_parent(path: Path) -> None:
    reclaim(path.parent)
    with _creating(path):
        path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def _creating(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be created: {error.strerror}.") from error


def _check_room(folder: Path) -> None:
    """MLX does not say why it could not write. If the disk is the cause, this raises an error that does."""
    largest = max(folder.glob("*.safetensors"), key=lambda file: file.stat().st_size, default=folder / "room")
    with largest.open("ab") as file:
        file.write(bytes(1 << 20))
