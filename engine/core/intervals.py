"""95% intervals over rows: for a share, for a mean, and for the change in a share."""

import math
from statistics import fmean, pvariance, stdev

from engine.core.records import Metrics

_Z = 1.959964
# A difference of this many standard errors is shown four times in five.
_Z_WITH_POWER = _Z + 0.841621


def wilson_interval(share: float, rows: int) -> Metrics:
    """For rows that are partly right it errs on the wide side."""
    weight = _Z**2 / rows
    middle = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return {"value": share, "low": max(0.0, min(share, middle - reach)), "high": min(1.0, max(share, middle + reach))}


def mean_interval(values: list[float]) -> Metrics:
    """Student's, for a figure with no bounds, such as each row's change in loss. It needs two values."""
    mean, reach = fmean(values), _student(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return {"value": mean, "low": mean - reach, "high": mean + reach}


def paired_interval(differences: list[float]) -> Metrics:
    """Of each row's change in a share. As in a sign test, it takes six rows that all agree to exclude 0.

    One row won and one lost are added, as by Agresti and Min, or rows that all agree would leave no doubt.
    """
    mean, padded = fmean(differences), [*differences, 1, -1]
    reach = _student(max(1, len(differences) - 1)) * stdev(padded) / math.sqrt(len(padded))
    low, high = fmean(padded) - reach, fmean(padded) + reach
    return {"value": mean, "low": max(-1.0, min(mean, low)), "high": min(1.0, max(mean, high))}


def with_seeds(change: Metrics, arms: list[list[float]]) -> Metrics:
    """The interval of a difference between two arms, widened by how far their seeds' figures lie apart.

    Seeds are not more rows. An arm with one seed is taken to vary as the other does.
    """
    if not (freedom := sum(len(arm) - 1 for arm in arms)):
        return change
    variance = sum(len(arm) * pvariance(arm) for arm in arms) / freedom
    reach, value = _student(freedom) * math.sqrt(sum(variance / len(arm) for arm in arms)), change["value"]
    below, above = (math.hypot(change[end] - value, reach) for end in ("low", "high"))
    return {"value": value, "low": value - below, "high": value + above}


def direction(change: Metrics) -> int:
    """1 if its interval shows a rise, -1 if a fall, and 0 if neither."""
    return int(change["low"] > 0) - int(change["high"] < 0)


def rows_to_show(differences: list[float], is_share: bool = True) -> int | None:
    """How many rows like these would show their mean four times in five. None if it is 0."""
    if abs(mean := fmean(differences)) < 1e-9:
        return None
    # The n at which n·mean = z·√(n·variance + added), where a share has the two rows of `paired_interval` added.
    half = _Z_WITH_POWER**2 * pvariance(differences) / (2 * mean**2)
    rows = half + math.sqrt(half**2 + 2 * is_share * (_Z_WITH_POWER / mean) ** 2)
    return max(math.ceil(rows) + 3, len(differences) + 1)  # Three more make up for Student's wider tails.


def _student(freedom: int) -> float:
    """The 97.5th percentile of Student's t, by its Cornish-Fisher series. That is within 0.2% from 3 degrees on."""
    series = _Z + 2.37227 / freedom + 2.82250 / freedom**2 + 2.55585 / freedom**3 + 1.58953 / freedom**4
    return {1: 12.7062, 2: 4.30265}.get(freedom, series)
