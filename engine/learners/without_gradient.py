"""The passes that a learner makes before it differentiates any."""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from engine.core.control import Control
from engine.core.events import Progress
from engine.learners.planning import by_divided_prompt
from engine.models.policy import Policy
from engine.models.reference import Models
from engine.tokens.micro_batch import MicroBatch


def with_prefixes(policy: Policy, parts: list[MicroBatch], control: Control) -> Iterator[MicroBatch]:
    """Each part in turn, with the prompt of a divided group read once for all of its pieces."""
    stem = policy.stem_of(parts)
    for prompt, run in by_divided_prompt(parts):
        prefix = policy.cached_prefill(prompt, stem=stem) if prompt and policy.backend.shares_prompts else None
        for number, part in run:
            control.emit(Progress("reference", number, len(parts)))
            control.poll()
            yield replace(part, prefix=prefix, stem=stem, one_copy=policy.keeps_one_copy(part))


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
