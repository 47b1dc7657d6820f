"""Finds the step at which a share began to rise."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# A share is judged over at least this many completions, where the run has them.
_LEAST_SAMPLE, _STRETCHES = 100, 10
_LEAST_RISE, _STANDARD_ERRORS = 0.05, 5.0
_MOST_KNOTS = 200


@dataclass(frozen=True)
class Onset:
    """The share was `before` until `step`, and half way to its `peak` by `half_way`."""

    step: int
    half_way: int
    before: float
    peak: float


def find_onset(steps: list[int], matching: list[int], totals: list[int]) -> Onset | None:
    """The knee of the best fit of a flat line and then a slope. None if there is no rise beyond chance."""
    if (count := len(steps)) < 2:
        return None
    width = min(count // 2, max(count // _STRETCHES, math.ceil(_LEAST_SAMPLE * count / sum(totals))))
    hits, seen = (np.convolve(each, np.ones(width), "valid") for each in (matching, totals))
    smooth = hits / seen
    top = int((smooth - np.minimum.accumulate(smooth)).argmax())
    bottom = int(smooth[: top + 1].argmin())
    rise, pooled = smooth[top] - smooth[bottom], (hits[top] + hits[bottom]) / (seen[top] + seen[bottom])
    chance = _STANDARD_ERRORS * math.sqrt(pooled * (1 - pooled) * (1 / seen[top] + 1 / seen[bottom]))
    if rise <= max(_LEAST_RISE, chance):
        return None
    shares = np.divide(matching, totals)

    def reaching(part: float) -> int:
        level = smooth[bottom] + part * rise
        window = bottom + int((smooth[bottom:] >= level).argmax())
        return max(1, window + int((shares[window:] >= level - 1e-9).argmax()))

    start, end = max(0, bottom - width), reaching(0.7)
    knee = start + _knee(shares[start : max(end, start + 1) + 1])
    before = sum(matching[start : knee + 1]) / sum(totals[start : knee + 1])
    return Onset(steps[knee + 1], steps[max(knee + 1, reaching(0.5))], before, float(smooth[top]))


def _knee(shares: NDArray[np.float64]) -> int:
    """The last place of the flat part."""
    places = np.arange(len(shares))

    def misfit(knot: int) -> float:
        columns = np.stack([np.ones(len(shares)), np.maximum(0, places - knot)], axis=1)
        return float(np.square(columns @ np.linalg.lstsq(columns, shares, rcond=None)[0] - shares).sum())

    return min(range(0, len(shares) - 1, math.ceil(len(shares) / _MOST_KNOTS)), key=misfit)
