"""KTO (Ethayarajh et al. 2024). Axis letter: B responses. `Δ` is a summed log-probability less the reference's."""

from collections.abc import Sequence
from statistics import fmean

import mlx.core as mx

from engine.methods.kto import Kto


def reference_point(mismatched_deltas: Sequence[float]) -> float:
    """`z`: the mean `Δ` of prompts paired with another row's response, floored at 0. It has no gradient."""
    return max(0.0, fmean(mismatched_deltas)) if mismatched_deltas else 0.0


def kto_loss(method: Kto, delta_B: mx.array, is_desirable_B: mx.array, z: float, step_responses: int) -> mx.array:
    """`desirable_weight·(1 − σ(β(Δ − z)))` or `undesirable_weight·(1 − σ(β(z − Δ)))`, as a share of the step's mean."""
    gain_B = method.beta * (delta_B - z)
    desirable_B = method.desirable_weight * (1 - mx.sigmoid(gain_B))
    undesirable_B = method.undesirable_weight * (1 - mx.sigmoid(-gain_B))
    return mx.where(is_desirable_B, desirable_B, undesirable_B).sum() / step_responses
