"""The tests' view of the reply's interpreter. The reply makes no comparison, and so sees no expected value."""

import json
import marshal
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import sleep
from types import FunctionType, ModuleType
from typing import Any

from engine.sandbox.guest.values import built_in_exception, decode, encode

# The host's answers appear here as files, since eryx's callbacks cannot be called from a test that is not async.
MAILBOX, ENDED = "/mnt/answers", "ended"
_FIRST_WAIT, _LONGEST_WAIT = 0.0002, 0.02


class Ended(BaseException):
    """The reply's interpreter is gone."""


class Link:
    def __init__(self) -> None:
        self._requests, self.answers = sys.stdout, 0
        self._remotes: dict[int, Remote] = {}
        self._exceptions: dict[str, type[Exception]] = {}
        # What the reply last gave, for the report of a test that fails.
        self.last_result: tuple[str, Any] | None = None

    def receive(self) -> Any:
        path, wait = f"{MAILBOX}/{self.answers}", _FIRST_WAIT
        while not os.path.exists(path):  # noqa: PTH110
            if os.path.exists(f"{MAILBOX}/{ENDED}"):  # noqa: PTH110
                raise Ended
            sleep(wait := min(1.2 * wait, _LONGEST_WAIT))
        self.answers += 1
        with open(path, "rb") as file:  # noqa: PTH123
            return json.loads(file.read())

    def ask(self, operation: str, *given: Any) -> Any:
        self._requests.write(json.dumps([operation, *(encode(each, self._copy) for each in given)]) + "\n")
        answer = self.receive()
        sys.stdout.write(answer["printed"])
        for place, encoded in answer["changed"]:
            _update(given[place], self.decode(encoded))
        if "raised" in answer:
            raise self.decode(answer["raised"])(answer["message"])
        value = self.decode(answer["value"])
        if operation in ("call", "apply", "run"):
            self.last_result = "printed" if operation == "run" else "returned", value
        return value

    def decode(self, encoded: Any) -> Any:
        return decode(encoded, self._stand_in)

    def _stand_in(self, kind: str, content: Any) -> Any:
        if kind == "held":
            return self._remotes.setdefault(content[0], Remote(self, *content))
        if kind == "state":
            return _State(content[0], self.decode(content[1]))
        exception = Exception
        for name in map(str, reversed(content)):
            own = self._exceptions.setdefault(name, type(name, (exception,), {}))
            # A StopIteration would end a test's `map` quietly, as if nothing had failed.
            exception = own if name == "StopIteration" else built_in_exception(name) or own
        return exception

    def _copy(self, value: Any) -> Any:
        """Of an argument that is not plain data. The reply gets no reference to anything of the tests'."""
        if isinstance(value, Remote):
            return ["held", value._number]
        if isinstance(value, Iterator):
            return ["iterator", encode(list(value), self._copy)]
        if isinstance(value, ModuleType):
            return ["imported", [value.__name__, ""]]
        if isinstance(value, FunctionType) and value.__module__ not in sys.stdlib_module_names:
            used = {
                name: each
                for name in value.__code__.co_names
                if (each := value.__globals__.get(name, value)) is not value
            }
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return ["function", encode([marshal.dumps(value.__code__), used, value.__defaults__, cells], self._copy)]
        if hasattr(value, "__qualname__"):
            return ["imported", [getattr(value, "__module__", None) or "builtins", value.__qualname__]]
        return ["object", [type(value).__name__, encode(getattr(value, "__dict__", {}), self._copy)]]


@dataclass
class _State:
    """Objects are equal if their classes' names and their attributes are."""

    kind: str
    attributes: Any


class Remote:
    """A function or another object that stays in the reply's interpreter."""

    def __init__(self, link: Link, number: int, name: str) -> None:
        vars(self).update(_link=link, _number=number, __name__=str(name), _taken=0, _waiting=deque())

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._link.ask("call", self, options, *arguments)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        return self is other or bool(_state_of(self) == _state_of(other))

    def __hash__(self) -> int:
        return hash(self.__name__)

    def __instancecheck__(self, other: object) -> bool:
        return isinstance(other, Remote) and self._link.ask("isinstance", other, self)

    def __next__(self) -> Any:
        """A long stream comes in ever larger parts."""
        if not self._waiting:
            self._waiting.extend(self._link.ask("take", self, 1 + self._taken // 16))
        if not self._waiting:
            raise StopIteration
        vars(self)["_taken"] += 1
        return self._waiting.popleft()


def _forwarded(operation: str) -> Callable[..., Any]:
    return lambda self, *given: self._link.ask(operation, self, *given)


def _between_remotes(operation: str) -> Callable[..., Any]:
    """In `f(x) - 1.5 < 0.01` the other side is the expected value."""
    return lambda self, other: self._link.ask(operation, self, other) if isinstance(other, Remote) else NotImplemented


for _name in ("bool", "len", "str", "repr", "int", "float", "iter", "abs", "neg", "mul", "setattr"):
    setattr(Remote, f"__{_name}__", _forwarded(_name))
for _name in ("getitem", "setitem", "delitem"):
    setattr(Remote, f"__{_name}__", _forwarded(_name))
for _name in ("add", "sub", "truediv", "matmul", "lt", "le", "gt", "ge"):
    setattr(Remote, f"__{_name}__", _between_remotes(_name))


def _state_of(value: Any) -> Any:
    if isinstance(value, Remote):
        return value._link.ask("state", value)
    return _State(type(value).__name__, vars(value)) if type(value).__module__ == "tests" else value


def _update(own: Any, changed: Any) -> None:
    """An argument that the reply has changed in place."""
    if isinstance(own, list | bytearray | deque):
        own.clear()
        own.extend(changed)
    elif isinstance(own, dict | set):
        own.clear()
        own.update(changed)
