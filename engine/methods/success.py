"""Whether a completion succeeded, as its rewards measure it."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from engine.core.intervals import wilson_interval
from engine.core.records import Group, Metrics, Rollout
from engine.methods.metrics import mean_of_known

ALL_ROWS = "all"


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


@dataclass(frozen=True)
class PassRule:
    """What pass@1 counts: one reward, or several that each score rows of their own."""

    measures: tuple[Success, ...]

    @property
    def name(self) -> str:
        return ", ".join(measure.reward for measure in self.measures)

    def passes(self, group: Group) -> list[bool]:
        """Of every completion. One that was not scored does not pass."""
        return [any(measure.of(rollout) == 1 for measure in self.measures) for rollout in group.rollouts]

    def figures(self, groups: list[Group], rows: dict[str, int] | None = None) -> Metrics:
        """`rows` counts the rows of each bucket. Those that have no group could not be sampled, and have failed."""
        rows = rows or Counter(group.bucket or ALL_ROWS for group in groups)
        passed = dict.fromkeys(rows, 0.0)
        for group in groups:
            passed[group.bucket or ALL_ROWS] += fmean(self.passes(group))
        total, repeats = sum(rows.values()), len(groups) - len({repr(group.identity) for group in groups})
        return {
            "pass_at_1": {name: passed[name] / count for name, count in rows.items()},
            "overall_pass_at_1": wilson_interval(sum(passed.values()) / total, total - repeats),
            "success": self.name,
        }


@dataclass(frozen=True)
class Candidates:
    """The rewards that may say whether a completion is correct: the `likeliest`, and `others` that read the row."""

    likeliest: tuple[Success, ...] = ()
    others: tuple[Success, ...] = ()

    def among(self, groups: list[Group]) -> PassRule | None:
        """None if it is unclear which says so: there is none, or two of them score the same row."""
        rows = {
            each: {number for number, group in enumerate(groups) if each.mean(group) is not None}
            for each in self.likeliest + self.others
        }
        covered = {number for each in self.likeliest for number in rows[each]}
        of_other_tasks = tuple(each for each in self.others if covered and rows[each] and not rows[each] & covered)
        for measures in (self.likeliest + of_other_tasks, self.likeliest):
            scored = [number for each in measures for number in rows[each]]
            if measures and len(scored) == len(set(scored)):
                return PassRule(measures)
        return None

    def figures(self, groups: list[Group], rows: dict[str, int] | None = None) -> Metrics:
        rule = self.among(groups)
        return rule.figures(groups, rows) if rule else {"pass_at_1": {}, "success": None}


def overall_pass_at_1(figures: Metrics) -> float | None:
    """An evaluation that was stored without it has only the figure of each bucket."""
    if overall := figures.get("overall_pass_at_1"):
        return float(overall["value"])
    return mean_of_known(figures.get("pass_at_1", {}).values())
