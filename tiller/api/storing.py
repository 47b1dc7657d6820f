"""Turns a function of a script or a notebook into a file that works without it.

The file holds the function's source and whatever that refers to: imports, constants, and the user's other functions
and classes. It is then imported afresh, and assignments are added for whatever the script had set otherwise. Nothing
is pickled, so the file can be read and edited like any reward's.
"""

import ast
import builtins
import enum
import inspect
import math
import os
import pathlib
import re
import symtable
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from engine.core.control import Control
from engine.core.errors import InputError
from engine.core.user_code import Code, collect
from engine.host.secrets import REFERENCE, with_references
from engine.workers.worker import Worker, WorkerError
from sessions.store.reward_code import as_folder
from tiller.api import state
from tiller.api.state import Unstorable, as_import, is_installed, source_of

_LONGEST_CONSTANT = 1_000_000


def stored_functions(functions: Sequence[Callable[..., Any]], suffix: str) -> tuple[str, list[str], Code]:
    """The name of their file, their own, and that file together with the user's modules that it imports.

    An environment's class counts as a function.
    """
    writer, all_bound = _Writer(), [partial(function) for function in functions]
    names = [getattr(bound.func, "__name__", type(bound.func).__name__) for bound in all_bound]
    file, partials = f"{names[0]}_{suffix}.py", {}
    for name, bound in zip(names, all_bound, strict=True):
        with _storing(name):
            if name == "<lambda>":
                raise Unstorable("it is a lambda. Write it with def")
            is_environment = suffix == "environment" and inspect.isclass(bound.func)
            if not (is_environment or inspect.isroutine(inspect.unwrap(bound.func))):
                raise Unstorable("it is an object, whose state has no source. Write a function with def")
            writer.add(name, bound.func)
            arguments = [writer.spelled("an argument", each) for each in bound.args]
            arguments += [f"{key}={writer.spelled(key, each)}" for key, each in bound.keywords.items()]
        if arguments:
            partials[name] = f"functools.partial({name}, {', '.join(arguments)})"
    with _storing(" or ".join(names)):
        writer.match_the_script(file)
    writer.imports += ["import functools"] if partials else []
    writer.assignments |= partials
    return file, names, writer.code(file)


@contextmanager
def _storing(name: str) -> Iterator[None]:
    try:
        yield
    except Unstorable as error:
        raise InputError(
            f"The function {name} cannot be stored in the session, which must outlast this script: {error}."
        ) from None


class _Writer:
    def __init__(self) -> None:
        self.imports: list[str] = []
        self.assignments: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._modules: Code = {}
        # By the name, or the expression, that gives each in the file.
        self._values: dict[str, Any] = {}
        self._flattened: set[FunctionType] = set()

    def code(self, file: str) -> Code:
        imports = sorted(set(self.imports), key=lambda line: (not line.startswith("from __future__"), line))
        assignments = [f"{path} = {text}" for path, text in self.assignments.items()]
        blocks = ["\n".join(imports), *map(self._definition, self._definitions), "\n".join(assignments)]
        return self._modules | {file: "\n\n\n".join(filter(None, blocks)) + "\n"}

    def add(self, name: str, value: Any) -> None:
        if name in self._values:
            if self._values[name] is not value:
                raise Unstorable(f"it needs two different things that are both named {name}. Rename one")
            return
        self._values[name] = value
        if isinstance(value, ModuleType):
            self._take_module(value.__name__)
            self.imports.append(_named(f"import {value.__name__}", value.__name__, name))
        elif imported := as_import(value):
            self.imports.append(_named(f"from {imported[0]} import {imported[1]}", imported[1], name))
        elif inspect.ismethod(value):
            raise Unstorable(f"{name} is a method of an object, whose state has no source. Write a function with def")
        elif _has_source(value):
            self._add_source(name, value)
        else:
            self._definitions[name] = f"{name} = {self.spelled(name, value)}"

    def match_the_script(self, file: str) -> None:
        """Assigns whatever a fresh import gives otherwise, and refuses if that does not make them the same."""
        while differing := self._differences(file):
            for path, value in differing.items():
                if path in self.assignments:
                    raise Unstorable(f"{path} has been changed in a way that source cannot repeat")
                self.assignments[path] = self.spelled(path, value)
                if path.startswith("importlib."):
                    self.imports.append("import importlib")

    def spelled(self, name: str, value: Any, holder: str = "") -> str:
        """An expression for the value. `holder` is the key that it is under, if it is inside `name`."""
        if type(value) is dict:
            pairs = (f"{self.spelled(name, key)}: {self.spelled(name, each, str(key))}" for key, each in value.items())
            text = f"{{{', '.join(pairs)}}}"
        elif type(value) in (list, tuple, set, frozenset):
            items = [self.spelled(name, each, holder) for each in value]
            text = f"[{', '.join(items if type(value) in (list, tuple) else sorted(items))}]"
            text = text if type(value) is list else f"{type(value).__name__}({text})"
        else:
            text = self._spelled_whole(name, value, holder or name.rpartition(".")[2])
        if len(text) > _LONGEST_CONSTANT:
            raise Unstorable(
                f"it uses {name}, which is past the limit of {_LONGEST_CONSTANT:,} characters. Read it from a file"
            )
        return text

    def _definition(self, name: str) -> str:
        """A class of a module that is copied is imported from it, since a second class would not equal the first."""
        value: Any = self._values[name]
        if inspect.isclass(value):
            module = self._copied_modules().get(value.__module__)
            if module and vars(module).get(own := value.__name__) is value:
                return _named(f"from {module.__name__} import {own}", own, name)
        return self._definitions[name]

    def _copied_modules(self) -> dict[str, ModuleType]:
        """Those that the script has imported."""
        names = (file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in self._modules)
        return {name: sys.modules[name] for name in names if name in sys.modules}

    def _spelled_whole(self, name: str, value: Any, holder: str) -> str:
        if type(value) is str:
            return self._without_secrets(value, holder) or repr(value)
        if type(value) is bytes and (text := self._without_secrets(os.fsdecode(value), holder)):
            return f"os.fsencode({text})"
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if type(value) in state.SCALARS:
            return repr(value)
        if isinstance(value, re.Pattern):
            self.add("re", re)
            return f"re.compile({self.spelled(name, value.pattern)}, {int(value.flags)})"
        if isinstance(value, Path):
            self.add("pathlib", pathlib)
            return f"pathlib.Path({self.spelled(name, str(value.absolute()))})"
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            self.add("numpy", np)
            return f"numpy.{value.dtype.name}({self.spelled(name, value.tolist())})"
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            return f"{self.spelled(name, type(value))}.{value.name}"
        own_name: str = getattr(value, "__name__", "")
        if own_name.isidentifier() and (as_import(value) or _has_source(value)):
            self.add(own_name, value)
            return own_name
        raise Unstorable(
            f"it uses {name}, which holds a {type(value).__name__} and has no source. "
            "Make that inside a function, under functools.cache if it is costly"
        )

    def _without_secrets(self, text: str, holder: str) -> str | None:
        """An expression that reads each secret from its variable, if the text holds any."""
        if (referring := with_references(text, holder)) == text:
            return None
        self.add("os", os)
        terms = [
            f"os.environ[{piece!r}].strip()" if place % 2 else repr(piece)
            for place, piece in enumerate(REFERENCE.split(referring))
            if piece
        ]
        return " + ".join(terms)

    def _differences(self, file: str) -> dict[str, Any]:
        """The outermost parts that a fresh import of the file gives otherwise than the script has them."""
        parts = dict(self._parts())
        with as_folder(self.code(file)) as folder, closing(Worker(state.__name__)) as worker:
            try:
                answer = worker.call({"file": str(folder / file), "paths": list(parts)}, math.inf, Control())
            except WorkerError as error:
                raise Unstorable(f"its file fails when it is imported alone: {error}") from None
        differing: dict[str, Any] = {}
        for (path, value), fresh in zip(parts.items(), answer["fingerprints"], strict=True):
            is_inside = any(path.startswith((f"{outer}.", f"{outer}[")) for outer in differing)
            if not is_inside and state.fingerprint(value) != fresh:
                differing[path] = value
        return differing

    def _parts(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._values.items():
            yield from state.parts(name, value, self._flattened, set())
        for name, module in self._copied_modules().items():
            path = name if self._values.get(name) is module else f"importlib.import_module({name!r})"
            seen = set[int]()
            for key, value in state.attributes(module).items():
                if value is not sys.modules.get(f"{name}.{key}", module):
                    yield from state.parts(f"{path}.{key}", value, self._flattened, seen)

    def _add_source(self, name: str, value: Any) -> None:
        inner = value if inspect.isclass(value) else inspect.unwrap(value)
        if inner.__name__ == "<lambda>":
            raise Unstorable(f"{name} is a lambda. Write it with def")
        if not (source := source_of(inner)):
            raise Unstorable(f"Python has no source for {name}. Define it in a file, or in a notebook's cell")
        node: Any = ast.parse(source).body[0]
        if value is not inner and not node.decorator_list:
            raise Unstorable(f"{name} was wrapped by a call. Write the wrapper as a decorator, with @")
        if node.name in _free_names(source, name):
            self._values.setdefault(node.name, value)
        functions = _functions_of(inner)
        self._flattened.update(functions)
        known = dict(vars(sys.modules[inner.__module__])) if inner.__module__ in sys.modules else {}
        for function in functions:
            known |= function.__globals__ | state.closure_of(function)
        if inspect.isfunction(inner):
            source = self._with_defaults(source, node, inner, known)
        if "annotations" in known and getattr(known["annotations"], "compiler_flag", None):
            self.imports.append("from __future__ import annotations")
        for used in _free_names(source, name):
            if used in known and not (used == node.name or used.startswith("__")):
                self.add(used, known[used])
            elif used not in (*self._values, *dir(builtins)) and used[:2] != "__" and "annotations" not in known:
                raise Unstorable(f"{name} uses {used}, which is not defined where it can be found")
        for each in ast.walk(node):
            match each:
                case ast.Import(names=aliases):
                    for alias in aliases:
                        self._take_module(alias.name)
                case ast.ImportFrom(module=module):
                    self._take_module(module or "")
                case ast.Attribute(value=ast.Name(id=parent), attr=attribute):
                    self._note_attribute(parent, attribute)
        self._definitions[name] = source if name == node.name else f"{source}\n\n\n{name} = {node.name}"

    def _with_defaults(self, source: str, node: ast.FunctionDef, function: FunctionType, known: dict[str, Any]) -> str:
        """A default has the value that its expression had when the function was defined, as in `target=target`."""
        arguments, lines = node.args, source.encode().splitlines(keepends=True)
        positional = [*arguments.posonlyargs, *arguments.args]
        written = [
            *zip(positional[len(positional) - len(arguments.defaults) :], arguments.defaults, strict=True),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ]
        parameters = inspect.signature(function).parameters
        for argument, default in reversed(written):
            if not (default and default.end_lineno and (parameter := parameters.get(argument.arg))):
                continue
            value = parameter.default
            if isinstance(default, ast.Name) and known.get(default.id, parameter) is value:
                continue
            with suppress(ValueError, TypeError):  # It is no literal.
                if state.fingerprint(ast.literal_eval(default)) == state.fingerprint(value):
                    continue
            first, last = default.lineno - 1, default.end_lineno - 1
            before, after = lines[first][: default.col_offset], lines[last][default.end_col_offset :]
            try:
                lines[first : last + 1] = [before + self.spelled(argument.arg, value).encode() + after]
            except Unstorable:
                # A call such as `load()` may give it again. One with a variable in it may not.
                names = [each.id for each in ast.walk(default) if isinstance(each, ast.Name) and each.id in known]
                if not all(callable(known[each]) or isinstance(known[each], ModuleType) for each in names):
                    raise
        return b"".join(lines).decode()

    def _note_attribute(self, name: str, attribute: str) -> None:
        parent = self._values.get(name)
        if isinstance(parent, ModuleType) and name == parent.__name__ and f"{name}.{attribute}" in sys.modules:
            self.imports.append(f"import {name}.{attribute}")  # `import os.path` binds only `os`.
        elif isinstance(parent, ModuleType | type) and parent is not sys and attribute[:2] != "__":
            value = vars(parent).get(attribute, parent)
            if type(value) in (*state.SCALARS, list, dict):  # The script may have set it on a library too.
                self._values[f"{name}.{attribute}"] = value

    def _take_module(self, name: str) -> None:
        """One of the user's own is copied, with what it imports from beside it."""
        top = name.partition(".")[0]
        if top in ("__main__", ""):
            raise Unstorable("it imports from the script itself, or by a relative name")
        if is_installed(top) or not (spec := find_spec(top)):
            return
        folders = [Path(each) for each in spec.submodule_search_locations or ()]
        if not folders and spec.origin:
            self._modules |= collect(Path(spec.origin), [])
        for folder in folders:
            self._modules |= {
                str(file.relative_to(folder.parent)): file.read_text("utf-8", "surrogateescape")
                for file in folder.rglob("*.py")
            }


def _named(statement: str, own: str, name: str) -> str:
    return statement if name == own else f"{statement} as {name}"


def _has_source(value: Any) -> bool:
    return inspect.isclass(value) or (not inspect.ismethod(value) and inspect.isfunction(inspect.unwrap(value)))


def _functions_of(definition: Any) -> list[FunctionType]:
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    unwrapped = (inspect.unwrap(getattr(each, "fget", each)) for each in members)
    return [each for each in unwrapped if inspect.isfunction(each) and each.__module__ == definition.__module__]


def _free_names(source: str, name: str) -> list[str]:
    def within(table: symtable.SymbolTable) -> Iterator[str]:
        yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
        for child in table.get_children():
            yield from within(child)

    try:
        return list(dict.fromkeys(within(symtable.symtable(source, name, "exec"))))
    except SyntaxError:
        raise Unstorable(f"{name} changes a variable of the function around it, with nonlocal") from None
