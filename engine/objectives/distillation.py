"""GKD's divergence (Agarwal et al. 2024), and the KL by which a model is held to its base.

Axis letters: B responses, T tokens, N tokens without padding, V vocabulary, K some tokens of it.
"""

import math

import mlx.core as mx

# More than float32 can lose in a sum of probabilities.
_ROUNDING = 1e-5


def tempered_logprobs(logits_BTV: mx.array, temperature: float) -> mx.array:
    logits_BTV = logits_BTV.astype(mx.float32) / temperature
    return logits_BTV - mx.logsumexp(logits_BTV, axis=-1, keepdims=True)


def divergence(beta: float, student_BTV: mx.array, teacher_BTV: mx.array) -> mx.array:
    """(B, T) of `β·KL(teacher ‖ m) + (1 − β)·KL(student ‖ m)`, where `m = β·teacher + (1 − β)·student`.

    It takes log-probabilities. That sum vanishes at either end, so 0 is `KL(teacher ‖ student)` and 1 the reverse.
    """
    if beta == 0:
        return _kl(teacher_BTV, student_BTV)
    if beta == 1:
        return _kl(student_BTV, teacher_BTV)
    mixture_BTV = mx.logaddexp(teacher_BTV + math.log(beta), student_BTV + math.log(1 - beta))
    return beta * _kl(teacher_BTV, mixture_BTV) + (1 - beta) * _kl(student_BTV, mixture_BTV)


def weighted_divergence(divergence_BT: mx.array, weights_BT: mx.array, step_tokens: int) -> tuple[mx.array, mx.array]:
    """The loss, and the divergence of the tokens that have a weight."""
    divergence_BT = mx.where(weights_BT > 0, divergence_BT, 0)
    return (divergence_BT * weights_BT).sum() / max(step_tokens, 1), divergence_BT


def logprobs_of(logits_NV: mx.array, tokens_NK: mx.array) -> mx.array:
    logits_NV = logits_NV.astype(mx.float32)
    return mx.take_along_axis(logits_NV, tokens_NK, axis=-1) - mx.logsumexp(logits_NV, axis=-1, keepdims=True)


def coarse_kl(teacher_NK: mx.array, student_NK: mx.array) -> mx.array:
    """(N,) of `KL(teacher ‖ student)` from the log-probabilities of K tokens, with all the others taken as one.

    It is at most the KL over the whole vocabulary, and like that it has no gradient where the two agree.
    """

    def with_rest(logprobs_NK: mx.array) -> mx.array:
        rest_N1 = mx.maximum(1 - logprobs_NK.exp().sum(axis=-1, keepdims=True), 0)
        return mx.concatenate([logprobs_NK, mx.log(rest_N1 + _ROUNDING)], axis=-1)

    return _kl(with_rest(teacher_NK), with_rest(student_NK))


def _kl(first_BTV: mx.array, second_BTV: mx.array) -> mx.array:
    return (mx.exp(first_BTV) * (first_BTV - second_BTV)).sum(axis=-1)
