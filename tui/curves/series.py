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
        self.series = {key: Series() for key in CURVES}

    def add_step(self, metrics: Figures) -> None:
        for key, series in self.series.items():
            series.add(metrics["step"], metrics.get(key))

    def add_evaluation(self, figures: Figures) -> None:
        self.series[EVALUATION].add(figures["step"], figures["reward"])
