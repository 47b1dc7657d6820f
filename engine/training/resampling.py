"""DAPO's dynamic sampling: of all that a step's rounds sampled, the groups that it trains on."""

from dataclasses import replace

from engine.core.records import Group
from engine.learners.batch import Batch


def has_signal(group: Group) -> bool:
    return any(rollout.advantage for rollout in group.rollouts)


def best_of_rounds(rounds: list[Batch], size: int) -> Batch:
    """The first groups that did not tie. If those are too few, tied ones fill the batch."""
    pairs = [pair for batch in rounds for pair in zip(batch.tasks, batch.groups, strict=True)]
    chosen = sorted(sorted(range(len(pairs)), key=lambda index: not has_signal(pairs[index][1]))[:size])
    groups = [replace(pairs[index][1], group=number) for number, index in enumerate(chosen)]
    tokens = [sum(rollout.length for group in batch.groups for rollout in group.rollouts) for batch in rounds]
    entropy = sum((batch.entropy or 0.0) * count for batch, count in zip(rounds, tokens, strict=True)) / sum(tokens)
    return Batch([pairs[index][0] for index in chosen], groups, prefixes=rounds[-1].prefixes, entropy=entropy)
