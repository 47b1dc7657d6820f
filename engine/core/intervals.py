"""95% intervals for shares of rows."""

import math
from statistics import fmean, stdev

from engine.core.records import Metrics

_Z = 1.959964


def wilson_interval(share: float, rows: int) -> Metrics:
    """For rows that are partly right it errs on the wide side."""
    weight = _Z**2 / rows
    middle = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return {"value": share, "low": max(0.0, min(share, middle - reach)), "high": min(1.0, max(share, middle + reach))}


def paired_interval(differences: list[float]) -> Metrics:
    """One row won and one lost are added, as by Agresti and Min, or rows that all agree would leave no doubt."""
    mean, reach = fmean(differences), _Z * stdev([*differences, 1, -1]) / math.sqrt(len(differences) + 2)
    return {"value": mean, "low": max(-1.0, mean - reach), "high": min(1.0, mean + reach)}
