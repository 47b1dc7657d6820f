"""pass@k, with 95% intervals over the rows. Samples of one row are not independent, so rows are what is counted."""

import math
from statistics import fmean

from engine.core.intervals import paired_interval, wilson_interval
from engine.core.records import Metrics


def chance_of_a_pass(passes: list[bool], k: int) -> float:
    """That k of these, drawn without replacement, hold one that passed (Chen et al. 2021)."""
    return 1 - math.comb(len(passes) - sum(passes), k) / math.comb(len(passes), k)


def ks_for(samples: int) -> list[int]:
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})


def pass_at_k(rows: list[list[bool]], samples: int) -> dict[str, Metrics]:
    return {
        str(k): wilson_interval(fmean(chance_of_a_pass(row, k) for row in rows), len(rows)) for k in ks_for(samples)
    }


def gain_at_k(before: list[list[bool]], after: list[list[bool]], samples: int) -> dict[str, Metrics]:
    """Row by row, which is far surer than two intervals side by side."""
    pairs = list(zip(before, after, strict=True))
    return {
        str(k): paired_interval([chance_of_a_pass(now, k) - chance_of_a_pass(then, k) for then, now in pairs])
        for k in ks_for(samples)
    }
