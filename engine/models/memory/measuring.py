"""Measures what a token costs in an architecture whose factors are not known."""

import math
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten

from engine.host.device import peak_bytes_of
from engine.models.memory.costs import Costs, PassSize
from engine.models.passes.output_head import OutputHead
from engine.models.passes.training_mode import training_mode
from engine.tokens.prompt import Prompt

_SHORT_ROW, _LONG_ROW = 16, 64
# A GPU frees its buffers in no fixed order. Coarse steps keep that from changing the plan from one run to the next.
_STEPS_PER_DOUBLING = 6

Forward = Callable[[nn.Module, Prompt], mx.array]


def measured_costs(costs: Costs, head: OutputHead, forward: Forward, token: int) -> Costs:
    """From two backward passes, whose difference is free of all that does not grow with the tokens."""
    network = head.network

    def backward(length: int) -> None:
        with training_mode(network), head.bypassed():
            _, tree = nn.value_and_grad(
                network, lambda: forward(network, Prompt([token] * length)).astype(mx.float32).sum()
            )()
        # The gradients of whole matrices would hide the activations.
        mx.eval([each for name, each in dict(tree_flatten(tree)).items() if "lora_" in name or each.ndim == 1])

    def growth(of: Costs) -> float:
        return of.language_bytes(PassSize(0, 0, 1, _LONG_ROW)) - of.language_bytes(PassSize(0, 0, 1, _SHORT_ROW))

    measured = peak_bytes_of(lambda: backward(_LONG_ROW)) - peak_bytes_of(lambda: backward(_SHORT_ROW))
    of_attention = growth(replace(costs, per_token=0))
    factor = max(1.0, (measured - of_attention) / max(1.0, growth(costs) - of_attention))
    rounded = 2 ** (round(_STEPS_PER_DOUBLING * math.log2(factor)) / _STEPS_PER_DOUBLING)
    return replace(costs, per_token=rounded * costs.per_token)
