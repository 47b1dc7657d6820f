"""Values as they pass between the two interpreters. Plain data is copied, and arrives with none of its own methods."""

import builtins
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable
from importlib import import_module
from typing import Any

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
# Those that are read back from their text. Their modules are slow to import, and seldom needed.
_WRITTEN = {"complex": "builtins", "Decimal": "decimal", "Fraction": "fractions"}
_DATES = ("date", "time", "datetime")
_LONGEST_SHOWN = 300


def encode(value: Any, other: Callable[[Any], Any]) -> Any:
    """For JSON. `other` encodes what is not plain data, such as a class of the reply's own with more to it."""
    kind = type(value)
    if isinstance(value, int) and abs(value) >> 64:  # Python refuses to write a very long one in decimal.
        return ["int", hex(value)]
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["namedtuple", [value._fields, [encode(each, other) for each in value]]]
    if kind.__module__ == _WRITTEN.get(kind.__name__) or (kind.__module__ == "datetime" and kind.__name__ in _DATES):
        return [kind.__name__, str(value)]
    if kind is range:
        return ["range", [value.start, value.stop, value.step]]
    if kind.__module__ in ("builtins", "collections"):
        return encode_container(value, other) or other(value)
    return other(value)


def encode_container(value: Any, other: Callable[[Any], Any]) -> Any:
    """As the built-in kind that it is or extends, if any."""
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return [name, [encode(each, other) for each in value]]
    for name, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return [name, [[encode(key, other), encode(each, other)] for key, each in value.items()]]
    return None


def decode(encoded: Any, other: Callable[[str, Any], Any]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    name, content = encoded
    if name in _SEQUENCES:
        return _SEQUENCES[name]([decode(each, other) for each in content])
    if name in _MAPPINGS:
        return _MAPPINGS[name]({decode(key, other): decode(each, other) for key, each in content})
    if name in _WRITTEN:
        return getattr(import_module(_WRITTEN[name]), name)(content)
    if name in _DATES:
        return getattr(import_module("datetime"), name).fromisoformat(content)
    if name == "namedtuple":
        return namedtuple("Record", content[0], rename=True)(*[decode(each, other) for each in content[1]])
    if name == "int":
        return int(content, 16)
    return range(*content) if name == "range" else other(name, content)


def built_in_exception(name: str) -> type[Exception] | None:
    kind = getattr(builtins, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, Exception) else None


def describe(error: BaseException) -> str:
    return cut(f"{type(error).__name__}: {error}".removesuffix(": "))


def cut(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}…"
