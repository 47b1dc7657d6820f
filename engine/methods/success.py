"""Whether a completion succeeded, as one of its rewards measures it."""

from dataclasses import dataclass
from statistics import fmean

from engine.core.records import Group, Metrics, Rollout
from engine.methods.metrics import mean_of_known


@dataclass(frozen=True)
class Success:
    """`low` and `high` are the reward's scores that count as 0 and as 1."""

    reward: str
    low: float = 0.0
    high: float = 1.0

    def of(self, rollout: Rollout) -> float | None:
        score = rollout.rewards.get(self.reward)
        return None if score is None else min(1.0, max(0.0, (score - self.low) / (self.high - self.low)))

    def mean(self, group: Group) -> float | None:
        return mean_of_known(map(self.of, group.rollouts))

    def passes(self, group: Group) -> list[bool]:
        """Of each completion that the reward scored."""
        return [score >= 1 for score in map(self.of, group.rollouts) if score is not None]

    def pass_at_1(self, groups: list[Group], bucket_order: list[str]) -> Metrics:
        """The share of samples that fully succeed, by bucket. Data with no buckets has one, `all`."""
        passed: dict[str, list[bool]] = {name: [] for name in bucket_order or ["all"]}
        for group in groups:
            passed.setdefault(group.bucket or "all", []).extend(self.passes(group))
        return {name: fmean(outcomes) for name, outcomes in passed.items() if outcomes}
