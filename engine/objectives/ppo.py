"""PPO (Schulman et al. 2017) with GAE (Schulman et al. 2016). Axis letters: B completions, T tokens."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from engine.methods.ppo import Ppo

Floats = NDArray[np.float64]
# exp() of more would overflow float32 once it is squared for the gradient's norm.
_LARGEST_LOG_RATIO = 20.0


@dataclass(frozen=True)
class PpoLoss:
    loss: mx.array
    policy_loss: mx.array
    value_loss: mx.array
    clipped_BT: mx.array


def token_rewards(score: float, logprobs_T: Floats, reference_T: Floats, kl_coef: float) -> Floats:
    """Each token pays `kl_coef` times its log-ratio to the reference, and the last gets the completion's score."""
    rewards_T = -kl_coef * (logprobs_T - reference_T)
    rewards_T[-1] += score
    return rewards_T


def generalised_advantages(rewards_T: Floats, values_T: Floats, gamma: float, lam: float) -> Floats:
    """`Aₜ = δₜ + γλ·Aₜ₊₁`, where `δₜ = rₜ + γ·Vₜ₊₁ − Vₜ`, and nothing follows the last token."""
    advantages_T: Floats = rewards_T + gamma * np.append(values_T[1:], 0.0) - values_T
    for position in reversed(range(len(advantages_T) - 1)):
        advantages_T[position] += gamma * lam * advantages_T[position + 1]
    return advantages_T


def whitened(advantages: list[Floats]) -> list[Floats]:
    """To mean 0 and sample variance 1, over all of a step's tokens."""
    together = np.concatenate(advantages)
    variance = together.var(ddof=1) if len(together) > 1 else 0.0
    return [(each - together.mean()) / np.sqrt(variance + 1e-8) for each in advantages]


def ppo_loss(
    method: Ppo,
    logprobs_BT: mx.array,
    values_BT: mx.array,
    *,
    old_logprobs_BT: mx.array,
    old_values_BT: mx.array,
    advantages_BT: mx.array,
    returns_BT: mx.array,
    weights_BT: mx.array,
    step_tokens: int,
) -> PpoLoss:
    """`max(−ρA, −clip(ρ)·A) + vf_coef·½·max((V − R)², (clip(V) − R)²)`, as a share of the mean over a step's tokens."""
    counted_BT = weights_BT > 0
    ratio_BT = mx.exp(mx.minimum(mx.where(counted_BT, logprobs_BT - old_logprobs_BT, 0), _LARGEST_LOG_RATIO))
    plain_BT = -advantages_BT * ratio_BT
    bounded_BT = -advantages_BT * mx.clip(ratio_BT, 1 - method.cliprange, 1 + method.cliprange)
    clipped_BT = (bounded_BT > plain_BT) & counted_BT
    policy_loss = (mx.where(clipped_BT, bounded_BT, plain_BT) * weights_BT).sum() / max(step_tokens, 1)

    values_BT = mx.where(counted_BT, values_BT, 0)
    reach = method.cliprange_value
    error_BT = (values_BT - returns_BT).square()
    near_error_BT = (mx.clip(values_BT, old_values_BT - reach, old_values_BT + reach) - returns_BT).square()
    worse_BT = mx.where(near_error_BT > error_BT, near_error_BT, error_BT)
    value_loss = 0.5 * (worse_BT * counted_BT).sum() / max(step_tokens, 1)
    return PpoLoss(policy_loss + method.vf_coef * value_loss, policy_loss, value_loss, clipped_BT)
