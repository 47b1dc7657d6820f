"""Adds up the gradient of a step's backward passes, and makes the update unless it is not finite."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx
from mlx.utils import tree_flatten

from engine.core.control import Control
from engine.core.events import Notice, Progress
from engine.core.records import Metrics, finite
from engine.learners.micro_batches import MicroBatch, by_divided_prompt, pass_sizes
from engine.models.array_trees import floats_in, with_floats
from engine.models.policy import Policy, Weights
from engine.settings import TrainSettings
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
            with policy.differentiable(
                bool(batches) and budget.needs_checkpointing(pass_sizes(policy, batches[place])[0])
            ):
                (loss, found), own_pulls = _add_gradient(total, policy, partial(measure, parts[place]), read)
            pulls = [pull + own for pull, own in zip(pulls, own_pulls, strict=True)]
            del own_pulls
            mx.eval(loss, found, total.by_weight, pulls)
            total.loss += float(loss)
            total.found.append(found)
        if prompt:
            control.poll()
            with policy.differentiable(budget.needs_checkpointing(pass_sizes(policy, batches[places[0]])[-1])):
                _add_gradient(total, policy, partial(_pulled, policy, prompt, pulls), None)
            mx.eval(total.by_weight)
    if control.ranks.size > 1:
        if scaler := policy.loss_scaler:
            scaler.back_off_to(min(control.ranks.exchange(scaler.scale)))
        own = total.by_weight or {name: mx.zeros(weight.shape) for name, weight in policy.weights().items()}
        total.loss, total.by_weight = control.ranks.sum(total.loss), control.ranks.sum_arrays(own)
    if policy.loss_scaler:
        policy.loss_scaler.count_update()
    return total


def _pulled(policy: Policy, prompt: list[int], pulls: list[mx.array]) -> Measured:
    pairs = zip(floats_in(policy.read_prompt(prompt)), pulls, strict=True)
    return mx.stack([(array * pull).sum() for array, pull in pairs]).sum(), {}


def _add_gradient(
    total: Accumulated, policy: Policy, measure: Callable[[], Measured], read: Any
) -> tuple[Measured, list[mx.array]]:
    """Gives what was measured, and the gradient of the prompt as it was `read`. A pass that overflows is done again."""
    scaler = policy.loss_scaler
    for scale in scaler.scales_to_try() if scaler else [1.0]:
        measured, gradients, pulls = _gradient(policy, measure, read, scale)
        if scaler is None:
            break
        is_finite = mx.isfinite(mx.stack([each.sum() for each in (*gradients.values(), *pulls)]).sum())
        mx.eval(is_finite, measured)
        if is_finite:
            scaler.back_off_to(scale)
        if is_finite or not mx.isfinite(measured[0]):  # No scale mends a loss that is not finite.
            break
    for name, gradient in gradients.items():
        total.by_weight[name] = total.by_weight[name] + gradient if name in total.by_weight else gradient
    return measured, pulls


def _gradient(
    policy: Policy, measure: Callable[[], Measured], read: Any, scale: float
) -> tuple[Measured, Weights, list[mx.array]]:
    """The loss is differentiated at `scale` times its size, and the gradients are brought back in float32."""

    def scaled(weights: dict[str, Any], floats: list[mx.array]) -> tuple[mx.array, Measured]:
        policy.network.update(weights)
        with policy.given(with_floats(read, floats)):
            measured = measure()
        return scale * measured[0], measured

    def unscaled(gradient: mx.array) -> mx.array:
        return gradient.astype(mx.float32) if scale == 1 else gradient.astype(mx.float32) / scale

    weights = policy.network.trainable_parameters()
    try:
        (_, measured), (tree, pulls) = mx.value_and_grad(scaled, argnums=(0, 1))(weights, floats_in(read))
    finally:
        policy.network.update(weights)
    return measured, {name: unscaled(each) for name, each in dict(tree_flatten(tree)).items()}, [*map(unscaled, pulls)]


def descend(
    optimizer: Optimizer, loss: float, gradient: Weights, train: TrainSettings, step: int, control: Control
) -> Metrics:
    """`loss`, `weight_change` and `grad_norm`, which is None if the update was skipped."""
    norm = optimizer.update(gradient, train, step) if math.isfinite(loss) else None
    if norm is None:
        control.emit(Notice(f"Step {step}: the gradient was not finite, so the update was skipped."))
    return {
        "loss": finite(loss),
        "grad_norm": norm,
        "weight_change": 0.0 if norm is None else finite(optimizer.last_change),
    }
