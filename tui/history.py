"""The figures that are plotted, kept compactly and thinned to what a plot can show."""

from array import array
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from engine.core.records import Metrics
from engine.methods.base import Method
from engine.methods.group import GroupMethod
from sessions.analysis.comparison_table import equal_stretches
from sessions.analysis.diagnoses import overall_pass_at_1
from sessions.analysis.wording import one_line

EVALUATION = "evaluation"
# A step's figures, by key, with their titles.
_OF_STEPS = {
    **{key: key.replace("_", " ") for key in ("reward", "loss", "entropy", "length", "accuracy", "margin", "value")},
    **{key: key.replace("_", " ") for key in ("clipped_fraction", "tied_fraction", "perplexity", "divergence")},
    **{key: key.replace("_", " ") for key in ("chosen_reward", "rejected_reward", "value_loss", "policy_loss")},
    **{"kl": "KL", "grad_norm": "gradient norm", "z": "KTO's z", "explained_variance": "explained variance"},
    **{key: key.replace("_", " ") for key in ("episode_return", "step_reward", "y_loss", "z_loss", "next_policy_loss")},
    **{"objective": "objective", "exact_expected_reward": "expected reward", "flat_fraction": "flat fraction"},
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
}
TITLES = _OF_STEPS | {key: title for key, (_, title) in HELD_OUT.items()}
_LOGGED = "logged."


def title_of(key: str, translate: Callable[[str], str]) -> str:
    """What a reward has logged keeps the name that its author gave it."""
    return one_line(key.removeprefix(_LOGGED)) if key.startswith(_LOGGED) else translate(TITLES[key])


@dataclass
class Series:
    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, step: int, value: float | None) -> None:
        if value is not None:
            self.steps.append(step)
            self.values.append(value)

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

    def curves(self, method: Method | None) -> list[str]:
        keys = list((method or GroupMethod).curves)
        if self.series["pass_at_1"].steps and EVALUATION in keys:
            keys = [*keys[: keys.index(EVALUATION)], "pass_at_1", *keys[keys.index(EVALUATION) :]]
        keys[1:1] = [key for key in self.series if key.startswith(_LOGGED)]
        return [keys[0], "cer", *keys[1:], "wer", "exact_match"] if self.series["cer"].steps else keys

    def add_step(self, metrics: Metrics) -> None:
        for key in _OF_STEPS:
            self.series[key].add(metrics["step"], metrics.get(key))
        for name, value in metrics.get("logged", {}).items():
            self.series.setdefault(_LOGGED + name, Series()).add(metrics["step"], value)

    def add_evaluation(self, figures: Metrics) -> None:
        figures = figures | {"pass_at_1": overall_pass_at_1(figures)}
        for key, (figure, _) in HELD_OUT.items():
            self.series[key].add(figures["step"], figures.get(figure))
