"""Quicker forms of the functions that a network applies to each of its numbers, for MLX's CPU build.

That build takes `exp` and `tanh` one number at a time, at two to three times the cost of `power`. In a vision tower
they took longer than the matrix products. A GPU has fused kernels for all of these, and keeps them.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.nn.layers import activations

from engine.host.patching import Function, wrapped
from engine.models.passes.attention import wrapped_attention

# With no more than these, the added operations cost more than they save.
LEAST_NUMBERS = 8192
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


def _gains(x: object) -> bool:
    return isinstance(x, mx.array) and x.dtype == mx.float32 and x.size > LEAST_NUMBERS


def _where_it_gains(quicker: Function, usual: Function, x: mx.array, **named: Any) -> Any:
    return quicker(x) if _gains(x) and not named else usual(x, **named)


def _softmax_over_the_last_axis(usual: Function, x: mx.array, axis: Any = None, **named: Any) -> Any:
    return _softmax(x) if _gains(x) and axis == -1 else usual(x, axis, **named)


def _unmasked_attention(usual: Function, queries: mx.array, keys: Any, values: Any, scale: float, **named: Any) -> Any:
    """As a tower has it. A language model's is masked, and a smaller part of its time."""
    if _gains(queries) and queries.shape == keys.shape and all(each is None for each in named.values()):
        return _softmax((queries * scale) @ keys.swapaxes(-1, -2)) @ values
    return usual(queries, keys, values, scale=scale, **named)


@contextmanager
def cpu_math() -> Iterator[None]:
    """Results change only by rounding."""
    with (
        wrapped(mx, "exp", partial(_where_it_gains, _exp)),
        wrapped(mx, "sigmoid", partial(_where_it_gains, _sigmoid)),
        wrapped(nn, "gelu_approx", partial(_where_it_gains, _tanh_gelu)),
        wrapped(activations, "gelu_approx", partial(_where_it_gains, _tanh_gelu)),
        wrapped(mx, "softmax", _softmax_over_the_last_axis),
        wrapped_attention(_unmasked_attention),
    ):
        yield
