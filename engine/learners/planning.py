"""Divides a step into passes, and makes those that need no gradient.

The plan follows from the settings, never from free memory.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import mlx.core as mx

from engine.core.control import Control
from engine.core.events import Progress
from engine.core.prefixes import common_length
from engine.models.load import Models
from engine.models.memory.budget import Budget
from engine.models.memory.costs import PassSize
from engine.models.policy import Policy
from engine.tokens.micro_batch import MicroBatch
from engine.tokens.prompt import Prompt
from engine.tokens.sequences import TokenSequence

Groups = list[list[TokenSequence]]


def plan_passes(budget: Budget, groups: Groups, divisible: bool = True) -> list[MicroBatch]:
    """A pair is not `divisible`."""
    whole, pieces = [], []
    most = budget.pass_tokens(max((group[0].shared_length + _width(group) for group in groups), default=0))
    if budget.packs_rows and not divisible:
        return _in_packed_rows(groups, most)
    for group in groups:
        shared = group[0].shared_length
        if divisible and budget.shares_prompts and shared > 1 and MicroBatch([group]).tokens > most:
            # The prompt's own pass cannot be made smaller, so the others need be no smaller than it.
            size = most if budget.needs_checkpointing(PassSize(1, shared)) else max(most, shared)
            pieces += [MicroBatch([piece], is_piece=True) for piece in _by_length(group, size)]
        else:
            whole.append(group)
    return pack_groups(whole, most, budget.prompts_per_pass, divisible) + pieces


def pack_groups(
    groups: Groups, most_tokens: int, most_groups: int | None = None, divisible: bool = True
) -> list[MicroBatch]:
    """Packs whole groups of like length. One is divided, and its prompt run again, only if it does not fit alone."""
    parts = []
    for group in groups:
        size = max(1, (most_tokens - group[0].shared_length) // _width(group)) if divisible else len(group)
        if size < len(group):
            group = sorted(group, key=lambda sequence: len(sequence.targets))
        parts += [group[start : start + size] for start in range(0, len(group), size)]
    batches: list[MicroBatch] = []
    for group in sorted(parts, key=lambda group: (len(group), _width(group))):
        last = batches[-1].groups if batches else []
        joined = MicroBatch([*last, group])
        if last and len(last[0]) == len(group) and len(last) != most_groups and joined.tokens <= most_tokens:
            batches[-1] = joined
        else:
            batches.append(MicroBatch([group]))
    return batches


def pass_sizes(budget: Budget, batch: MicroBatch) -> list[PassSize]:
    """The batch's own pass and, if it is a piece, that of its prompt."""
    shared, rows, tower = batch.shared_length, len(batch.sequences), budget.tower_size(batch.groups[0][0].prompt)
    if batch.is_piece:
        return [PassSize(0, shared, rows, batch.width), PassSize(1, shared, tower=tower)]
    if batch.is_packed:
        # It holds no more than rows of its longest length would, with as many tokens in all.
        tokens = batch.tokens
        rows = math.ceil(tokens / max(len(each.weights) for each in batch.sequences))
        return [PassSize(0, 0, rows, tokens // rows)]
    if not budget.shares_prompts:
        return [PassSize(0, 0, rows, shared + batch.width, tower)]
    return [PassSize(len(batch.groups), shared, rows, batch.width, tower)]


def by_divided_prompt(batches: list[MicroBatch]) -> Iterator[tuple[Prompt | None, list[tuple[int, MicroBatch]]]]:
    """The numbered batches in runs: the pieces of one group with its prompt, and the others with None."""
    runs = groupby(enumerate(batches), lambda each: each[1].groups[0][0].prompt if each[1].is_piece else None)
    return ((prompt, list(run)) for prompt, run in runs)


def _in_packed_rows(groups: Groups, most_tokens: int) -> list[MicroBatch]:
    """In the order of their prompts, which puts those that begin alike side by side."""
    batches: list[MicroBatch] = []
    before, tokens = list[int](), 0
    for group in sorted(groups, key=lambda group: (len(group), _shared_inputs(group))):
        shared = _shared_inputs(group)
        alone = len(shared) + sum(len(sequence.targets) for sequence in group)
        tokens += alone - common_length(before, shared)
        if batches and len(batches[-1].groups[0]) == len(group) and tokens <= most_tokens:
            batches[-1].groups.append(group)
        else:
            batches.append(MicroBatch([group], is_packed=True))
            tokens = alone
        before = shared
    return batches


def _shared_inputs(group: list[TokenSequence]) -> list[int]:
    return group[0].prompt.token_ids[: group[0].shared_length - 1]


def _by_length(group: list[TokenSequence], most_tokens: int) -> Groups:
    pieces: Groups = []
    for sequence in sorted(group, key=lambda sequence: -len(sequence.targets)):
        if pieces and (len(pieces[-1]) + 1) * _width(pieces[-1]) <= most_tokens:
            pieces[-1].append(sequence)
        else:
            pieces.append([sequence])
    return pieces


def _width(group: list[TokenSequence]) -> int:
    return max(len(sequence.targets) for sequence in group)


def with_prefixes(policy: Policy, parts: list[MicroBatch], control: Control) -> Iterator[MicroBatch]:
    """Each part in turn, with the prompt of a divided group read once for all of its pieces."""
    common = policy.common_prefix_of(parts)
    for prompt, run in by_divided_prompt(parts):
        prefix = policy.cached_prefill(prompt, common) if prompt else common
        for number, part in run:
            control.emit(Progress("reference", number, len(parts)))
            control.poll()
            yield replace(part, prefix=prefix)


def fix_logprobs(
    name: str, policy: Policy, parts: list[MicroBatch], control: Control, temperature: float = 1.0
) -> None:
    for part in with_prefixes(policy, parts, control):
        part.fixed[name] = policy.logprobs(part, temperature)
        mx.eval(part.fixed[name])


def fix_reference_logprobs(models: Models, parts: list[MicroBatch], control: Control, temperature: float = 1.0) -> None:
    if parts:
        with models.reference() as reference:
            fix_logprobs("reference", reference, parts, control, temperature)
