"""The arrays inside caches and other nests of objects, so that a gradient can be taken through them."""

import copy
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import mlx.core as mx
from mlx import nn


def is_cache(thing: object) -> bool:
    return hasattr(type(thing), "state") and not isinstance(thing, nn.Module)


def copied[Nest](nest: Nest) -> Nest:
    """No data is copied, but writing into a cache of the copy leaves the original's as it was."""
    return _mapped(nest, lambda array: array)  # type: ignore[no-any-return]


def floats_in(nest: object) -> list[mx.array]:
    collected: list[mx.array] = []

    def note(array: mx.array) -> mx.array:
        collected.append(array)
        return array

    _mapped(nest, note)
    return collected


def with_floats[Nest](nest: Nest, arrays: list[mx.array]) -> Nest:
    """A copy with these in the places of `floats_in(nest)`."""
    waiting = iter(arrays)
    return _mapped(nest, lambda _: next(waiting))  # type: ignore[no-any-return]


def same_shapes(first: object, second: object) -> bool:
    return [each.shape for each in floats_in(first)] == [each.shape for each in floats_in(second)]


def _mapped(nest: Any, change: Callable[[mx.array], mx.array]) -> Any:
    if isinstance(nest, mx.array):
        return copy.copy(change(nest) if mx.issubdtype(nest.dtype, mx.floating) else nest)
    if type(nest) in (list, tuple):
        return type(nest)(_mapped(each, change) for each in nest)
    if type(nest) is dict:
        return {key: _mapped(nest[key], change) for key in sorted(nest, key=str)}
    if is_cache(nest) or (is_dataclass(nest) and not isinstance(nest, type)):
        clone = copy.copy(nest)
        vars(clone).update(_mapped(vars(nest), change))
        return clone
    return nest
