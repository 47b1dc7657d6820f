"""Divides a step into backward passes. The plan follows from the settings, never from free memory."""

from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import mlx.core as mx

from engine.models.logprobs import LEAST_WIDTH


class HasTokens(Protocol):
    @property
    def token_ids(self) -> list[int]: ...


Written = TypeVar("Written", bound=HasTokens)


@dataclass
class MicroBatch(Generic[Written]):
    """Prompts, each with the same number of consecutive rollouts."""

    prompts: list[list[int]] = field(default_factory=list)
    rollouts: list[Written] = field(default_factory=list)

    @property
    def completions(self) -> list[list[int]]:
        return [rollout.token_ids for rollout in self.rollouts]

    def per_token(self, rows: list[list[float]]) -> mx.array:
        """One value per completion token, padded with 0 to the shape of the log-probabilities."""
        width = max(LEAST_WIDTH, *map(len, rows))
        return mx.array([row + [0.0] * (width - len(row)) for row in rows])

    def mask(self) -> mx.array:
        return self.per_token([[1.0] * len(completion) for completion in self.completions])


def plan_micro_batches(
    groups: list[tuple[list[int], list[Written]]], budget: int, most_prompts: int | None = None, divisible: bool = True
) -> list[MicroBatch[Written]]:
    """Pack whole groups of like length up to `budget` tokens, padding included.

    A group is divided, and its prompt run again, only if it does not fit on its own. A pair is not `divisible`.
    """
    pieces = []
    for prompt, rollouts in groups:
        size = max(1, (budget - len(prompt)) // _longest(rollouts)) if divisible else len(rollouts)
        if size < len(rollouts):
            rollouts = sorted(rollouts, key=lambda rollout: len(rollout.token_ids))
        pieces += [(prompt, rollouts[start : start + size]) for start in range(0, len(rollouts), size)]
    batches: list[MicroBatch[Written]] = []
    for prompt, rollouts in sorted(pieces, key=lambda piece: (len(piece[1]), _longest(piece[1]))):
        last = batches[-1] if batches else MicroBatch()
        joined = MicroBatch([*last.prompts, prompt], last.rollouts + rollouts)
        is_even = len(joined.rollouts) == len(joined.prompts) * len(rollouts)
        if batches and is_even and len(last.prompts) != most_prompts and _padded_tokens(joined) <= budget:
            batches[-1] = joined
        else:
            batches.append(MicroBatch([prompt], rollouts))
    return batches


def _longest(rollouts: list[Written]) -> int:
    return max(len(rollout.token_ids) for rollout in rollouts)


def _padded_tokens(batch: MicroBatch[Written]) -> int:
    return len(batch.prompts) * max(map(len, batch.prompts)) + len(batch.rollouts) * _longest(batch.rollouts)
