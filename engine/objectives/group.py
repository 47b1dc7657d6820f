"""The losses of the group methods. Axis letters: B completions, T tokens."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import mlx.core as mx

from engine.methods.group import Cispo, GroupMethod

# exp(20) is far outside any clip range, and its square is still finite in float32.
_LARGEST_LOG_RATIO = 20.0


class TokenCounts(NamedTuple):
    """Counts over the whole step, so that the losses of its parts add up to its loss."""

    completions: int
    tokens: int


class GroupInputs(NamedTuple):
    logprobs_BT: mx.array
    old_logprobs_BT: mx.array
    reference_logprobs_BT: mx.array | None
    advantages_B: mx.array
    weights_BT: mx.array


class GroupLoss(NamedTuple):
    loss: mx.array
    ratio_BT: mx.array
    clipped_BT: mx.array


def kl_estimate(logprobs: mx.array, reference_logprobs: mx.array) -> mx.array:
    """`exp(d) − d − 1` with `d = reference − policy`: unbiased and never negative."""
    difference = mx.minimum(reference_logprobs - logprobs, _LARGEST_LOG_RATIO)
    return mx.expm1(difference) - difference


def grpo_loss(method: GroupMethod, inputs: GroupInputs, counts: TokenCounts) -> GroupLoss:
    return group_loss(method, inputs, clipped_surrogate, counts.completions, averages_each_completion=True)


def gspo_loss(method: GroupMethod, inputs: GroupInputs, counts: TokenCounts) -> GroupLoss:
    return group_loss(
        method, inputs, clipped_surrogate, counts.completions, averages_each_completion=True, level="sequence"
    )


def dapo_loss(method: GroupMethod, inputs: GroupInputs, counts: TokenCounts) -> GroupLoss:
    return group_loss(method, inputs, clipped_surrogate, max(counts.tokens, 1))


def dr_grpo_loss(method: GroupMethod, inputs: GroupInputs, counts: TokenCounts) -> GroupLoss:
    return group_loss(method, inputs, clipped_surrogate, counts.completions * method.max_completion_length)


def cispo_loss(method: Cispo, inputs: GroupInputs, counts: TokenCounts) -> GroupLoss:
    """`−min(ρ, ε_high)·A·log π`, where the weight has no gradient."""

    def surrogate(
        _: Cispo, ratio_BT: mx.array, logprobs_BT: mx.array, advantages_B1: mx.array
    ) -> tuple[mx.array, mx.array]:
        weights_BT = mx.stop_gradient(mx.minimum(ratio_BT, method.epsilon_high))
        return -weights_BT * advantages_B1 * logprobs_BT, (ratio_BT > method.epsilon_high) & (advantages_B1 > 0)

    return group_loss(method, inputs, surrogate, max(counts.tokens, 1))


def clipped_surrogate(
    method: GroupMethod, ratio_BT: mx.array, logprobs_BT: mx.array, advantages_B1: mx.array
) -> tuple[mx.array, mx.array]:
    """`−min(ρA, clip(ρ, 1 − ε, 1 + ε_high)·A)`, and the tokens whose gradient the clip has cut off."""
    low = 1 - method.epsilon
    high = 1 + (method.epsilon if method.epsilon_high is None else method.epsilon_high)
    clipped_BT = ((advantages_B1 > 0) & (ratio_BT > high)) | ((advantages_B1 < 0) & (ratio_BT < low))
    return -advantages_B1 * mx.where(clipped_BT, mx.clip(ratio_BT, low, high), ratio_BT), clipped_BT


def group_loss(
    method: GroupMethod,
    inputs: GroupInputs,
    surrogate: Callable[..., tuple[mx.array, mx.array]],
    denominator: int,
    averages_each_completion: bool = False,
    level: Literal["token", "sequence"] = "token",
) -> GroupLoss:
    """`surrogate(ρ) + β·KL`, summed over the tokens and divided by `denominator`.

    ρ is the token's ratio, or at the sequence level the exponential of the completion's mean log-ratio.
    """
    mask_BT = inputs.weights_BT.astype(mx.bool_)
    lengths_B1 = mx.maximum(mask_BT.sum(axis=1, keepdims=True), 1)
    # Masking first keeps whatever the padding holds, NaN included, out of the gradient.
    logprobs_BT = mx.where(mask_BT, inputs.logprobs_BT, 0)
    log_ratio_BT = logprobs_BT - mx.where(mask_BT, inputs.old_logprobs_BT, 0)
    ratio_BT = token_ratio_BT = mx.exp(mx.minimum(log_ratio_BT, _LARGEST_LOG_RATIO))
    if level == "sequence":
        mean_B1 = log_ratio_BT.sum(axis=1, keepdims=True) / lengths_B1
        ratio_BT = mx.broadcast_to(mx.exp(mx.minimum(mean_B1, _LARGEST_LOG_RATIO)), mask_BT.shape)
    loss_BT, clipped_BT = surrogate(method, ratio_BT, logprobs_BT, inputs.advantages_B[:, None])

    if method.beta:
        if inputs.reference_logprobs_BT is None:
            raise ValueError("A KL penalty needs the reference's log-probabilities.")
        kl_BT = kl_estimate(logprobs_BT, mx.where(mask_BT, inputs.reference_logprobs_BT, 0))
        loss_BT = loss_BT + method.beta * (kl_BT * token_ratio_BT if method.use_bias_correction_kl else kl_BT)

    loss_BT = mx.where(mask_BT, loss_BT, 0) * inputs.weights_BT
    loss = (loss_BT / lengths_B1 if averages_each_completion else loss_BT).sum() / denominator
    return GroupLoss(loss, ratio_BT, clipped_BT & mask_BT)
