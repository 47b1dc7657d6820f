"""Chooses the rows of each step: in shuffled epochs, within the bandit's bucket, or the best of several candidates."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from engine.core.randomness import stream
from engine.core.records import Group, Metrics
from engine.data.curriculum.bandit import Bandit, check_target
from engine.data.curriculum.per_prompt import CANDIDATES_PER_GROUP, Arrays, PerPrompt
from engine.data.dataset import Dataset
from engine.settings import CurriculumSettings
from engine.settings.tables import PER_PROMPT

_ALL_ROWS = ""  # No bucket can have this name.


@dataclass(frozen=True)
class Draw[Task]:
    task: Task
    row: int
    # How many rows before it could not be used.
    skipped: int
    # Whether it was drawn without a look at the prompt.
    is_explored: bool = True


def _first_usable[Task](rows: Iterator[int], prepare: Callable[[int], Task | None]) -> Draw[Task] | None:
    return next((Draw(task, row, skipped) for skipped, row in enumerate(rows) if (task := prepare(row))), None)


class Feed:
    def __init__(self, dataset: Dataset, seed: int, curriculum: CurriculumSettings | None) -> None:
        self._seed, self._prompts = seed, PerPrompt(dataset)
        self._rows: dict[str, list[int]] = {_ALL_ROWS: dataset.train.indices}
        for index in dataset.train.indices:
            if bucket := dataset.train.examples.buckets[index]:
                self._rows.setdefault(bucket, []).append(index)
        self.buckets = [name for name in dataset.bucket_order if name in self._rows]
        of_sources = groupby(self.buckets if dataset.has_levels else [], dataset.sources.get)
        rungs = {name: rung for _, levels in of_sources for rung, name in enumerate(levels)}
        self.bandit = Bandit(self.buckets, curriculum or CurriculumSettings(), dataset.weights, rungs)
        self._sources, self._has_levels = dataset.sources, dataset.has_levels
        self.configure(curriculum)
        self.unusable: set[str] = set()
        self._drawn: Counter[str] = Counter()
        self._shuffled: dict[str, tuple[int, list[int]]] = {}

    def configure(self, curriculum: CurriculumSettings | None) -> None:
        check_target(curriculum, self.buckets)
        self._per_prompt = curriculum if curriculum and curriculum.mode == PER_PROMPT else None
        curriculum = None if self._per_prompt else curriculum
        # With no mode of the bandit's, several sources are drawn by their weights alone, and a task climbs its levels.
        climbs = curriculum is None and self._has_levels
        self._steered = curriculum is not None or climbs or bool(self._sources)
        self.bandit.settings = curriculum or CurriculumSettings(mode="learnability" if climbs else "uniform")
        self.bandit.sources = self._sources if climbs else {}

    def draw[Task](self, step: int, numbers: range, prepare: Callable[[int, int], Task | None]) -> list[Draw[Task]]:
        """A row for each of a step's groups, or for fewer if there is none that `prepare(group, row)` can use."""
        explores, best = [True] * len(numbers), iter(list[int]())
        if self._per_prompt:
            explores = self._prompts.explores(len(numbers), self._per_prompt.exploration)
            random = stream(self._seed, "candidates", step, numbers.start)
            best = iter(self._prompts.ranked(self._candidates(CANDIDATES_PER_GROUP * len(numbers), random), random))
        draws = []
        for group, is_explored in zip(numbers, explores, strict=True):
            draw = None if is_explored else _first_usable(best, partial(prepare, group))
            if not (draw := draw or self._take(step, group, partial(prepare, group))):
                break
            draws.append(replace(draw, is_explored=is_explored))
        return draws

    def observe(self, draws: list[Draw[Any]], groups: list[Group], passed: Callable[[list[Group]], list[bool]]) -> None:
        """The scored groups of those draws."""
        if self._per_prompt:
            rows, explored = [each.row for each in draws], [each.is_explored for each in draws]
            self._prompts.observe(rows, groups, passed(groups), explored)

    def _candidates(self, count: int, random: np.random.Generator) -> list[int]:
        """The rows that would come next with no curriculum."""
        chances = self.bandit.probabilities() if self._steered else {_ALL_ROWS: 1.0}
        counts = zip(chances, random.multinomial(count, list(chances.values())), strict=True)
        return list(dict.fromkeys(self._next_row(pool) for pool, share in counts for _ in range(share)))

    def _take[Task](self, step: int, group: int, prepare: Callable[[int], Task | None]) -> Draw[Task] | None:
        """The next row that `prepare` can use. A bucket with none gives way to another."""
        tried: list[str] = []
        while (pool := self._draw_pool(step, group, tried)) is not None:
            # Two epochs' worth covers every row, wherever in an epoch this begins.
            drawn, turns = self._drawn[pool], 0 if pool in self.unusable else 2 * len(self._rows[pool])
            if draw := _first_usable((self._next_row(pool) for _ in range(turns)), prepare):
                return draw
            # It leaves no trace but its score, so a resumed run, which finds out anew, goes the same way.
            self._drawn[pool] = drawn
            self.unusable.add(pool)
            tried.append(pool)
            if self._steered:
                self.bandit.pass_over(pool)
        return None

    def _draw_pool(self, step: int, group: int, tried: list[str]) -> str | None:
        if not self._steered:
            return None if tried else _ALL_ROWS
        return self.bandit.draw(stream(self._seed, "bucket", step, group, *tried), tried)

    def _next_row(self, pool: str) -> int:
        rows = self._rows[pool]
        epoch, position = divmod(self._drawn[pool], len(rows))
        self._drawn[pool] += 1
        if pool not in self._shuffled or self._shuffled[pool][0] != epoch:
            self._shuffled[pool] = epoch, stream(self._seed, "order", pool, epoch).permutation(rows).tolist()
        return self._shuffled[pool][1][position]

    def metrics(self) -> Metrics:
        if self._steered:
            chances = self.bandit.probabilities()
        else:
            chances = {name: len(self._rows[name]) / len(self._rows[_ALL_ROWS]) for name in self.buckets}
        buckets = {name: record | {"probability": chances[name]} for name, record in self.bandit.state().items()}
        return {"buckets": buckets} | ({"curriculum": self._prompts.metrics()} if self._per_prompt else {})

    def state(self) -> tuple[dict[str, Any], Arrays]:
        values = {"drawn": dict(self._drawn), "bandit": self.bandit.state()}
        if not self._prompts.has_learned:
            return values, {}
        of_prompts, arrays = self._prompts.state()
        return values | {"prompts": of_prompts}, arrays

    def restore(self, values: dict[str, Any], arrays: Arrays) -> None:
        self._drawn = Counter(values["drawn"])
        self.bandit.restore(values["bandit"])
        self._prompts.restore(values.get("prompts"), arrays)
