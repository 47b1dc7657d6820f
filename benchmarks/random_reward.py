"""A reward that knows nothing of the completions, for a control run."""

import random
from typing import Any


def coin(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
    """Seeded by the step's prompts, so that a run repeats."""
    flips = random.Random(repr(prompts))
    return [float(flips.random() < 0.5) for _ in completions]
