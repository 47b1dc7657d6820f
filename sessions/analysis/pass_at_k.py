"""pass@k, with 95% intervals over the rows. Samples of one row are not independent, so rows are what is counted."""

import math
from statistics import fmean, stdev

from engine.core.records import Metrics

_Z = 1.959964


def chance_of_a_pass(passes: list[bool], k: int) -> float:
    """That k of these, drawn without replacement, hold one that passed (Chen et al. 2021)."""
    return 1 - math.comb(len(passes) - sum(passes), k) / math.comb(len(passes), k)


def ks_for(samples: int) -> list[int]:
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})


def pass_at_k(rows: list[list[bool]], samples: int) -> dict[str, Metrics]:
    """A row counts toward each k for which it has enough scored samples."""
    chances = {k: [chance_of_a_pass(row, k) for row in rows if len(row) >= k] for k in ks_for(samples)}
    return {str(k): wilson_interval(fmean(each), len(each)) for k, each in chances.items() if each}


def gain_at_k(before: list[list[bool]], after: list[list[bool]], samples: int) -> dict[str, Metrics]:
    """Row by row, which is far surer than two intervals side by side."""
    gains = {}
    for k in ks_for(samples):
        pairs = [pair for pair in zip(before, after, strict=True) if min(map(len, pair)) >= k]
        if differences := [chance_of_a_pass(now, k) - chance_of_a_pass(then, k) for then, now in pairs]:
            # One row won and one lost are added, as by Agresti and Min, or rows that all agree would leave no doubt.
            mean, reach = fmean(differences), _Z * stdev([*differences, 1, -1]) / math.sqrt(len(differences) + 2)
            gains[str(k)] = {"value": mean, "low": max(-1.0, mean - reach), "high": min(1.0, mean + reach)}
    return gains


def wilson_interval(share: float, rows: int) -> Metrics:
    """For rows that are partly right it errs on the wide side."""
    weight = _Z**2 / rows
    middle, reach = (
        (share + weight / 2) / (1 + weight),
        math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight),
    )
    return {"value": share, "low": max(0.0, min(share, middle - reach)), "high": min(1.0, max(share, middle + reach))}
