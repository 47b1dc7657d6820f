"""The pieces that the agent and the rule are made of, as pure functions."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from engine.core.randomness import Key, stream

Weights = dict[str, mx.array]


class Dense(NamedTuple):
    w: mx.array
    b: mx.array

    def __call__(self, x: mx.array) -> mx.array:
        # One matrix product, where leading axes would make a batch of small ones.
        rows = x.reshape(-1, x.shape[-1]) @ self.w.reshape(self.w.shape[-2:]) + self.b
        return rows.reshape(*x.shape[:-1], -1)


class LstmState(NamedTuple):
    hidden: mx.array
    cell: mx.array


def mlp(layers: Sequence[Dense], x: mx.array) -> mx.array:
    for layer in layers[:-1]:
        x = mx.maximum(layer(x), 0)
    return layers[-1](x)


def lstm_step(layer: Dense, x: mx.array, state: LstmState) -> LstmState:
    i, g, f, o = mx.split(layer(mx.concatenate([x, state.hidden], axis=-1)), 4, axis=-1)
    cell = mx.sigmoid(f + 1) * state.cell + mx.sigmoid(i) * mx.tanh(g)
    return LstmState(mx.sigmoid(o) * mx.tanh(cell), cell)


def mix(layer: Dense, x_AF: mx.array) -> mx.array:
    """Each action's row is read beside the mean of all rows."""
    mean_AF = mx.broadcast_to(x_AF.mean(axis=-2, keepdims=True), x_AF.shape)
    return mx.maximum(layer(mx.concatenate([x_AF, mean_AF], axis=-1)), 0)


def of_action(values_TBA: mx.array, action_TB: mx.array) -> mx.array:
    """Any axes after the actions' are kept."""
    index = action_TB.reshape(*action_TB.shape, *[1] * (values_TBA.ndim - 2))
    return mx.take_along_axis(values_TBA, index, axis=2).squeeze(2)


def truncated_normal(shape: tuple[int, ...], deviation: float, key: Key) -> mx.array:
    """Cut at two deviations. Drawn by NumPy, so that a seed gives the same weights on every device."""
    random = stream(*key)
    values = random.standard_normal(shape)
    while (outside := np.abs(values) > 2).any():
        values[outside] = random.standard_normal(int(outside.sum()))
    return mx.array((deviation * values).astype(np.float32))
