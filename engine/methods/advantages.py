"""How much better each completion did than its group."""

import math
from collections.abc import Sequence


def is_tied(rewards: Sequence[float]) -> bool:
    """Equal but for rounding, which scaling would otherwise blow up into a signal."""
    return math.isclose(min(rewards), max(rewards), rel_tol=1e-12, abs_tol=1e-15)


def group_advantages(rewards: Sequence[float | None], scaling: str = "group") -> list[float]:
    """`(r − mean) / scale`. As in TRL, a None gets 0 and plays no part in the mean or the scale.

    The scale is the population deviation + 1e-8 (`group`), the sample deviation + 1e-4 (`trl`) or 1 (`none`).
    """
    known = [reward for reward in rewards if reward is not None]
    if not known or is_tied(known):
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
