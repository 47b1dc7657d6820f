"""The per-prompt curriculum: an online ridge regression predicts how much a prompt's rewards will differ."""

from dataclasses import asdict, dataclass
from enum import IntEnum
from itertools import takewhile
from typing import Any

import numpy as np

from engine.core.records import Group, Metrics
from engine.data.curriculum.features import FEATURES, features, question_of
from engine.data.curriculum.labels import Labels
from engine.data.curriculum.regression import Regression
from engine.data.dataset import Dataset
from engine.data.rows.shapes import Example
from engine.methods.advantages import is_tied

CANDIDATES_PER_GROUP = 8
# A candidate's chance is this power of its predicted spread. Always taking the best narrows the data, and learns less.
_SHARPNESS = 4
_EXAMPLE_CHARACTERS, _FEWEST_EXPLORED = 160, 10

Arrays = dict[str, np.ndarray]


class Outcome(IntEnum):
    """Of a row's latest group."""

    UNSEEN = 0
    SOLVED = 1
    LEARNABLE = 2
    OUT_OF_REACH = 3


@dataclass
class Tally:
    groups: int = 0
    untied: int = 0
    tokens: int = 0

    def add(self, group: Group, outcome: Outcome) -> None:
        self.groups += 1
        self.untied += outcome is Outcome.LEARNABLE
        self.tokens += sum(rollout.length for rollout in group.rollouts)


class PerPrompt:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._examples = dataset, dataset.train.examples
        self._labels = Labels(dataset.train)
        self._begin()

    def _begin(self) -> None:
        self._regression = Regression.untrained(FEATURES)
        self._outcomes = np.zeros(self._examples.size, np.uint8)
        # Explored rows are drawn as they would be with no curriculum, and so tell what it saves.
        self._all, self._explored = Tally(), Tally()
        self._counts = [len(self._dataset.train.indices), 0, 0, 0]
        # A recent row of each outcome.
        self._shown: list[int | None] = [None] * len(Outcome)

    @property
    def has_learned(self) -> bool:
        return self._all.groups > 0

    def explores(self, count: int, share: float) -> list[bool]:
        """For each of the next groups. They are evenly spaced, so that a short run has its share too."""
        numbers = range(self._all.groups, self._all.groups + count)
        return [int((number + 1) * share) > int(number * share) for number in numbers]

    def ranked(self, rows: list[int], random: np.random.Generator) -> list[int]:
        """In a random order, in which those that are likely to tie come late."""
        examples = [self._examples[row] for row in rows]
        spreads = np.maximum(self._regression.predict(features(examples, self._outcomes[rows].tolist())), 1e-3)
        keys = np.log(self._labels.chances(spreads, examples, _SHARPNESS)) + random.gumbel(size=len(rows))
        ranked = [rows[place] for place in np.argsort(-keys)]
        self._shown[Outcome.UNSEEN] = next((row for row in reversed(ranked) if not self._outcomes[row]), None)
        return ranked

    def observe(self, rows: list[int], groups: list[Group], passed: list[bool], explored: list[bool]) -> None:
        rewards = [
            [each for rollout in group.rollouts if (each := rollout.counted_reward) is not None] for group in groups
        ]
        seen = features([self._examples[row] for row in rows], self._outcomes[rows].tolist())
        self._regression = self._regression.updated(seen, np.array(_spreads(rewards)))
        for row, group, own, has_passed, is_explored in zip(rows, groups, rewards, passed, explored, strict=True):
            outcome = Outcome.LEARNABLE if not is_tied(own) else Outcome.SOLVED if has_passed else Outcome.OUT_OF_REACH
            self._counts[self._outcomes[row]] -= 1
            self._counts[outcome] += 1
            self._outcomes[row], self._shown[outcome] = outcome, row
            self._all.add(group, outcome)
            if is_explored:
                self._explored.add(group, outcome)

    def metrics(self) -> Metrics:
        shown = zip(Outcome, self._shown, strict=True)
        rows = {
            outcome.name.lower(): row for outcome, row in shown if row is not None and self._outcomes[row] == outcome
        }
        return {
            "prompts": {outcome.name.lower(): self._counts[outcome] for outcome in Outcome},
            "examples": dict(zip(rows, _gists([self._examples[row] for row in rows.values()]), strict=True)),
            "tokens": self._all.tokens,
            "tokens_saved": self._tokens_saved(),
        }

    def state(self) -> tuple[dict[str, Any], Arrays]:
        values = {"data": self._examples.fingerprints, "all": asdict(self._all), "explored": asdict(self._explored)}
        # As bytes, since a GPU has no float64.
        arrays = {name: array.view(np.uint8) for name, array in vars(self._regression).items()}
        return values | {"shown": [*self._shown]}, arrays | {"outcomes": self._outcomes}

    def restore(self, values: dict[str, Any] | None, arrays: Arrays) -> None:
        """It begins afresh in a fork that brings other data."""
        self._begin()
        if values and values["data"] == self._examples.fingerprints and len(arrays["outcomes"]) == self._examples.size:
            self._regression = Regression(*(arrays[name].view(np.float64) for name in vars(self._regression)))
            self._outcomes = arrays["outcomes"].copy()
            self._all, self._explored = Tally(**values["all"]), Tally(**values["explored"])
            self._counts = np.bincount(self._outcomes[self._dataset.train.indices], minlength=len(Outcome)).tolist()
            self._shown = [*values["shown"]]

    def _tokens_saved(self) -> int | None:
        """Against sampling as many untied groups at the explored groups' cost."""
        if self._explored.groups < _FEWEST_EXPLORED or not self._all.untied:
            return None
        own_cost = self._all.tokens / self._all.untied
        # One more group at the run's own cost keeps it finite while no explored group has been untied.
        cost = (self._explored.tokens + own_cost) / (self._explored.untied + 1)
        return round((cost - own_cost) * self._all.untied)


def _spreads(rewards: list[list[float]]) -> list[float]:
    """Each group's deviation, as a share of the range of all their rewards, so that the scale plays no part."""
    known = [reward for own in rewards for reward in own]
    width = max(known, default=0.0) - min(known, default=0.0)
    return [0.0 if is_tied(own) else float(np.std(np.divide(own, width))) for own in rewards]


def _gists(examples: list[Example]) -> list[str]:
    """Each question and its answer, from a little before the first word in which they differ."""
    answers = ["" if each.answer is None else f"→ {each.answer}" for each in examples]
    texts = [f"{question_of(each)} {answer}".split() for each, answer in zip(examples, answers, strict=True)]
    alike = sum(1 for _ in takewhile(lambda words: len(words) > len(set(words)) == 1, zip(*texts, strict=False)))
    return [" ".join(["…", *words[alike - 1 :]] if alike > 2 else words)[:_EXAMPLE_CHARACTERS] for words in texts]
