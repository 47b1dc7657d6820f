"""The bucket bandit, after Absolute Zero (Zhao et al. 2025): train where success is rare but not absent."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import numpy as np

from engine.core.errors import InputError
from engine.settings import CurriculumSettings
from engine.settings.tables import PER_PROMPT

# Each level of a task starts with this share of the score of the one below, so that a run begins at the bottom.
_SCORE_OF_THE_NEXT_LEVEL = 0.6


@dataclass
class BucketRecord:
    score: float
    groups: int = 0
    success: float | None = None


def check_target(settings: CurriculumSettings | None, buckets: list[str]) -> None:
    if settings and settings.mode != PER_PROMPT and not buckets:
        raise InputError(
            'curriculum: the data has no buckets. Name their column under [data.columns]: bucket = "…", '
            'or set curriculum.mode = "per-prompt", which needs none.'
        )
    if settings and settings.target not in (None, *buckets):
        raise InputError(f"curriculum.target: '{settings.target}' is not a bucket. Use one of {', '.join(buckets)}.")


class Bandit:
    def __init__(
        self,
        buckets: list[str],
        settings: CurriculumSettings,
        weights: dict[str, float] | None = None,
        rungs: dict[str, int] | None = None,
    ) -> None:
        """`weights` multiply each bucket's chance. `rungs` counts the easier levels of its task, if it is a level."""
        self.settings, self._weights, self._rungs = settings, weights, rungs or {}
        self._records = {name: self._fresh(name) for name in buckets}
        # The source of each bucket, if every source is to keep its share, and only its levels compete.
        self.sources: dict[str, str] = {}

    def probabilities(self) -> dict[str, float]:
        chances = self._within_sources() if self.sources else self._unweighted(list(self._records))
        if not self._weights:
            return chances
        total = sum(chance * self._weights[name] for name, chance in chances.items())
        return {name: chance * self._weights[name] / total for name, chance in chances.items()}

    def _within_sources(self) -> dict[str, float]:
        """A source's levels have shared its weight, so their chances average 1."""
        rivals = (list(names) for _, names in groupby(self._records, self.sources.__getitem__))
        return {name: chance * len(names) for names in rivals for name, chance in self._unweighted(names).items()}

    def _unweighted(self, names: list[str]) -> dict[str, float]:
        settings = self.settings
        if settings.mode == "target-only":
            return {name: float(name == (settings.target or names[-1])) for name in names}
        if settings.mode == "uniform":
            return dict.fromkeys(names, 1 / len(names))
        scores = np.array([self._records[name].score for name in names])
        weights = np.exp((scores - scores.max()) / settings.temperature)
        mixed = (1 - settings.exploration) * weights / weights.sum() + settings.exploration / len(names)
        return dict(zip(names, mixed.tolist(), strict=True))

    def draw(self, random: np.random.Generator, without: Collection[str] = ()) -> str | None:
        """None if no other bucket has a chance."""
        chances = {name: chance for name, chance in self.probabilities().items() if name not in without}
        if not (total := sum(chances.values())):
            return None
        return list(chances)[random.choice(len(chances), p=[chance / total for chance in chances.values()])]

    def pass_over(self, bucket: str) -> None:
        """There is nothing to learn from a bucket that has no usable row."""
        self._records[bucket].score = 0.0

    def observe(self, bucket: str, success: float | None) -> None:
        """Count a group. `success` is its mean in 0..1, or None if the success reward did not apply."""
        record, decay = self._records[bucket], self.settings.decay
        record.groups += 1
        if success is not None:
            learnability = 0.0 if success == 0 else 1 - success
            record.score = decay * record.score + (1 - decay) * learnability
            recent = success if record.success is None else record.success
            record.success = decay * recent + (1 - decay) * success

    def state(self) -> dict[str, dict[str, Any]]:
        return {name: asdict(record) for name, record in self._records.items()}

    def restore(self, state: dict[str, dict[str, Any]]) -> None:
        # A fork may bring other data, and with it buckets that the state does not know.
        self._records = {
            name: BucketRecord(**state[name]) if name in state else self._fresh(name) for name in self._records
        }

    def _fresh(self, bucket: str) -> BucketRecord:
        return BucketRecord(self.settings.initial_score * _SCORE_OF_THE_NEXT_LEVEL ** self._rungs.get(bucket, 0))
