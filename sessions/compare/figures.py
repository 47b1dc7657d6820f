"""The figures by which two stages or runs are compared, row by row."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from engine.core.intervals import mean_interval, paired_interval, rows_to_show, wilson_interval
from engine.core.records import Group, Metrics
from engine.methods.base import Method
from engine.methods.metrics import mean_of_known
from engine.methods.success import PassRule

# Rounding alone can set the same weights this far apart.
_DIGITS = 5
# What a loss that is not finite counts as.
_NOT_FINITE = 700.0


@dataclass(frozen=True)
class Measurement:
    """A stage's evaluation. It has no group for a row that is too long for the model."""

    groups: list[Group]
    skipped_rows: int


@dataclass(frozen=True)
class Figure:
    """`values` has a list for each stage, with a value for each row. `prompts` is equal for rows that repeat.

    `span` is how far apart two values can be, where that is known. More is better if `sign` is 1.
    """

    name: str
    values: list[list[float]]
    prompts: list[str]
    span: float | None = 1.0
    is_share: bool = True
    sign: int = 1

    def level(self, stage: int) -> Metrics:
        values = self.values[stage]
        if self.is_share:
            return wilson_interval(fmean(values), len(set(self.prompts)))
        return mean_interval(self._by_prompt(values))

    def differences(self, before: int = 0, after: int = -1) -> list[float]:
        pairs = zip(self.values[before], self.values[after], strict=True)
        return [now - then if round(now - then, _DIGITS) else 0.0 for then, now in pairs]

    def change(self, before: int = 0, after: int = -1) -> Metrics:
        return self.interval(self.differences(before, after))

    def interval(self, differences: list[float]) -> Metrics:
        if (span := self.span) is None:
            return mean_interval(self._by_prompt(differences))
        shares = paired_interval([each / span for each in self._by_prompt(differences)])
        return {key: span * each for key, each in shares.items()}

    def rows_to_show(self) -> int | None:
        return rows_to_show([each / (self.span or 1) for each in self._by_prompt(self.differences())], bool(self.span))

    def _by_prompt(self, values: list[float]) -> list[float]:
        """The copies of a row are one piece of evidence. Their sums are scaled so that the mean stays."""
        sums = defaultdict[str, float](float)
        for prompt, value in zip(self.prompts, values, strict=True):
            sums[prompt] += value
        return [each * len(sums) / len(values) for each in sums.values()]


def chance_of_a_pass(passes: list[bool], k: int) -> float:
    """That k of these, drawn without replacement, hold one that passed (Chen et al. 2021)."""
    return 1 - math.comb(len(passes) - sum(passes), k) / math.comb(len(passes), k)


def ks_for(samples: int) -> list[int]:
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})


def pass_at(k: int, rule: PassRule, stages: list[Measurement]) -> Figure:
    """Rows that are too long for the model come last, and have failed."""
    too_long = stages[0].skipped_rows
    values = [[chance_of_a_pass(rule.passes(group), k) for group in each.groups] + [0.0] * too_long for each in stages]
    return Figure(f"pass@{k}", values, prompts_of(stages) + list(map(str, range(too_long))))


def total_reward(stages: list[Measurement]) -> Figure:
    """A row that no reward scored counts as 0."""
    rewards = [[[each.reward or 0.0 for each in group.rollouts] for group in stage.groups] for stage in stages]
    seen = [reward for stage in rewards for row in stage for reward in row]
    values = [list(map(fmean, stage)) for stage in rewards]
    return Figure("reward", values, prompts_of(stages), max(seen) - min(seen) or 1.0, is_share=False)


def own_figure(method: Method, stages: list[Measurement]) -> Figure:
    """Of a method that samples nothing to score: how well the model fits the held-out responses."""
    details = [[group.rollouts[0].details for group in stage.groups] for stage in stages]
    for key, name in (("nll", "loss"), ("divergence", "divergence")):
        if key in details[0][0]:
            # Rows count by their tokens, as they do in the run's own figure.
            tokens = [mean_of_known(row["trained_tokens"] for row in stage) or 1.0 for stage in details]
            values = [
                [(_NOT_FINITE if row[key] is None else row[key]) * row["trained_tokens"] / mean for row in stage]
                for stage, mean in zip(details, tokens, strict=True)
            ]
            return Figure(name, values, prompts_of(stages), None, is_share=False, sign=-1)
    values = [[method.metrics([group])["accuracy"] or 0.0 for group in stage.groups] for stage in stages]
    return Figure("accuracy", values, prompts_of(stages))


def prompts_of(stages: list[Measurement]) -> list[str]:
    """Rows with one prompt and no answer differ in their other columns."""
    return [repr((group.identity, group.columns if group.answer is None else None)) for group in stages[0].groups]
