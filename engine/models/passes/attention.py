"""Tiller's way into a network's attention, which keeps its scores in float32.

A pass may hand the model a mask, or positions, that only this can read. A model that does anything else with them
raises an error, which the probe takes as a refusal.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from engine.host.patching import Function, wrapped

# Added to the score of a key that a query may not see.
UNSEEN = -1e30
# None outside `custom_attention`.
_takes_gradient: ContextVar[bool | None] = ContextVar("takes_gradient", default=None)


class CustomMask(ABC):
    @abstractmethod
    def attend(self, usual: Function, queries: mx.array, keys: Any, values: Any, **named: Any) -> mx.array:
        """In place of MLX's attention, which is `usual`."""


@dataclass(frozen=True)
class TokenPositions:
    """Stands for a cache's offset, where each token of one row has a position of its own."""

    of_tokens_N: mx.array


def wrapped_attention(wrapper: Function) -> AbstractContextManager[None]:
    return wrapped(mx.fast, "scaled_dot_product_attention", wrapper)


@contextmanager
def custom_attention(takes_gradient: bool | None = None) -> Iterator[None]:
    """Around every pass. `takes_gradient` is otherwise as it was outside, and at first false."""
    outer = _takes_gradient.get()
    with ExitStack() as stack:
        if outer is None:
            stack.enter_context(wrapped_attention(_attention))
            stack.enter_context(wrapped(mx.fast, "rope", _rope))
        token = _takes_gradient.set(bool(outer) if takes_gradient is None else takes_gradient)
        stack.callback(_takes_gradient.reset, token)
        yield


def _attention(usual: Function, *given: Any, mask: Any = None, **named: Any) -> Any:
    if isinstance(mask, CustomMask):
        return mask.attend(partial(_with_float32_scores, usual), *given, **named)
    return _with_float32_scores(usual, *given, mask=mask, **named)


def _with_float32_scores(usual: Function, q: mx.array, k: mx.array, v: mx.array, **named: Any) -> Any:
    """MLX's fused kernel has them. Under a gradient, or for a shape or device with no such kernel, MLX keeps them in
    the inputs' type, and bfloat16 rounds a score of 2,000 to a multiple of 8.
    """
    dtype = mx.result_type(q, k, v)
    if dtype == mx.float32:
        return usual(q, k, v, **named)
    if not _takes_gradient.get():
        with suppress(ValueError):
            return usual(q, k, v, **named | {"force_fused": True})
    return usual(*(each.astype(mx.float32) for each in (q, k, v)), **named).astype(dtype)


def _rope(usual: Function, x_1HND: mx.array, *given: Any, offset: Any, **named: Any) -> Any:
    if not isinstance(offset, TokenPositions):
        return usual(x_1HND, *given, offset=offset, **named)
    # MLX takes an offset for each row of a batch, so each token is made a row.
    return usual(x_1HND.swapaxes(0, 2), *given, offset=offset.of_tokens_N, **named).swapaxes(0, 2)
