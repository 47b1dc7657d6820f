"""Describes a live function: its source, and what it reaches, to be compared with a fresh import of the stored file.

Each part is named by an expression, such as `Config.scale`, which a child process evaluates in that file.
"""

import ast
import contextlib
import enum
import hashlib
import importlib
import inspect
import linecache
import re
import site
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from functools import lru_cache
from importlib.metadata import packages_distributions
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import psutil

from engine.workers import user_files
from engine.workers.child import Message, Parent

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

_OWN_PACKAGES = ("engine", "presets", "sessions", "tiller", "tui")
# A disk may round a file's times by this much.
_SECONDS_OF_DOUBT = 2
SCALARS = (type(None), str, bytes, bool, int, float)
_CONTAINERS = (dict, list, tuple, set, frozenset)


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


def parts(path: str, value: Any, flattened: set[FunctionType], seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The value, and then all that is inside it. What the `flattened` functions close over is global in the file."""
    yield path, value
    if not isinstance(value, (*SCALARS, ModuleType, enum.Enum)) and id(value) not in seen and not as_import(value):
        seen.add(id(value))
        for step, inner in _inside(value, flattened):
            yield from parts(path + step, inner, flattened, seen)


def attributes(value: Any) -> dict[str, Any]:
    """Without those that Python itself keeps."""
    slots = [name for each in type(value).__mro__ for name in vars(each).get("__slots__", ())]
    own = {name: getattr(value, name) for name in slots if hasattr(value, name)} | dict(getattr(value, "__dict__", {}))
    return {
        name: each
        for name, each in own.items()
        if str(name).isidentifier() and (name[:2] != "__" or name == "__wrapped__" or inspect.isfunction(each))
    }


def fingerprint(value: Any) -> str:
    """Of the value itself. Its attributes are parts of their own."""
    return hashlib.sha256(ascii(_described(value, ())).encode()).hexdigest()


def closure_of(function: FunctionType) -> dict[str, Any]:
    filled = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # An empty cell raises.
            filled[name] = cell.cell_contents
    return filled


def _inside(value: Any, flattened: set[FunctionType]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if type(key) in SCALARS and not isinstance(each, SCALARS):
                yield f"[{key!r}]", each
    if inspect.isfunction(value):
        yield from ((f".{name}", getattr(value, name)) for name in ("__defaults__", "__kwdefaults__"))
        for place, name in enumerate(() if value in flattened else value.__code__.co_freevars):
            if name != "__class__" and name in (closure := closure_of(value)):
                yield f".__closure__[{place}].cell_contents", closure[name]
    is_open = _is_open(value)
    for name, each in attributes(value).items():
        if is_open or (name[0] != "_" and isinstance(each, SCALARS)):
            yield f".{name}", getattr(value, name, each) if inspect.isclass(value) else each
    if inspect.ismethod(value):
        yield from ((".__func__", value.__func__), (".__self__", value.__self__))


def _is_open(value: Any) -> bool:
    """Whether all of its attributes count. Those inside a library's object are its own business."""
    kind = value if inspect.isclass(value) else type(value)
    is_record = kind.__name__.endswith("Namespace") or hasattr(kind, "__dataclass_fields__")
    return is_record or "__wrapped__" in attributes(value) or kind is FunctionType or not is_installed(kind.__module__)


def _described(value: Any, within: tuple[int, ...]) -> object:
    kind = type(value).__name__
    if type(value) in SCALARS or id(value) in within:
        return value if type(value) in SCALARS else kind
    if isinstance(value, _CONTAINERS):
        items = value.items() if isinstance(value, dict) else value
        described = [_described(each, (*within, id(value))) for each in items]
        return kind, sorted(described, key=ascii) if isinstance(value, set | frozenset) else described
    if isinstance(value, enum.Enum):
        return kind, value.name, _described(value.value, within)
    if inspect.isfunction(value) and not is_installed(value.__globals__.get("__name__", "builtins")):
        tree: Any = ast.parse(source_of(value) or "def unknown(): pass")
        names = value.__code__.co_varnames[: value.__code__.co_argcount + value.__code__.co_kwonlyargcount]
        return value.__code__.co_name, names, [ast.dump(each) for each in tree.body[0].body]
    if inspect.isroutine(value) or isinstance(value, type | ModuleType):
        return kind, getattr(value, "__name__", "")
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if isinstance(value, Path):
        return kind, str(value.absolute())
    if hasattr(type(value), "__array_interface__") and hasattr(value, "tolist"):
        return kind, _described(value.tolist(), within)
    # By convention, a repr that is not in angle brackets gives the value.
    text = "" if _is_open(value) and attributes(value) else repr(value)
    return kind, "" if text.startswith("<") else re.sub(r" at 0x\w+", "", text)


def main() -> None:
    def handle(request: Message) -> Message:
        names, found = vars(user_files.load(Path(request["file"]))) | {"importlib": importlib}, []
        for path in request["paths"]:
            try:
                found.append(fingerprint(eval(path, names)))
            except (AttributeError, LookupError, TypeError, ValueError):
                found.append("")
        return {"fingerprints": found}

    Parent().serve(handle, lambda error, request: user_files.describe(error, Path(request["file"]).parent))
