"""Adds up the gradient of a step's backward passes, and makes the update unless it is not finite."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from engine.events import Notice, Progress
from engine.models.policy import Policy, Weights
from engine.records import Figures, finite
from engine.settings import TrainSettings
from engine.trainer import Control
from engine.training.optimizer import Optimizer

Part = TypeVar("Part")
Arrays = dict[str, mx.array]
# A part's share of the step's loss, and whatever else it found on the way.
Measured = tuple[mx.array, Arrays]


@dataclass
class Accumulated:
    loss: float
    by_weight: Weights
    found: list[Arrays]


def accumulate(
    policy: Policy, parts: Sequence[Part], measure: Callable[[Part], Measured], control: Control
) -> Accumulated:
    total = Accumulated(0.0, {}, [])
    for index, part in enumerate(parts):
        control.emit(Progress("gradient", index, len(parts)))
        control.poll()
        with policy.differentiable():
            (loss, found), tree = nn.value_and_grad(policy.network, measure)(part)
        for name, gradient in dict(tree_flatten(tree)).items():
            total.by_weight[name] = gradient.astype(mx.float32) + total.by_weight.get(name, 0)
        mx.eval(loss, found, total.by_weight)
        total.loss += float(loss)
        total.found.append(found)
    return total


def descend(
    optimizer: Optimizer, loss: float, gradient: Weights, train: TrainSettings, step: int, control: Control
) -> Figures:
    """`loss`, `weight_change` and `grad_norm`, which is None if the update was skipped."""
    norm = optimizer.update(gradient, train, step) if math.isfinite(loss) else None
    if norm is None:
        control.emit(Notice(f"Step {step}: the gradient was not finite, so the update was skipped."))
    return {
        "loss": finite(loss),
        "grad_norm": norm,
        "weight_change": 0.0 if norm is None else finite(optimizer.last_change),
    }
