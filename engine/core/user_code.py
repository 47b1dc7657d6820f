"""A file of the user's together with the local files it needs, as text that can be stored and compared."""

import ast
import hashlib
import json
from functools import lru_cache
from pathlib import Path

from engine.core.errors import InputError

# Relative path to content. Bytes that are not UTF-8 are held as surrogates, and written back unchanged.
Code = dict[str, str]
_LITTER = (".DS_Store", "__MACOSX", "__pycache__")


def collect(file: Path, include: list[str]) -> Code:
    """The file, what it imports from its own folder, and the files that match `include`. Runs nothing."""
    if not file.is_file():
        raise InputError(f"The reward file {file} does not exist. Check the reward's or the environment's `file`.")
    folder = file.parent
    pending = [file]
    for pattern in include:
        check_inside(pattern)
        matches = (path for path in folder.glob(pattern) if path.is_file())
        pending += [path for path in matches if not is_litter(path.relative_to(folder).as_posix())]
    code: Code = {}
    while pending:
        path = pending.pop()
        if (name := path.relative_to(folder).as_posix()) not in code:
            code[name] = read_source(path)
            if path == file or path.suffix == ".py":
                pending += _local_imports(path, folder)
    return code


def is_litter(name: str) -> bool:
    """Whether this relative path is one of those that Finder or Python adds to folders and archives."""
    return any(part in _LITTER or part.startswith("._") for part in name.split("/"))


def digest(code: Code) -> str:
    return hashlib.sha256(json.dumps(code, sort_keys=True).encode()).hexdigest()


def read_source(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8", "surrogateescape")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def check_inside(name: str) -> None:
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
