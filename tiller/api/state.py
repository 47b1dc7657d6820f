"""Describes what a function reaches, so that the script's own can be compared with a fresh import of the stored file.

Each part is named by an expression, such as `Config.scale`, which a child process evaluates in that file.
"""

import ast
import contextlib
import enum
import hashlib
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from engine.workers import user_files
from engine.workers.child import Message, Parent
from tiller.api.definitions import as_import, is_installed, source_of

SCALARS = (type(None), str, bytes, bool, int, float)
_CONTAINERS = (dict, list, tuple, set, frozenset)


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
