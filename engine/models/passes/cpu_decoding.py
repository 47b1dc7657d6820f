"""Forms of rotary positions, RMS norm and SiLU in fewer operations, for a token at a time on MLX's CPU build.

That build spells the first two out in some 45 operations, and scheduling one takes longer than computing it for a few
rows. A GPU has a kernel for each, and keeps it. Axis letters: B rows, H heads, D a head's or a token's size.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.host.patching import Function, wrapped
from engine.models.passes.cpu_math import by_value


class CpuDecoding:
    """Results change only by rounding. It keeps what the layers of one batch have in common."""

    def __init__(self) -> None:
        self._rotations: dict[str, mx.array] = {}
        self._constants: dict[Hashable, mx.array] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one token."""
        self._rotations.clear()
        with (
            wrapped(mx.fast, "rope", self._rope),
            wrapped(mx.fast, "rms_norm", self._rms_norm),
            wrapped(nn, "silu", self._silu),
        ):
            yield

    def _rope(self, usual: Function, x_BH1D: mx.array, *given: Any, **named: Any) -> Any:
        """A rotation is linear, so rotating the identity gives its matrix, which then serves every layer."""
        if x_BH1D.ndim != 4 or not _is_one_token(x_BH1D):
            return usual(x_BH1D, *given, **named)
        rows, _, _, size = x_BH1D.shape
        key = by_value(rows, size, *given, **named)
        if key not in self._rotations:
            identity_BD1D = mx.broadcast_to(mx.eye(size)[:, None], (rows, size, 1, size))
            self._rotations[key] = usual(identity_BD1D, *given, **named).swapaxes(1, 2)
        return (x_BH1D.swapaxes(1, 2) @ self._rotations[key]).swapaxes(1, 2)

    def _rms_norm(self, usual: Function, x_B1D: mx.array, weight: mx.array | None, eps: float, **named: Any) -> Any:
        if weight is None or not _is_one_token(x_B1D):
            return usual(x_B1D, weight, eps, **named)
        least_B11 = self._constant(eps, (*x_B1D.shape[:-1], 1))
        mean_square_B11 = mx.addmm(least_B11, x_B1D, x_B1D.swapaxes(-1, -2), alpha=1 / x_B1D.shape[-1])
        return x_B1D * mx.rsqrt(mean_square_B11) * weight

    def _silu(self, usual: Function, x: mx.array) -> Any:
        """Through `power`, as in `cpu_math`."""
        if x.dtype != mx.float32:
            return usual(x)
        return x / (self._constant(1.0, x.shape) + mx.power(self._constant(1 / math.e, x.shape), x))

    def _constant(self, value: float, shape: tuple[int, ...]) -> mx.array:
        """Broadcasting a number is an operation too."""
        if (value, shape) not in self._constants:
            self._constants[value, shape] = mx.broadcast_to(mx.array(value, mx.float32), shape)
        return self._constants[value, shape]


def _is_one_token(x: mx.array) -> bool:
    return x.dtype == mx.float32 and x.shape[-2:-1] == (1,)
