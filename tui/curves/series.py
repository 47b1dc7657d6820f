"""The figures that are plotted, kept compactly and thinned to what a plot can show."""

from array import array
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from engine.records import Figures

EVALUATION = "evaluation"
# Metric key to title, in the order they are paged through.
CURVES = {
    "reward": "reward",
    EVALUATION: "held-out reward",
    "loss": "loss",
    "kl": "KL",
    "entropy": "entropy",
    "length": "length",
    "grad_norm": "gradient norm",
    "clipped_fraction": "clipped fraction",
    "tied_fraction": "tied fraction",
}
# Of a run that transcribes.
TRANSCRIPTION_CURVES = {"cer": "held-out CER", "wer": "held-out WER", "exact_match": "held-out exact match"}
TITLES = CURVES | TRANSCRIPTION_CURVES


@dataclass
class Series:
    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, step: int, value: float | None) -> None:
        if value is not None:
            self.steps.append(step)
            self.values.append(value)

    def thinned(self, points: int) -> tuple[list[float], list[float]]:
        """Means over equal stretches."""
        points = min(points, len(self.steps))
        stretches = [
            slice(*ends) for ends in pairwise(len(self.steps) * index // points for index in range(points + 1))
        ]
        return [fmean(self.steps[each]) for each in stretches], [fmean(self.values[each]) for each in stretches]


class History:
    def __init__(self) -> None:
        self.series = {key: Series() for key in TITLES}

    @property
    def keys(self) -> list[str]:
        """The curves that this run has, in order."""
        usual = list(CURVES)
        cer, *others = TRANSCRIPTION_CURVES
        return [usual[0], cer, *usual[1:], *others] if self.series[cer].steps else usual

    def add_step(self, metrics: Figures) -> None:
        for key in CURVES:
            self.series[key].add(metrics["step"], metrics.get(key))

    def add_evaluation(self, figures: Figures) -> None:
        self.series[EVALUATION].add(figures["step"], figures["reward"])
        for key in TRANSCRIPTION_CURVES:
            self.series[key].add(figures["step"], figures.get(key))
