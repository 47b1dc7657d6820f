"""The pieces that the agent and the rule are made of, as pure functions."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from engine.core.randomness import Key, stream
from engine.host.arrays import Array, library_of

Weights = dict[str, Array]


class Dense(NamedTuple):
    w: Array
    b: Array

    def __call__(self, x: Array) -> Array:
        y = times(x, self.w)
        y += self.b
        return y

    def gradient(self, x: Array, cotangent: Array) -> "Dense":
        """From its input, and the cotangent of its output."""
        return Dense(_rows(x).T @ _rows(cotangent), _rows(cotangent).sum(axis=0))


class Distribution(NamedTuple):
    """Over the last axis. Its exponentials are taken once, for the rule, the loss and the gradient."""

    logits: Array
    probabilities: Array
    log_total: Array

    @classmethod
    def of(cls, logits: Array) -> "Distribution":
        xp, largest = library_of(logits), logits.max(axis=-1, keepdims=True)
        shares = xp.exp(logits - largest)
        total = shares.sum(axis=-1, keepdims=True)
        shares /= total
        return cls(logits, shares, (largest + xp.log(total))[..., 0])


class LstmState(NamedTuple):
    hidden: Array
    cell: Array


class Gates(NamedTuple):
    """An LSTM's: input, candidate, forget and output."""

    i: Array
    g: Array
    f: Array
    o: Array

    @classmethod
    def of(cls, logits: Array) -> "Gates":
        xp, size = library_of(logits), logits.shape[-1] // 4
        i, g, f, o = (logits[..., start : start + size] for start in range(0, 4 * size, size))
        return cls(1 / (1 + xp.exp(-i)), xp.tanh(g), 1 / (1 + xp.exp(-1 - f)), 1 / (1 + xp.exp(-o)))

    def step(self, cell: Array) -> LstmState:
        cell = self.f * cell + self.i * self.g
        return LstmState(self.o * library_of(cell).tanh(cell), cell)

    def cotangents(self, cell: Array, of_hidden: Array) -> tuple[Array, Array]:
        """Of their logits and of the `cell` that the step began with, from that of its hidden state."""
        xp, (i, g, f, o) = library_of(cell), self
        squashed = xp.tanh(f * cell + i * g)
        of_cell = of_hidden * o * (1 - squashed * squashed)
        of_logits = [of_cell * g * i * (1 - i), of_cell * i * (1 - g * g), of_cell * cell * f * (1 - f)]
        return xp.concatenate([*of_logits, of_hidden * squashed * o * (1 - o)], axis=-1), of_cell * f


def times(x: Array, w: Array) -> Array:
    # One matrix product, where leading axes would make a batch of small ones.
    return (_rows(x) @ w).reshape(*x.shape[:-1], -1)


def mlp(layers: Sequence[Dense], x: Array) -> Array:
    return mlp_trail(layers, x)[-1]


def mlp_trail(layers: Sequence[Dense], x: Array) -> list[Array]:
    """Each layer's input, and then the output."""
    trail = [x]
    for layer in layers[:-1]:
        trail.append(library_of(x).maximum(layer(trail[-1]), 0))
    return [*trail, layers[-1](trail[-1])]


def mix(layer: Dense, x_AF: Array) -> Array:
    """Each action's row is read beside the mean of all rows."""
    own, of_mean = library_of(x_AF).split(layer.w, 2)
    return library_of(x_AF).maximum(times(x_AF, own) + Dense(of_mean, layer.b)(x_AF.mean(axis=-2, keepdims=True)), 0)


def of_action(values_TBA: Array, action_TB: Array) -> Array:
    """Any axes after the actions' are kept. Steps beyond those of `action_TB` are passed over."""
    # Whole rows are copied, where `take_along_axis` would look up each number.
    firsts_TB = library_of(action_TB).arange(action_TB.size).reshape(action_TB.shape) * values_TBA.shape[2]
    return values_TBA.reshape(-1, *values_TBA.shape[3:])[firsts_TB + action_TB]


def one_hot(action: Array, actions: int) -> Array:
    xp = library_of(action)
    return xp.eye(actions, dtype=xp.float32)[action]


def truncated_normal(shape: tuple[int, ...], deviation: float, key: Key) -> mx.array:
    """Cut at two deviations. Drawn by NumPy, so that a seed gives the same weights on every device."""
    random = stream(*key)
    values = random.standard_normal(shape)
    while (outside := np.abs(values) > 2).any():
        values[outside] = random.standard_normal(int(outside.sum()))
    return mx.array((deviation * values).astype(np.float32))


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])
