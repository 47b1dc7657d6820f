"""Adds up the gradient of a step's micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from engine.core.control import Control
from engine.core.events import Progress
from engine.host.device import at_peak_memory
from engine.learners.batch import Arrays, LossOutput
from engine.learners.planning import by_divided_prompt, pass_sizes
from engine.models.memory.costs import PassSize
from engine.models.passes.array_trees import floats_in, with_floats
from engine.models.passes.decoding import Prefixes
from engine.models.passes.shared_prompt import read_common_prefix
from engine.models.policy import Policy, Weights
from engine.tokens.micro_batch import MicroBatch

# An overflow costs only the pass that is done again, so the scale starts high and keeps trying to rise.
_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 2.0**24, 2.0**-8, 2.0**40
_BACKOFF, _GROWTH, _UPDATES_BEFORE_GROWTH = 4, 2, 10
# A loss, as a function of the prefix that its pass continues.
LossOfPrefix = Callable[[Any], LossOutput]


@dataclass
class LossScaler:
    """float16 cannot hold the gradient of a mean over thousands of tokens (Micikevicius et al. 2018).

    The scale is a power of two, so that multiplying and dividing by it rounds nothing.
    """

    scale: float = _FIRST_SCALE
    clean_updates: int = 0

    def scales_to_try(self) -> list[float]:
        scales = [self.scale]
        while scales[-1] > _LEAST_SCALE:
            scales.append(scales[-1] / _BACKOFF)
        return scales

    def back_off_to(self, scale: float) -> None:
        if scale < self.scale:
            self.scale, self.clean_updates = scale, 0

    def count_update(self) -> None:
        self.clean_updates += 1
        if self.clean_updates >= _UPDATES_BEFORE_GROWTH:
            self.scale, self.clean_updates = min(_MOST_SCALE, self.scale * _GROWTH), 0


@dataclass
class Gradient:
    """Over all ranks, though `aux` is of this one's micro-batches."""

    loss: float = 0.0
    by_weight: Weights = field(default_factory=dict)
    aux: list[Arrays] = field(default_factory=list)


class _Summed:
    """The gradient of a cache that several passes go on from."""

    def __init__(self, cache: Any) -> None:
        self.gradients: list[Any] = [0.0] * len(floats_in(cache))

    def add(self, output: LossOutput, gradients: list[mx.array]) -> LossOutput:
        self.gradients = [summed + own for summed, own in zip(self.gradients, gradients, strict=True)]
        return output

    def through(self, read: Callable[[Any], Any], start: Any) -> LossOutput:
        """A loss with this gradient, of the cache that `read` makes anew after `start`."""
        pairs = zip(floats_in(read(start)), self.gradients, strict=True)
        return LossOutput(mx.stack([(array * gradient).sum() for array, gradient in pairs]).sum())


@at_peak_memory()
def accumulate(
    policy: Policy,
    parts: list[MicroBatch],
    loss_fn: Callable[[MicroBatch], LossOutput],
    control: Control,
    sampled: Prefixes | None = None,
    scaler: LossScaler | None = None,
) -> Gradient:
    """A divided group's pieces each give a gradient to its prompt's keys and values. One last pass takes their sum
    back through the prompt, so that memory holds the prompt or a piece, and never both. The prompts likewise give a
    gradient to their common prefix.
    """
    total, common = Gradient(), policy.common_prefix_of(parts)
    backward, of_common = partial(_backward, total, policy, scaler), _Summed(common)
    for prompt, run in by_divided_prompt(parts):
        prefix = policy.cached_prefill(prompt, common, (sampled or {}).get(prompt)) if prompt else None
        of_start = _Summed(prefix) if prompt else of_common
        for number, part in run:
            control.emit(Progress("gradient", number, len(parts)))
            control.poll()
            sizes, loss = pass_sizes(policy.budget, part), partial(_continuing, loss_fn, part)
            with policy.dropout.in_pass(number):
                output = of_start.add(*backward(sizes[0], loss, prefix if prompt else common))
            mx.eval(output.loss, output.aux, output.fixed, total.by_weight, of_start.gradients)
            part.fixed.update(output.fixed)
            total.loss += float(output.loss)
            total.aux.append(output.aux)
        if prompt:
            control.poll()
            loss = partial(of_start.through, partial(policy.backend.prefill, prompt))
            of_common.add(*backward(sizes[-1], loss, common))
            mx.eval(total.by_weight, of_common.gradients)
    if common:
        control.poll()
        tokens = parts[0].shared_tokens[0][: common.length]
        loss = partial(of_common.through, lambda _: read_common_prefix(policy.network, tokens))
        backward(PassSize(1, common.length), loss, None)
        mx.eval(total.by_weight)
    if control.ranks.size > 1:
        if scaler:
            scaler.back_off_to(min(control.ranks.exchange(scaler.scale)))
        own = total.by_weight or {name: mx.zeros(weight.shape) for name, weight in policy.weights().items()}
        total.loss, total.by_weight = control.ranks.sum(total.loss), control.ranks.sum_arrays(own)
    return total


def _continuing(loss_fn: Callable[[MicroBatch], LossOutput], part: MicroBatch, start: Any) -> LossOutput:
    return loss_fn(replace(part, prefix=start))


def _backward(
    total: Gradient, policy: Policy, scaler: LossScaler | None, size: PassSize, loss_fn: LossOfPrefix, prefix: Any
) -> tuple[LossOutput, list[mx.array]]:
    """Adds the weights' gradient to `total`, and gives the prefix's. A pass that overflows is done again."""
    for scale in scaler.scales_to_try() if scaler else [1.0]:
        with policy.differentiating(policy.budget.needs_checkpointing(size)):
            output, of_weights, of_prefix = _differentiate(policy, loss_fn, prefix, scale)
        if scaler is None:
            break
        is_finite = mx.isfinite(mx.stack([each.sum() for each in (*of_weights.values(), *of_prefix)]).sum())
        mx.eval(is_finite, output.loss, output.aux, output.fixed)
        if is_finite:
            scaler.back_off_to(scale)
        if is_finite or not mx.isfinite(output.loss):  # No scale mends a loss that is not finite.
            break
    for name, gradient in of_weights.items():
        total.by_weight[name] = total.by_weight[name] + gradient if name in total.by_weight else gradient
    return output, of_prefix


def _differentiate(
    policy: Policy, loss_fn: LossOfPrefix, prefix: Any, scale: float
) -> tuple[LossOutput, Weights, list[mx.array]]:
    """The loss is differentiated at `scale` times its size, and the gradients are brought back in float32."""

    def scaled(weights: dict[str, Any], floats: list[mx.array]) -> tuple[mx.array, LossOutput]:
        policy.network.update(weights)
        output = loss_fn(with_floats(prefix, floats))
        return scale * output.loss, output

    def unscaled(gradient: mx.array) -> mx.array:
        return gradient.astype(mx.float32) if scale == 1 else gradient.astype(mx.float32) / scale

    weights = policy.network.trainable_parameters()
    try:
        (_, output), (tree, of_prefix) = mx.value_and_grad(scaled, argnums=(0, 1))(weights, floats_in(prefix))
    finally:
        policy.network.update(weights)
    of_weights = {name: unscaled(each) for name, each in dict(tree_flatten(tree)).items()}
    return output, of_weights, list(map(unscaled, of_prefix))
