"""Turns a function of a script or a notebook into a file that works without it.

The file holds the function's source and whatever that refers to: imports, constants, and the user's other functions
and classes. Nothing is pickled, so the file can be read and edited like any reward's.
"""

import ast
import builtins
import inspect
import re
import site
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from engine.core.errors import InputError
from engine.core.user_code import Code, collect

_LONGEST_CONSTANT = 1_000_000
_OWN_PACKAGES = ("engine", "presets", "sessions", "tiller", "tui")


class _Unstorable(Exception):
    pass


def stored_function(function: Callable[..., Any], suffix: str) -> tuple[str, str, Code]:
    """The name of its file and its own, and that file together with the user's modules that it imports."""
    name, writer = getattr(function, "__name__", type(function).__name__), _Writer()
    try:
        if name == "<lambda>":
            raise _Unstorable("it is a lambda. Write it with def")
        if not inspect.isroutine(inspect.unwrap(function)):
            raise _Unstorable("it is an object, whose state has no source. Write a function with def")
        writer.add(name, function)
    except _Unstorable as error:
        raise InputError(
            f"The function {name} cannot be stored in the session, which must outlast this script: {error}."
        ) from None
    file = f"{name}_{suffix}.py"
    return file, name, writer.modules | {file: writer.text()}


class _Writer:
    def __init__(self) -> None:
        self.modules: Code = {}
        self._values: dict[str, Any] = {}
        self._imports: list[str] = []
        self._definitions: list[str] = []

    def text(self) -> str:
        imports = sorted(set(self._imports), key=lambda line: (not line.startswith("from __future__"), line))
        return "\n\n\n".join(filter(None, ["\n".join(imports), *self._definitions])) + "\n"

    def add(self, name: str, value: Any) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise _Unstorable(f"it needs two different things that are both named {name}. Rename one")
            return
        self._values[name] = value
        if isinstance(value, ModuleType):
            self._take_module(value.__name__)
            self._imports.append(f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif imported := _as_import(value):
            self._imports.append(f"from {imported[0]} import {imported[1]}" + f" as {name}" * (name != imported[1]))
        elif inspect.ismethod(value):
            raise _Unstorable(f"{name} is a method of an object, whose state has no source. Write a function with def")
        elif inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)):
            self._add_source(name, value)
        else:
            self._definitions.append(f"{name} = {self._spelled(name, value)}")

    def _add_source(self, name: str, value: Any) -> None:
        inner = value if inspect.isclass(value) else inspect.unwrap(value)
        try:
            source = inspect.getsource(inner)
            # Dedenting would change a string that spans lines, so an indented definition is rewritten whole.
            nested = source[:1].isspace()
            tree = ast.parse(f"if True:\n{source}" if nested else source)
        except (OSError, TypeError, SyntaxError):
            raise _Unstorable(
                f"Python has no source for {name}. Define it in a file, or in a notebook's cell"
            ) from None
        [node] = tree.body[0].body if nested and isinstance(tree.body[0], ast.If) else tree.body
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) or node.name != inner.__name__:
            raise _Unstorable(f"{name} is a lambda. Write it with def")
        if value is not inner and not node.decorator_list:
            raise _Unstorable(f"{name} was wrapped by a call. Write the wrapper as a decorator, with @")
        plain = textwrap.dedent(source).rstrip()
        source = (
            plain
            if not plain[:1].isspace() and ast.dump(ast.parse(plain).body[0]) == ast.dump(node)
            else ast.unparse(node)
        )
        self._values.setdefault(node.name, value)
        known = _visible_to(inner)
        if "annotations" in known and getattr(known["annotations"], "compiler_flag", None):
            self._imports.append("from __future__ import annotations")
        for used in _free_names(source, name):
            if used in known and not (used == node.name or used.startswith("__")):
                self.add(used, known[used])
            elif used not in (node.name, *dir(builtins)) and not used.startswith("__") and "annotations" not in known:
                raise _Unstorable(f"{name} uses {used}, which is not defined where it can be found")
        for each in ast.walk(node):
            if isinstance(each, ast.Import | ast.ImportFrom):
                for module in (
                    [each.module or ""] if isinstance(each, ast.ImportFrom) else [alias.name for alias in each.names]
                ):
                    self._take_module(module)
            elif isinstance(each, ast.Attribute) and isinstance(each.value, ast.Name):
                parent = known.get(each.value.id)  # `import os.path` binds only `os`.
                if (
                    isinstance(parent, ModuleType)
                    and (whole := f"{parent.__name__}.{each.attr}") in sys.modules
                    and each.value.id == parent.__name__
                ):
                    self._imports.append(f"import {whole}")
        self._definitions.append(source + f"\n\n\n{name} = {node.name}" * (name != node.name))

    def _take_module(self, name: str) -> None:
        """One of the user's own is copied, with what it imports from beside it."""
        top = name.partition(".")[0]
        if top in ("__main__", ""):
            raise _Unstorable("it imports from the script itself, or by a relative name")
        if _is_installed(top) or not (spec := find_spec(top)):
            return
        folders = [Path(each) for each in spec.submodule_search_locations or ()]
        if not folders and spec.origin:
            self.modules |= collect(Path(spec.origin), [])
        for folder in folders:
            self.modules |= {
                str(file.relative_to(folder.parent)): file.read_text("utf-8", "surrogateescape")
                for file in folder.rglob("*.py")
            }

    def _spelled(self, name: str, value: Any) -> str:
        if isinstance(value, re.Pattern):
            self._imports.append("import re")
            return f"re.compile({value.pattern!r}, {int(value.flags)})"
        if isinstance(value, Path):
            self._imports.append("import pathlib")
            return f"pathlib.Path({str(value.absolute())!r})"
        if type(value) is float and value - value != 0:
            return f"float('{value}')"
        if type(value) is dict:
            text = (
                "{"
                + ", ".join(f"{self._spelled(name, key)}: {self._spelled(name, each)}" for key, each in value.items())
                + "}"
            )
        elif type(value) in (list, tuple, set, frozenset):
            items = [self._spelled(name, each) for each in value]
            text = f"[{', '.join(items if type(value) in (list, tuple) else sorted(items))}]"
            text = text if type(value) is list else f"{type(value).__name__}({text})"
        elif value is None or type(value) in (str, bytes, bool, int, float):
            text = repr(value)
        else:
            raise _Unstorable(
                f"it uses {name}, which holds a {type(value).__name__} and has no source. "
                "Make that inside a function, under functools.cache if it is costly"
            )
        if len(text) > _LONGEST_CONSTANT:
            raise _Unstorable(
                f"it uses {name}, which is past the limit of {_LONGEST_CONSTANT:,} characters. Read it from a file"
            )
        return text


def _visible_to(definition: Any) -> dict[str, Any]:
    """Its module's names, and those of the functions that it was defined in."""
    functions = (
        [each for each in vars(definition).values() if inspect.isfunction(each)]
        if inspect.isclass(definition)
        else [definition]
    )
    known = dict(vars(sys.modules[definition.__module__])) if definition.__module__ in sys.modules else {}
    for function in functions:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        known |= function.__globals__ | {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}
    return known


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018 (an empty one raises)
    except ValueError:
        return False
    return True


def _free_names(source: str, name: str) -> list[str]:
    def within(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
        for child in table.get_children():
            yield from within(child)

    try:
        return list(dict.fromkeys(within(symtable.symtable(source, name, "exec"))))
    except SyntaxError:
        raise _Unstorable(f"{name} changes a variable of the function around it, with nonlocal") from None


def _as_import(value: Any) -> tuple[str, str] | None:
    """The module and the name by which an installed package offers it."""
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str) and _is_installed(module.partition(".")[0])):
        return None
    return (module, name) if getattr(sys.modules.get(module), name, None) is value else None


def _is_installed(top: str) -> bool:
    if top in sys.stdlib_module_names or top in _OWN_PACKAGES:
        return True
    if not (module := sys.modules.get(top)):
        return top in packages_distributions()
    # By its place, since a user's `utils` or `tests` may have a namesake among the packages.
    places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")]
    return top != "__main__" and any(Path(place).is_relative_to(folder) for place in places for folder in folders)
