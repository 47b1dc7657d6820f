"""Writes that either happen whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from engine.core.errors import InputError

PARTIAL_SUFFIX = ".partial"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _replacing(path, partial := _partial_of(path)):
        partial.write_bytes(content)


@contextmanager
def new_file(path: Path) -> Iterator[TextIO]:
    """As `write_file`, for text that is too large to hold."""
    partial = _partial_of(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise InputError(f"{path} cannot be created: {error.strerror}.") from error
    with _replacing(path, partial), partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        yield file


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` once it is whole. `path` must be absent or empty."""
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not an empty folder. Choose another.")
    if path == Path.cwd():
        raise InputError(f"{path} is the working directory. Name a new folder inside it.")
    partial = _partial_of(path)
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{path} cannot be created: {error.strerror}.") from error
    try:
        yield partial
        for file in partial.rglob("*"):
            sync(file)
        partial.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def _replacing(path: Path, partial: Path) -> Iterator[None]:
    """`partial` becomes `path` if the block ends well, and is removed if not."""
    try:
        yield
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _partial_of(path: Path) -> Path:
    """A name that no file of the user's has."""
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
