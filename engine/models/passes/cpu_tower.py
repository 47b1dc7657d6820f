"""A frozen vision tower's softmax and GELU through NumPy, whose `exp` is six times as quick as any in MLX's CPU build.

NumPy needs its input evaluated, so this suits only a pass that has no gradient and is sure to be wanted.
Axis letters: T patches, D a head's size.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.nn.layers import activations

from engine.host.patching import Function, wrapped
from engine.models.passes.attention import wrapped_attention
from engine.models.passes.cpu_math import gains

# As many as stay in a core's cache between one function and the next.
_BLOCK_NUMBERS = 1 << 16
_GELU_LINEAR, _GELU_CUBIC = math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715


def _blocks(array: np.ndarray) -> list[np.ndarray]:
    """Views of whole rows."""
    return np.array_split(array, math.ceil(array.size / _BLOCK_NUMBERS))


def _gelu(usual: Function, x: mx.array) -> Any:
    if not gains(x):
        return usual(x)
    output = mx.contiguous(0.5 * x).flatten()
    for half in _blocks(np.asarray(output)):
        half *= 1 + np.tanh(half * (2 * _GELU_LINEAR + 8 * _GELU_CUBIC * half * half))
    return output.reshape(x.shape)


def _attention(usual: Function, q: mx.array, k: mx.array, v: mx.array, scale: float, **named: Any) -> Any:
    """A head at a time, so that memory holds the scores of only one."""
    if not gains(q) or q.shape[:2] != k.shape[:2] or any(each is not None for each in named.values()):
        return usual(q, k, v, scale=scale, **named)
    q, heads = q * scale, []
    for head in product(*map(range, q.shape[:2])):
        scores_TT, sums = q[head] @ k[head].T, []
        for block in _blocks(np.asarray(scores_TT)):
            block -= block.max(axis=-1, keepdims=True)
            sums.append(np.exp(block, out=block).sum(axis=-1, keepdims=True))
        heads.append(scores_TT @ v[head] / mx.array(np.concatenate(sums)))
        mx.async_eval(heads[-1])
    return mx.stack(heads).reshape(*q.shape[:3], -1)


@contextmanager
def cpu_tower() -> Iterator[None]:
    """Results change only by rounding."""
    with (
        wrapped(nn, "gelu_approx", _gelu),
        wrapped(activations, "gelu_approx", _gelu),
        wrapped_attention(_attention),
        np.errstate(all="ignore"),  # As in MLX, what is not finite is for the caller to find.
    ):
        yield
