"""Runs a reply's code, and makes the calls that the tests ask for. The code can alter it, so it is not trusted."""

import builtins
import inspect
import json
import marshal
import operator
import sys
from collections.abc import Awaitable, Callable, Set
from contextlib import suppress
from importlib import import_module
from itertools import islice
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from engine.sandbox.guest.interpreter import as_main, new_module, prepare, redirect
from engine.sandbox.guest.values import decode, describe, encode, encode_container

_MODULE = "solution"


async def main(exchange: Callable[..., Awaitable[Any]], program: dict[str, Any], seconds: float) -> str | None:
    """`exchange` sends an answer, and returns the next request. The result is why the code ended, if it did."""
    prepare("".join([*program["earlier"], program["code"]]), seconds)
    solution = Solution(program["code"])
    try:
        answer = solution.load(program["earlier"], program["names"], program["unnamed"]) if program["names"] else {}
        while request := (await exchange(answer=json.dumps(answer)))["request"]:
            answer = solution.answer(*json.loads(request))
    except BaseException as error:
        return describe(error)
    return None


class Solution:
    def __init__(self, code: str) -> None:
        self._code, self._scope = code, new_module(_MODULE)
        # What the tests hold by reference, by its `id`.
        self._held: dict[int, Any] = {}

    def load(self, earlier: list[str], names: list[str], unnamed: list[str]) -> dict[str, Any]:
        """Those of the names that it defines. Its main function stands for a single one that it was never told."""
        redirect()
        for block in earlier:
            with suppress(Exception):
                exec(block, self._scope)
        exec(compile(self._code, "<reply>", "exec"), self._scope)
        found = {name: self._scope[name] for name in names if name in self._scope}
        for name in names:
            if name not in found and hasattr(self._scope.get("Solution"), name):  # LeetCode's form.
                found[name] = getattr(self._scope["Solution"](), name)
        lacking = [name for name in unnamed if name not in found]
        if len(lacking) == 1 and (function := self._main_function()):
            found[lacking[0]] = function
        return {name: self._encode(value) for name, value in found.items()}

    def answer(self, operation: str, *encoded: Any) -> dict[str, Any]:
        printed, given = redirect(), [self._decode(each) for each in encoded]
        before = [self._encode(each) for each in given]
        try:
            answer = {"value": self._perform(operation, *given)}
        except MemoryError:
            raise
        except Exception as error:
            answer = {"raised": self._encode(type(error)), "message": str(error)}
        after = [self._encode(each) for each in given]
        changed = [[place, each] for place, each in enumerate(after) if each != before[place]]
        return answer | {"changed": changed, "printed": printed.getvalue().decode(errors="replace")}

    def _perform(self, operation: str, target: Any, *given: Any) -> Any:
        if operation == "state":
            return self._state(target)
        operations: dict[str, Callable[..., Any]] = {
            "call": lambda function, options, *arguments: function(*arguments, **options),
            "take": lambda items, count: list(islice(items, count)),
            "apply": _apply,
            "run": self._run,
        }
        perform = operations.get(operation) or getattr(builtins, operation, None) or getattr(operator, operation)
        return self._encode(perform(target, *given))

    def _run(self, typed: str) -> str:
        printed = redirect(typed)
        try:
            with as_main() as scope:
                exec(compile(self._code, "<reply>", "exec"), scope)
        except SystemExit as error:
            if error.code:
                raise RuntimeError(f"it exited with {error.code!r}") from None
        sys.stdout.flush()
        return printed.getvalue().decode(errors="replace")

    def _state(self, value: Any) -> Any:
        if container := encode_container(set(value) if isinstance(value, Set) else value, self._refer):
            return container
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        if callable(value) or not (fields := getattr(value, "__dict__", slots)):
            return ["state", [type(value).__name__, id(value)]]
        return ["state", [type(value).__name__, self._encode(dict(fields))]]

    def _main_function(self) -> FunctionType | None:
        """The last that no other calls."""
        own = {
            name: each
            for name, each in self._scope.items()
            if isinstance(inspect.unwrap(each), FunctionType) and each.__module__ == _MODULE
            if name != "main" and not name.startswith("test")
        }
        uses = {name: inspect.unwrap(each).__code__.co_names for name, each in own.items()}
        uncalled = [each for name, each in own.items() if not any(name in uses[by] for by in own if by != name)]
        return uncalled[-1] if uncalled else None

    def _encode(self, value: Any) -> Any:
        return encode(value, self._refer)

    def _refer(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, Exception):
            return ["exception", [each.__name__ for each in value.__mro__ if issubclass(each, Exception)]]
        self._held[id(value)] = value
        return ["held", [id(value), getattr(value, "__name__", type(value).__name__)]]

    def _decode(self, encoded: Any) -> Any:
        return decode(encoded, self._rebuild)

    def _rebuild(self, kind: str, content: Any) -> Any:
        if kind == "held":
            return self._held[content]
        if kind == "iterator":
            return iter(self._decode(content))
        if kind == "imported":
            return (
                operator.attrgetter(content[1])(import_module(content[0])) if content[1] else import_module(content[0])
            )
        if kind == "function":
            code, scope, defaults, cells = self._decode(content)
            return FunctionType(marshal.loads(code), scope, None, defaults, tuple(map(CellType, cells)))
        own = self._scope.get(content[0])
        instance = object.__new__(own) if isinstance(own, type) else SimpleNamespace()
        vars(instance).update(self._decode(content[1]))
        return instance


def _apply(function: Callable[..., Any], given: Any) -> Any:
    """A pair's input is the list or the table of the arguments or, if that does not fit, the only one."""
    arguments, options = (given, {}) if isinstance(given, list) else ([], given)
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError:
        return function(given)
    return function(*arguments, **options)
