"""Responses reduced to what the losses on given responses need. Axis letters: B responses, T tokens."""

from dataclasses import dataclass

import mlx.core as mx


@dataclass(frozen=True)
class Likelihood:
    """Each response's weighted sum of log-probabilities, and how many of its tokens have any weight."""

    sum_B: mx.array
    tokens_B: mx.array

    @classmethod
    def of(cls, logprobs_BT: mx.array, weights_BT: mx.array) -> "Likelihood":
        # Masking first keeps whatever the padding holds, NaN included, out of the gradient.
        counted_BT = weights_BT > 0
        return cls((mx.where(counted_BT, logprobs_BT, 0) * weights_BT).sum(axis=1), counted_BT.sum(axis=1))

    @property
    def mean_B(self) -> mx.array:
        return self.sum_B / mx.maximum(self.tokens_B, 1)

    def __getitem__(self, rows: slice) -> "Likelihood":
        return Likelihood(self.sum_B[rows], self.tokens_B[rows])


def nll(responses: Likelihood, step_tokens: int) -> mx.array:
    """The mean negative log-probability over a step's tokens, or these responses' share of it."""
    return -responses.sum_B.sum() / max(step_tokens, 1)
