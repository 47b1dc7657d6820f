"""Quicker forms of the functions that a network applies to each of its numbers, for MLX's CPU build.

That build takes `exp` and `tanh` one number at a time, at two to three times the cost of `power`. In a vision tower
they took longer than the matrix products. A GPU has fused kernels for all of these, and keeps them.
Axis letters: B rows, H heads, T tokens, D a head's size.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.nn.layers import activations

from engine.host.patching import Function, wrapped
from engine.models.passes.attention import wrapped_attention
from engine.models.passes.lean_gradients import lean_attention

# With no more than these, the added operations cost more than they save.
LEAST_NUMBERS = 8192
_KEPT_TABLES = 8
is_in_cpu_math = ContextVar("is_in_cpu_math", default=False)
_GELU_LINEAR, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715


def _with_gradient(
    function: Callable[[mx.array], mx.array], gradient: Callable[[mx.array, mx.array], mx.array]
) -> Callable[[mx.array], mx.array]:
    """`gradient` takes the output and its cotangent, so nothing else is kept or taken again."""
    custom: Any = mx.custom_function(function)
    custom.vjp(lambda _, cotangent, output: gradient(output, cotangent))
    return custom  # type: ignore[no-any-return]


def _normalised_powers(x: mx.array) -> mx.array:
    powers = mx.power(math.e, x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


_exp = _with_gradient(lambda x: mx.power(math.e, x), lambda y, dy: y * dy)
_sigmoid = _with_gradient(lambda x: 1 / (1 + mx.power(1 / math.e, x)), lambda y, dy: y * (1 - y) * dy)
_softmax = _with_gradient(_normalised_powers, lambda y, dy: y * (dy - (y * dy).sum(axis=-1, keepdims=True)))


def _tanh_gelu(x: mx.array) -> mx.array:
    """(1 + tanh u) / 2 is the sigmoid of 2u."""
    return x * _sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * mx.square(x)))


def _cross_entropy(usual: Function, logits: mx.array, targets: mx.array) -> Any:
    """Its gradient uses the same exponentials, where MLX's takes its own, and makes few arrays of their size."""
    if not gains(logits):
        return usual(logits, targets)
    places = targets[..., None]

    def forward(logits: mx.array) -> tuple[mx.array, ...]:
        largest = logits.max(axis=-1, keepdims=True)
        powers = mx.power(math.e, logits - largest)
        sums = powers.sum(axis=-1, keepdims=True)
        return largest - mx.take_along_axis(logits, places, axis=-1) + mx.log(sums), powers, sums

    def backward(_: mx.array, cotangents: Any, outputs: Any) -> mx.array:
        _, powers, sums = outputs
        of_targets = mx.take_along_axis(powers, places, axis=-1) - sums
        return mx.put_along_axis(powers, places, of_targets, axis=-1) * (cotangents[0] / sums)  # type: ignore[no-any-return]

    loss: Any = mx.custom_function(forward)
    loss.vjp(backward)
    return loss(logits)[0].squeeze(-1)


def gains(x: object) -> bool:
    return isinstance(x, mx.array) and x.dtype == mx.float32 and x.size > LEAST_NUMBERS


def _where_it_gains(quicker: Function, usual: Function, x: mx.array, **named: Any) -> Any:
    return quicker(x) if gains(x) and not named else usual(x, **named)


def _softmax_over_the_last_axis(usual: Function, x: mx.array, axis: Any = None, **named: Any) -> Any:
    return _softmax(x) if gains(x) and axis == -1 else usual(x, axis, **named)


def _attention(usual: Function, queries: mx.array, *given: Any, **named: Any) -> Any:
    """MLX's own has its softmax built in."""
    return lean_attention(usual, queries, *given, **named) if gains(queries) else usual(queries, *given, **named)


def by_value(*given: object, **named: object) -> str:
    """A key for these arguments. Each layer has its own arrays of positions and frequencies, with the same values."""
    return repr([each.tolist() if isinstance(each, mx.array) else each for each in (*given, *named, *named.values())])


class _Rope:
    """MLX works out the same sines and cosines for the queries and keys of every layer, in some 30 operations."""

    def __init__(self) -> None:
        self._tables: dict[str, tuple[mx.array, mx.array]] = {}

    def __call__(self, usual: Function, x_BHTD: mx.array, dims: int, **named: Any) -> Any:
        if not gains(x_BHTD) or x_BHTD.shape[3:] != (dims,) or named["traditional"]:
            return usual(x_BHTD, dims, **named)
        shape = (len(x_BHTD), 1, x_BHTD.shape[2], dims)
        key = by_value(shape, **named)
        if key not in self._tables:
            if len(self._tables) == _KEPT_TABLES:
                self._tables.clear()
            # A pair of (1, 0) is turned into its angle's cosine and sine.
            turned = usual(mx.broadcast_to(mx.arange(dims) < dims // 2, shape).astype(mx.float32), dims, **named)
            cosines, sines = mx.split(turned, 2, axis=-1)
            self._tables[key] = mx.concatenate([cosines, cosines], axis=-1), mx.concatenate([-sines, sines], axis=-1)
        cosines, sines = self._tables[key]
        first, second = mx.split(x_BHTD, 2, axis=-1)
        return x_BHTD * cosines + mx.concatenate([second, first], axis=-1) * sines


@contextmanager
def cpu_math() -> Iterator[None]:
    """Results change only by rounding."""
    with (
        wrapped(mx, "exp", partial(_where_it_gains, _exp)),
        wrapped(mx, "sigmoid", partial(_where_it_gains, _sigmoid)),
        wrapped(nn, "gelu_approx", partial(_where_it_gains, _tanh_gelu)),
        wrapped(activations, "gelu_approx", partial(_where_it_gains, _tanh_gelu)),
        wrapped(mx, "softmax", _softmax_over_the_last_axis),
        wrapped(mx.fast, "cross_entropy", _cross_entropy),
        wrapped(mx.fast, "rope", _Rope()),
        wrapped_attention(_attention),
    ):
        token = is_in_cpu_math.set(True)
        try:
            yield
        finally:
            is_in_cpu_math.reset(token)
