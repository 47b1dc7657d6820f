"""How much better each completion did than its group."""

import math
from collections.abc import Mapping, Sequence
from statistics import stdev


def is_tied(rewards: Sequence[float | None]) -> bool:
    """Equal but for rounding, which scaling would otherwise blow up into a signal. A None plays no part."""
    known = [reward for reward in rewards if reward is not None]
    return not known or math.isclose(min(known), max(known), rel_tol=1e-12, abs_tol=1e-15)


def group_advantages(rewards: Sequence[float | None], scaling: str = "group") -> list[float]:
    """`(r − mean) / scale`. As in TRL, a None gets 0 and plays no part in the mean or the scale.

    The scale is the population deviation + 1e-8 (`group`), the sample deviation + 1e-4 (`trl`) or 1 (`none`).
    """
    known = [reward for reward in rewards if reward is not None]
    if is_tied(known):
        return [0.0] * len(rewards)
    mean = math.fsum(known) / len(known)
    centred = [0.0 if reward is None else reward - mean for reward in rewards]
    spread = math.hypot(*centred)
    scale = {
        "group": spread / math.sqrt(len(known)) + 1e-8,
        "trl": spread / math.sqrt(len(known) - 1) + 1e-4,
        "none": 1.0,
    }[scaling]
    return [value / scale for value in centred]


def batch_advantages(groups: Sequence[Sequence[float | None]]) -> list[list[float]]:
    """Each is centred on its own group, and divided by the sample deviation of the whole step's rewards + 1e-4."""
    known = [reward for group in groups for reward in group if reward is not None]
    scale = (stdev(known) if len(known) > 1 else 0.0) + 1e-4
    return [[value / scale for value in group_advantages(group, "none")] for group in groups]


def normalised_sums(scores: Sequence[Mapping[str, float | None]], weights: Mapping[str, float]) -> list[float | None]:
    """GDPO (Liu et al. 2026): each reward is standardised within the group, so that none drowns the others."""
    columns = [
        [weight * value for value in group_advantages([each[name] for each in scores], "trl")]
        for name, weight in weights.items()
    ]
    sums = map(math.fsum, zip(*columns, strict=True))
    return [None if set(each.values()) == {None} else total for each, total in zip(scores, sums, strict=True)]
