"""Stores the user's code in folders, and remembers which of it has been run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from engine.core.user_code import Code as Code
from engine.core.user_code import check_inside, is_litter, read_source
from engine.core.user_code import collect as collect
from engine.core.user_code import digest as digest
from engine.host.home import home
from sessions.store.atomic import write_file


def read_folder(folder: Path) -> Code:
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return {name: read_source(path) for name, path in files.items() if not is_litter(name)}


def write_folder(folder: Path, code: Code) -> None:
    for name, text in code.items():
        check_inside(name)
        write_file(folder / name, text.encode("utf-8", "surrogateescape"))


@contextmanager
def as_folder(code: Code) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tiller-rewards-") as name:
        write_folder(Path(name), code)
        yield Path(name).resolve()


def under(prefix: str | PurePosixPath, code: Code) -> Code:
    return {str(PurePosixPath(prefix, name)): text for name, text in code.items()}


def note_as_run(code: Code) -> None:
    """The user has had this code run, so a comparison may run it again unasked. Someone else's it may not."""
    with suppress(OSError):
        if not has_been_run(code):
            write_file(_note_of(code), b"")


def has_been_run(code: Code) -> bool:
    return not code or _note_of(code).exists()


def _note_of(code: Code) -> Path:
    return home() / "code-run" / digest(code)
