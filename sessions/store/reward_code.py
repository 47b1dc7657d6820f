"""A reward file together with the local files it needs, as text that can be stored and compared."""

import ast
import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath

from engine.core.errors import InputError
from engine.host.home import home
from sessions.store.atomic import write_file

# Relative path to content. Bytes that are not UTF-8 are held as surrogates, and written back unchanged.
Code = dict[str, str]


def collect(file: Path, include: list[str]) -> Code:
    """The file, what it imports from its own folder, and the files that match `include`. Runs nothing."""
    if not file.is_file():
        raise InputError(f"The reward file {file} does not exist. Check the reward's `file`.")
    folder = file.parent
    pending = [file]
    for pattern in include:
        _check_inside(pattern)
        pending += [path for path in folder.glob(pattern) if path.is_file()]
    code: Code = {}
    while pending:
        path = pending.pop()
        if (name := path.relative_to(folder).as_posix()) not in code:
            code[name] = _read(path)
            if path == file or path.suffix == ".py":
                pending += _local_imports(path, folder)
    return code


def read_folder(folder: Path) -> Code:
    return {path.relative_to(folder).as_posix(): _read(path) for path in sorted(folder.rglob("*")) if path.is_file()}


def write_folder(folder: Path, code: Code) -> None:
    for name, text in code.items():
        _check_inside(name)
        write_file(folder / name, text.encode("utf-8", "surrogateescape"))


@contextmanager
def as_folder(code: Code) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tiller-rewards-") as name:
        write_folder(Path(name), code)
        yield Path(name).resolve()


def under(prefix: str | PurePosixPath, code: Code) -> Code:
    return {str(PurePosixPath(prefix, name)): text for name, text in code.items()}


def digest(code: Code) -> str:
    return hashlib.sha256(json.dumps(code, sort_keys=True).encode()).hexdigest()


def note_as_run(code: Code) -> None:
    """The user has had this code run, so a comparison may run it again unasked. Someone else's it may not."""
    with suppress(OSError):
        if not has_been_run(code):
            write_file(_note_of(code), b"")


def has_been_run(code: Code) -> bool:
    return not code or _note_of(code).exists()


def _note_of(code: Code) -> Path:
    return home() / "code-run" / digest(code)


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8", "surrogateescape")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def _check_inside(name: str) -> None:
    if not name or Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"'{name}' is not inside the reward file's folder. Move it there.")


@lru_cache(maxsize=256)  # The app looks for changed files every second.
def _imports(source: bytes) -> list[ast.Import | ast.ImportFrom]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    except (SyntaxError, ValueError):
        return []  # Running it will say what is wrong.


def _local_imports(path: Path, folder: Path) -> list[Path]:
    modules: list[tuple[Path, list[str]]] = []
    for node in _imports(path.read_bytes()):
        if isinstance(node, ast.Import):
            modules += [(folder, alias.name.split(".")) for alias in node.names]
        elif node.level <= len(path.relative_to(folder).parts):
            base = path.parents[node.level - 1] if node.level else folder
            package = node.module.split(".") if node.module else []
            modules += [(base, [*package, alias.name]) for alias in node.names]
    stems = [base.joinpath(*parts[: end + 1]) for base, parts in modules for end in range(len(parts))]
    return [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()]
