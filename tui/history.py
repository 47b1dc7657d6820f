"""The figures that are plotted, kept compactly and thinned to what a plot can show."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from engine.core.records import Metrics
from engine.methods.base import Method
from engine.methods.group import GroupMethod
from engine.methods.success import overall_pass_at_1
from sessions.compare.comparison import equal_stretches
from sessions.formatting.wording import interval, number, one_line, pass_at_1_title
from tui.widgets.language import say

EVALUATION = "evaluation"
# A step's figures, by key, with their titles.
_OF_STEPS = {
    key: key.replace("_", " ")
    for key in (
        *("reward", "loss", "entropy", "length", "accuracy", "margin", "value", "perplexity", "divergence"),
        *("clipped_fraction", "tied_fraction", "cut_fraction", "flat_fraction", "turns", "tool_calls", "tool_errors"),
        *("chosen_reward", "rejected_reward", "value_loss", "policy_loss", "explained_variance", "objective"),
        *("episode_return", "step_reward", "y_loss", "z_loss", "next_policy_loss"),
    )
} | {
    **{"kl": "KL", "grad_norm": "gradient norm", "z": "KTO's z", "exact_expected_reward": "expected reward"},
    **{"valid_call_fraction": "valid calls", "turn_limit_fraction": "at the turn limit", "replay_kl": "replay KL"},
    "logprob_gap": "log-prob gap",
}
# An evaluation's, with the figure that each is drawn from.
HELD_OUT = {
    EVALUATION: ("reward", "held-out reward"),
    "pass_at_1": ("pass_at_1", "held-out pass@1"),
    "cer": ("cer", "held-out CER"),
    "evaluated_return": ("episode_return", "evaluated return"),
    "wer": ("wer", "held-out WER"),
    "exact_match": ("exact_match", "held-out exact match"),
    **{f"held_out_{key}": (key, f"held-out {key}") for key in ("loss", "accuracy", "margin", "divergence")},
    "held_out_turns": ("turns", "held-out turns"),
    "held_out_valid_calls": ("valid_call_fraction", "held-out valid calls"),
    "general_accuracy": ("general_accuracy", "general accuracy"),
}
TITLES = _OF_STEPS | {key: title for key, (_, title) in HELD_OUT.items()}
RATES = (
    *("accuracy", "clipped_fraction", "tied_fraction", "cut_fraction", "flat_fraction", "pass_at_1", "exact_match"),
    *("held_out_accuracy", "valid_call_fraction", "turn_limit_fraction", "held_out_valid_calls"),
    "general_accuracy",
)
# A float32 loss that is 0 in exact arithmetic reads as noise of about this size.
FLAT_RANGE = 1e-6
_FEWEST_FOR_A_SHAPE, _UNSEEN_DIFFERENCE = 4, 0.1
_OF_REWARDS_HELD_OUT = (EVALUATION, "pass_at_1", "exact_match")
NO_PASS_AT_1 = "no pass@1: set train.success to the reward that means correct"
_LOGGED, _REWARD = "logged.", "rewards."


def title_of(key: str, translate: Callable[[str], str]) -> str:
    """A reward, and what it has logged, keep the names that their author gave them."""
    return one_line(key.partition(".")[2]) if key.startswith((_LOGGED, _REWARD)) else translate(TITLES[key])


def pass_at_1_of(evaluation: Metrics) -> str:
    """With its interval, or else what to set in order to have one. Empty for a method that has no rewards."""
    if "success" in evaluation and not evaluation["success"]:
        return say(NO_PASS_AT_1)
    if overall := evaluation.get("overall_pass_at_1"):
        return f"{one_line(pass_at_1_title(evaluation))} {interval(overall, '.2f')}"
    value = overall_pass_at_1(evaluation)
    return "" if value is None else f"{one_line(pass_at_1_title(evaluation))} {number(value)}"


@dataclass
class Series:
    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of(cls, points: Iterable[tuple[int, float | None]]) -> "Series":
        series = cls()
        for point in points:
            series.add(*point)
        return series

    @property
    def is_flat(self) -> bool:
        return len(self.values) > 1 and self.high - self.low < FLAT_RANGE

    def looks_like(self, other: "Series") -> bool:
        """Whether the two would be drawn alike, each on its own scale."""
        if not self.steps or self.steps != other.steps:
            return False
        if len(self.steps) < _FEWEST_FOR_A_SHAPE or self.is_flat or other.is_flat:
            return self.values == other.values
        own, others = ((np.asarray(each.values) - each.low) / (each.high - each.low) for each in (self, other))
        return bool(np.abs(own - others).max() < _UNSEEN_DIFFERENCE)

    def add(self, step: int, value: float | None) -> None:
        if value is not None:
            self.steps.append(step)
            self.values.append(value)
            self.low, self.high = min(self.low, value), max(self.high, value)

    def at(self, step: int) -> float:
        """The last value up to that step, or else the first."""
        return self.values[max(0, bisect_right(self.steps, step) - 1)]

    def thinned(self, points: int) -> tuple[list[float], list[float]]:
        """Means over equal stretches."""
        stretches = equal_stretches(len(self.steps), points)
        return [fmean(self.steps[each]) for each in stretches], [fmean(self.values[each]) for each in stretches]


class History:
    def __init__(self) -> None:
        self.series = {key: Series() for key in TITLES}
        # Each bucket's share of a step's groups.
        self.usage: dict[str, Series] = {}
        # The prompts of each outcome, under the per-prompt curriculum.
        self.prompts: dict[str, Series] = {}
        # The reward that pass@1 counts.
        self.success = ""
        self._groups_so_far: dict[str, int] = {}

    def curves(self, method: Method | None) -> list[str]:
        """What matters most comes first, and that is the held-out figure that the run is judged by."""
        first, *keys = (method or GroupMethod).curves
        rewards, logged = ([key for key in self.series if key.startswith(kind)] for kind in (_REWARD, _LOGGED))
        leading = [key for key in ("cer", "pass_at_1", "general_accuracy", "turns") if self.series[key].steps]
        keys += [key for key in ("cut_fraction", "replay_kl", "logprob_gap") if self.series[key].steps]
        if "cer" in leading:
            keys += ["wer", "exact_match"]
        if self.series["tool_calls"].high > 0:
            leading += ["tool_calls", "tool_errors"]
            keys += ["valid_call_fraction", "held_out_valid_calls"]
        if "turns" in leading:
            keys += ["turn_limit_fraction", "held_out_turns"]
        if self.series[EVALUATION].steps and EVALUATION not in keys:
            keys.insert(1, EVALUATION)
        ordered = [first, *leading, *(rewards if len(rewards) > 1 else []), *logged, *keys]
        held_out = next((key for key in ordered if key in HELD_OUT and self.series[key].steps), first)
        return [held_out, *(key for key in ordered if key != held_out)]

    def repeats(self, key: str, other: str) -> bool:
        """As a total does when one reward moves it. Unrelated figures that only look alike are both worth seeing."""
        pair = key, other
        is_related = all(each == "reward" or each.startswith((_REWARD, _LOGGED)) for each in pair)
        is_related |= all(each in _OF_REWARDS_HELD_OUT for each in pair) or all(each.endswith("loss") for each in pair)
        return is_related and self.series[key].looks_like(self.series[other])

    def add_step(self, metrics: Metrics) -> None:
        step = metrics["step"]
        for key in _OF_STEPS:
            self.series[key].add(step, metrics.get(key))
        for kind in (_LOGGED, _REWARD):
            for name, value in metrics.get(kind.rstrip("."), {}).items():
                self.series.setdefault(kind + name, Series()).add(step, value)
        for outcome, count in metrics.get("curriculum", {}).get("prompts", {}).items():
            self.prompts.setdefault(outcome, Series()).add(step, count)
        counts = {name: bucket["groups"] for name, bucket in metrics.get("buckets", {}).items()}
        drawn = {name: max(0, count - self._groups_so_far.get(name, 0)) for name, count in counts.items()}
        self._groups_so_far, total = counts, max(1, sum(drawn.values()))
        for name, count in drawn.items():
            self.usage.setdefault(name, Series()).add(step, count / total)

    def add_evaluation(self, figures: Metrics) -> None:
        if (figures.get("success") or self.success) != self.success:  # Another reward's share is another figure.
            self.success, self.series["pass_at_1"] = figures["success"], Series()
        figures = figures | {"pass_at_1": overall_pass_at_1(figures)}
        for key, (figure, _) in HELD_OUT.items():
            self.series[key].add(figures["step"], figures.get(figure))
