"""Chooses the rows of each step: shuffled epochs, within the bandit's bucket when there is a curriculum."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from engine.core.randomness import stream
from engine.core.records import Metrics
from engine.data.bandit import Bandit, check_target
from engine.data.examples import Dataset
from engine.settings import CurriculumSettings

_ALL_ROWS = ""  # No bucket can have this name.


class Feed:
    def __init__(self, dataset: Dataset, seed: int, curriculum: CurriculumSettings | None) -> None:
        self._seed = seed
        self._rows: dict[str, list[int]] = {_ALL_ROWS: dataset.train.indices}
        for index in dataset.train.indices:
            if bucket := dataset.train.examples.buckets[index]:
                self._rows.setdefault(bucket, []).append(index)
        self.buckets = [name for name in dataset.bucket_order if name in self._rows]
        self.bandit = Bandit(self.buckets, curriculum or CurriculumSettings())
        self.configure(curriculum)
        self._drawn: Counter[str] = Counter()
        self._shuffled: dict[str, tuple[int, list[int]]] = {}

    def configure(self, curriculum: CurriculumSettings | None) -> None:
        check_target(curriculum, self.buckets)
        self._steered = curriculum is not None
        self.bandit.settings = curriculum or CurriculumSettings()

    def candidates(self, step: int, group: int) -> Iterator[int]:
        """Row indices for one group, until the caller finds one it can use or all have been offered."""
        pool = self.bandit.draw(stream(self._seed, "bucket", step, group)) if self._steered else _ALL_ROWS
        # Two epochs' worth covers every row, wherever in an epoch this begins.
        for _ in range(2 * len(self._rows[pool])):
            yield self._next_row(pool)

    def _next_row(self, pool: str) -> int:
        rows = self._rows[pool]
        epoch, position = divmod(self._drawn[pool], len(rows))
        self._drawn[pool] += 1
        if pool not in self._shuffled or self._shuffled[pool][0] != epoch:
            self._shuffled[pool] = epoch, stream(self._seed, "order", pool, epoch).permutation(rows).tolist()
        return self._shuffled[pool][1][position]

    def bucket_metrics(self) -> Metrics:
        if self._steered:
            chances = self.bandit.probabilities()
        else:
            chances = {name: len(self._rows[name]) / len(self._rows[_ALL_ROWS]) for name in self.buckets}
        return {name: record | {"probability": chances[name]} for name, record in self.bandit.state().items()}

    def state(self) -> dict[str, Any]:
        return {"drawn": dict(self._drawn), "bandit": self.bandit.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = Counter(state["drawn"])
        self.bandit.restore(state["bandit"])
