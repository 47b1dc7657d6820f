"""GRPO (Shao et al. 2024), GSPO (Zheng et al. 2025), DAPO (Yu et al. 2025) and Dr. GRPO (Liu et al. 2025)."""

from typing import NamedTuple

import mlx.core as mx

from engine.settings import GroupMethod

# exp(20) is far outside any clip range, and its square is still finite in float32.
_LARGEST_LOG_RATIO = 20.0


class TokenCounts(NamedTuple):
    """Counts over the whole step, so that the losses of its parts add up to its loss."""

    completions: int
    tokens: int


class GroupLoss(NamedTuple):
    loss: mx.array
    ratio_BT: mx.array
    clipped_BT: mx.array


def kl_estimate(logprobs: mx.array, reference_logprobs: mx.array) -> mx.array:
    """`exp(d) − d − 1` with `d = reference − policy`: unbiased and never negative."""
    difference = mx.minimum(reference_logprobs - logprobs, _LARGEST_LOG_RATIO)
    return mx.expm1(difference) - difference


def group_loss(
    method: GroupMethod,
    logprobs_BT: mx.array,
    old_logprobs_BT: mx.array,
    reference_logprobs_BT: mx.array | None,
    advantages_B: mx.array,
    mask_BT: mx.array,
    step_size: TokenCounts,
) -> GroupLoss:
    """`−min(ρA, clip(ρ, 1 − ε, 1 + ε_high)·A) + β·KL` per token, averaged as the method does.

    ρ is the token's ratio, or for `gspo` the exponential of the completion's mean log-ratio.
    The mask may hold weights. `clipped_BT` marks the tokens where the clip has cut off the gradient.
    """
    weights_BT, mask_BT = mask_BT, mask_BT.astype(mx.bool_)
    lengths_B1 = mx.maximum(mask_BT.sum(axis=1, keepdims=True), 1)
    # Masking first keeps whatever the padding holds, NaN included, out of the gradient.
    logprobs_BT = mx.where(mask_BT, logprobs_BT, 0)
    log_ratio_BT = logprobs_BT - mx.where(mask_BT, old_logprobs_BT, 0)
    token_ratio_BT = mx.exp(mx.minimum(log_ratio_BT, _LARGEST_LOG_RATIO))
    ratio_BT = token_ratio_BT
    if method.name == "gspo":
        mean_B1 = log_ratio_BT.sum(axis=1, keepdims=True) / lengths_B1
        ratio_BT = mx.broadcast_to(mx.exp(mx.minimum(mean_B1, _LARGEST_LOG_RATIO)), mask_BT.shape)

    low = 1 - method.epsilon
    high = 1 + (method.epsilon if method.epsilon_high is None else method.epsilon_high)
    advantages_B1 = advantages_B[:, None]
    clipped_BT = ((advantages_B1 > 0) & (ratio_BT > high)) | ((advantages_B1 < 0) & (ratio_BT < low))
    loss_BT = -advantages_B1 * mx.where(clipped_BT, mx.clip(ratio_BT, low, high), ratio_BT)

    if method.beta:
        if reference_logprobs_BT is None:
            raise ValueError("A KL penalty needs the reference's log-probabilities.")
        kl_BT = kl_estimate(logprobs_BT, mx.where(mask_BT, reference_logprobs_BT, 0))
        loss_BT = loss_BT + method.beta * (kl_BT * token_ratio_BT if method.use_bias_correction_kl else kl_BT)

    loss_BT = mx.where(mask_BT, loss_BT, 0) * weights_BT
    if method.name == "dapo":
        loss = loss_BT.sum() / max(step_size.tokens, 1)
    elif method.name == "dr_grpo":
        loss = loss_BT.sum() / (step_size.completions * method.max_completion_length)
    else:
        loss = (loss_BT / lengths_B1).sum() / step_size.completions
    return GroupLoss(loss, ratio_BT, clipped_BT & mask_BT)
