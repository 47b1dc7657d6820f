"""Keeps the per-prompt curriculum from favouring one of a classifier's labels.

A model that is given the rows of one label learns to say it always. The other rows then tie, and it never recovers.
"""

from collections import Counter, defaultdict
from functools import cached_property
from itertools import chain

import numpy as np

from engine.core.randomness import stream
from engine.data.holdout import Selection
from engine.data.rows.shapes import Example

# An answer is a label if this share of a sample of the rows have it.
_SAMPLE, _LEAST_SHARE = 1000, 0.005
# A label is lifted by this factor at the most, so one that teaches next to nothing is still passed over.
_MOST_LIFT = 4


class Labels:
    def __init__(self, rows: Selection) -> None:
        self._rows = rows

    def chances(self, spreads: np.ndarray, examples: list[Example], power: float) -> np.ndarray:
        """That power of each spread, once every label's mean spread is lifted to the best label's."""
        places = defaultdict(list)
        for place, example in enumerate(examples):
            if example.answer is not None and (answer := str(example.answer)) in self._names:
                places[answer].append(place)
        chances: np.ndarray = spreads**power
        if labelled := list(chain(*places.values())):
            means = {label: spreads[own].sum() / len(own) for label, own in places.items()}
            best, together = max(means.values()), chances[labelled].sum()
            for label, own in places.items():
                chances[own] *= min(best / means[label], _MOST_LIFT) ** power
            # They take nothing from the rows that have no label.
            chances[labelled] *= together / chances[labelled].sum()
        return chances

    @cached_property
    def _names(self) -> set[str]:
        indices = self._rows.indices
        sample = stream("labels").choice(len(indices), min(len(indices), _SAMPLE), replace=False)
        counts = Counter(str(self._rows.examples[indices[place]].answer) for place in sample)
        return {answer for answer, count in counts.items() if count >= max(2, _LEAST_SHARE * len(sample))}
