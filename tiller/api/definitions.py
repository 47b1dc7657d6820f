"""Finds the source of a live function or class, and tells the user's own code from what is installed."""

import ast
import inspect
import linecache
import site
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from importlib.metadata import packages_distributions
from pathlib import Path
from types import CodeType
from typing import Any

import psutil

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_OWN_PACKAGES = ("engine", "presets", "sessions", "tiller", "tui")
# A disk may round a file's times by this much.
_SECONDS_OF_DOUBT = 2


class Unstorable(Exception):
    """The message is the cause, as a clause."""


def source_of(value: Any) -> str | None:
    """Unindented. A lambda has none, nor has what was made by `exec`."""
    found = value if inspect.isclass(value) else _as_now_written(value.__code__)
    try:
        source = inspect.getsource(found)
        is_nested = source[:1].isspace()
        tree: Any = ast.parse(f"if True:\n{source}" if is_nested else source)
    except (OSError, TypeError, SyntaxError):
        return None
    node = (tree.body[0] if is_nested else tree).body[0]
    if not isinstance(node, Definition) or node.name != getattr(found, "co_name", value.__name__):
        return None
    # Dedenting would change a string that spans lines, so such a definition is rewritten whole.
    plain = textwrap.dedent(source).rstrip()
    is_same = not plain[:1].isspace() and ast.dump(ast.parse(plain).body[0]) == ast.dump(node)
    return plain if is_same else ast.unparse(node)


def is_installed(module_name: str) -> bool:
    top = module_name.partition(".")[0]
    if top in sys.stdlib_module_names or top in _OWN_PACKAGES:
        return True
    if not (module := sys.modules.get(top)):
        return top in packages_distributions()
    # By its place, since a user's `utils` or `tests` may have a namesake among the packages.
    places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")]
    return top != "__main__" and any(Path(place).is_relative_to(folder) for place in places for folder in folders)


def as_import(value: Any) -> tuple[str, str] | None:
    """The module and the name by which an installed package offers it."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    return (module, name) if getattr(sys.modules.get(module), name, None) is value and is_installed(module) else None


def _as_now_written(code: CodeType) -> CodeType:
    """Python reads source from the disk when it is asked, so an edit since the import would pass for the function."""
    file = Path(code.co_filename)
    is_a_cell = linecache.cache.get(code.co_filename, ())[1:2] == (None,)
    if is_a_cell or not file.is_file() or file.stat().st_ctime < psutil.Process().create_time() - _SECONDS_OF_DOUBT:
        return code
    alike = [each for each in _compiled(code.co_filename, file.read_bytes()) if _meaning(each) == _meaning(code)]
    if not alike:
        raise Unstorable(f"{code.co_name} has been edited in {file.name} since it was imported. Reload or restart")
    return min(alike, key=lambda each: abs(each.co_firstlineno - code.co_firstlineno))


@lru_cache(maxsize=64)
def _compiled(file: str, source: bytes) -> list[CodeType]:
    def within(code: CodeType) -> Iterator[CodeType]:
        yield code
        for each in filter(inspect.iscode, code.co_consts):
            yield from within(each)

    try:
        return list(within(compile(source, file, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def _meaning(code: CodeType) -> object:
    """Without its place in the file."""
    constants = [_meaning(each) if inspect.iscode(each) else (type(each), each) for each in code.co_consts]
    return code.co_qualname, code.co_code, constants, code.co_names, code.co_varnames, code.co_freevars
