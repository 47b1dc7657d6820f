"""Divides a step into backward passes. The plan follows from the settings, never from free memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Generic, Protocol, TypeVar

import mlx.core as mx

from engine.models.budget import Budget
from engine.models.costs import PassSize, TowerSize
from engine.models.logprobs import LEAST_WIDTH


class HasTokens(Protocol):
    @property
    def token_ids(self) -> list[int]: ...


class Planned(Protocol):
    """A policy, or the outline of one."""

    @property
    def budget(self) -> Budget: ...

    @property
    def shares_prompts(self) -> bool: ...

    @property
    def prompts_per_pass(self) -> int | None: ...

    def tower_size(self, prompt: list[int]) -> TowerSize: ...


Written = TypeVar("Written", bound=HasTokens)


@dataclass
class MicroBatch(Generic[Written]):
    """Prompts, each with the same number of consecutive rollouts.

    The pieces of a divided group follow one another, and share one reading of its prompt.
    """

    prompts: list[list[int]] = field(default_factory=list)
    rollouts: list[Written] = field(default_factory=list)
    is_piece: bool = False

    @property
    def tokens(self) -> int:
        """With padding. A piece's prompt has a pass of its own."""
        of_prompts = 0 if self.is_piece else len(self.prompts) * max(map(len, self.prompts))
        return of_prompts + len(self.rollouts) * _longest(self.rollouts)

    @property
    def completions(self) -> list[list[int]]:
        return [rollout.token_ids for rollout in self.rollouts]

    def per_token(self, rows: list[list[float]]) -> mx.array:
        """One value per completion token, padded with 0 to the shape of the log-probabilities."""
        width = max(LEAST_WIDTH, *map(len, rows))
        return mx.array([row + [0.0] * (width - len(row)) for row in rows])

    def mask(self) -> mx.array:
        return self.per_token([[1.0] * len(completion) for completion in self.completions])


def plan_passes(
    policy: Planned, groups: list[tuple[list[int], list[Written]]], divisible: bool = True
) -> list[MicroBatch[Written]]:
    """Within the policy's budget."""
    whole, pieces = [], []
    lengths = [len(prompt) + _longest(rollouts) for prompt, rollouts in groups]
    budget = policy.budget.pass_tokens(max(lengths, default=0))
    for prompt, rollouts in groups:
        if divisible and policy.shares_prompts and len(prompt) > 1 and MicroBatch([prompt], rollouts).tokens > budget:
            # The prompt's own pass cannot be made smaller, so the others need be no smaller than it.
            size = budget if policy.budget.needs_checkpointing(PassSize(1, len(prompt))) else max(budget, len(prompt))
            pieces += [MicroBatch([prompt], piece, is_piece=True) for piece in _by_length(rollouts, size)]
        else:
            whole.append((prompt, rollouts))
    return plan_micro_batches(whole, budget, policy.prompts_per_pass, divisible) + pieces


def pass_sizes(policy: Planned, batch: MicroBatch[Written]) -> list[PassSize]:
    """The batch's own pass and, if it is a piece, that of its prompt."""
    prompt, rows, row_length = max(batch.prompts, key=len), len(batch.rollouts), _longest(batch.rollouts)
    tower = policy.tower_size(prompt)
    if batch.is_piece:
        return [PassSize(0, len(prompt), rows, row_length), PassSize(1, len(prompt), tower=tower)]
    if not policy.shares_prompts:
        return [PassSize(0, 0, rows, len(prompt) + row_length, tower)]
    return [PassSize(len(batch.prompts), len(prompt), rows, row_length, tower)]


def by_divided_prompt(batches: Sequence[MicroBatch[Written]]) -> Iterator[tuple[list[int] | None, list[int]]]:
    """The batches' places, in runs: the pieces of one group with its prompt, and others with None."""
    for _, run in groupby(range(len(batches)), lambda at: batches[at].is_piece and id(batches[at].prompts[0])):
        first, *others = run
        yield batches[first].prompts[0] if batches[first].is_piece else None, [first, *others]


def _by_length(rollouts: list[Written], budget: int) -> list[list[Written]]:
    pieces: list[list[Written]] = []
    for rollout in sorted(rollouts, key=lambda rollout: -len(rollout.token_ids)):
        if pieces and (len(pieces[-1]) + 1) * _longest(pieces[-1]) <= budget:
            pieces[-1].append(rollout)
        else:
            pieces.append([rollout])
    return pieces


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
        if batches and is_even and len(last.prompts) != most_prompts and joined.tokens <= budget:
            batches[-1] = joined
        else:
            batches.append(MicroBatch([prompt], rollouts))
    return batches


def _longest(rollouts: list[Written]) -> int:
    return max(len(rollout.token_ids) for rollout in rollouts)
