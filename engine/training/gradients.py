"""Adds up the gradient of a step's backward passes, and makes the update unless it is not finite."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx
from mlx.utils import tree_flatten

from engine.events import Notice, Progress
from engine.models.array_trees import floats_in, with_floats
from engine.models.budget import Budget
from engine.models.policy import Policy, Weights
from engine.records import Figures, finite
from engine.settings import TrainSettings
from engine.trainer import Control
from engine.training.micro_batches import MicroBatch, by_divided_prompt
from engine.training.optimizer import Optimizer
from engine.vision.prompts import image_patches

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
    policy: Policy,
    parts: Sequence[Part],
    measure: Callable[[Part], Measured],
    control: Control,
    batches: Sequence[MicroBatch[Any]] = (),
) -> Accumulated:
    """Over all ranks, though `found` is of this one's parts. `batches` are the parts', and say how large each is.

    A divided group's pieces each give a gradient to its prompt's keys and values. One last pass takes their sum back
    through the prompt, so that memory holds the prompt or a piece, and never both.
    """
    total, budget = Accumulated(0.0, {}, []), policy.budget
    for prompt, places in by_divided_prompt(batches) if batches else [(None, list(range(len(parts))))]:
        read = policy.prompt_as_read(prompt) if prompt else None
        pulls: list[Any] = [0.0] * len(floats_in(read))
        for place in places:
            control.emit(Progress("gradient", place, len(parts)))
            control.poll()
            with policy.differentiable(bool(batches) and _is_too_large(budget, batches[place])):
                (loss, found), own_pulls = _add_gradient(total, policy, partial(measure, parts[place]), read)
            pulls = [pull + own.astype(mx.float32) for pull, own in zip(pulls, own_pulls, strict=True)]
            del own_pulls
            mx.eval(loss, found, total.by_weight, pulls)
            total.loss += float(loss)
            total.found.append(found)
        if prompt:
            control.poll()
            with policy.differentiable(budget.needs_checkpointing(len(prompt), len(prompt), image_patches(prompt))):
                _add_gradient(total, policy, partial(_pulled, policy, prompt, pulls), None)
            mx.eval(total.by_weight)
    if control.ranks.size > 1:
        own = total.by_weight or {name: mx.zeros(weight.shape) for name, weight in policy.weights().items()}
        total.loss, total.by_weight = control.ranks.sum(total.loss), control.ranks.sum_arrays(own)
    return total


def _is_too_large(budget: Budget, batch: MicroBatch[Any]) -> bool:
    patches = 0 if batch.is_piece else sum(map(image_patches, batch.prompts))
    return budget.needs_checkpointing(batch.tokens, batch.length, patches)


def _pulled(policy: Policy, prompt: list[int], pulls: list[mx.array]) -> Measured:
    pairs = zip(floats_in(policy.read_prompt(prompt)), pulls, strict=True)
    return mx.stack([(array * pull).sum() for array, pull in pairs]).sum(), {}


def _add_gradient(
    total: Accumulated, policy: Policy, measure: Callable[[], Measured], read: Any
) -> tuple[Measured, list[mx.array]]:
    """Gives what was measured, and the gradient of the prompt as it was `read`. Nothing is evaluated."""

    def measuring(weights: dict[str, Any], floats: list[mx.array]) -> Measured:
        policy.network.update(weights)
        with policy.given(with_floats(read, floats)):
            return measure()

    weights = policy.network.trainable_parameters()
    try:
        measured, (tree, pulls) = mx.value_and_grad(measuring, argnums=(0, 1))(weights, floats_in(read))
    finally:
        policy.network.update(weights)
    for name, gradient in dict(tree_flatten(tree)).items():
        gradient = gradient.astype(mx.float32)
        total.by_weight[name] = total.by_weight[name] + gradient if name in total.by_weight else gradient
    return measured, pulls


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
