"""Hidden files and folders that are being written or deleted, and the clearing of those that a killed process left.

A process holds a shared lock on a folder for as long as it has a partial in it. The system drops a dead process's
lock, so whoever gets the folder to itself knows that every partial there is abandoned.
"""

import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from engine.core.errors import writing

_PARTIAL = re.compile(r"\.(.*\.)?[0-9a-f]{8}\.partial", re.DOTALL)
_SECONDS_TO_OUTLAST_A_LISTING = 2.0


@contextmanager
def partial_of(path: Path) -> Iterator[Path]:
    """An unused name beside `path`. Whatever has that name is removed afterwards, and a full disk names `path`."""
    partial = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
    with _locked(path.parent, fcntl.LOCK_SH, _SECONDS_TO_OUTLAST_A_LISTING), writing(path):
        try:
            yield partial
        finally:
            _remove(partial)


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A temporary folder on the same disk as `folder`, which a kill does not leave there for good."""
    reclaim(folder)
    with partial_of(folder / "scratch") as scratch:
        scratch.mkdir(0o700)
        yield scratch


def reclaim(folder: Path) -> None:
    with suppress(OSError):
        with _locked(folder, fcntl.LOCK_EX) as is_alone:
            abandoned = [path for path in folder.iterdir() if _PARTIAL.fullmatch(path.name)] if is_alone else []
        for path in abandoned:
            _remove(path)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def _locked(folder: Path, kind: int, seconds: float = 0) -> Iterator[bool]:
    """Whether it got the lock. Where a disk has no locks, partials are still written, and never reclaimed."""
    with ExitStack() as stack:
        is_held, deadline = False, time.monotonic() + seconds
        with suppress(OSError):
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            while not (is_held := _try_lock(descriptor, kind)) and time.monotonic() < deadline:
                time.sleep(0.01)
        yield is_held


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
