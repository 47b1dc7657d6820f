"""Chooses the rows of each step: shuffled epochs, within the bandit's bucket when there is a curriculum."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from engine.core.randomness import stream
from engine.core.records import Metrics
from engine.data.bandit import Bandit, check_target
from engine.data.dataset import Dataset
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
        self.bandit = Bandit(self.buckets, curriculum or CurriculumSettings(), dataset.weights)
        self._is_mixed = bool(dataset.weights)
        self.configure(curriculum)
        self.unusable: set[str] = set()
        self._drawn: Counter[str] = Counter()
        self._shuffled: dict[str, tuple[int, list[int]]] = {}

    def configure(self, curriculum: CurriculumSettings | None) -> None:
        check_target(curriculum, self.buckets)
        self._steered = curriculum is not None or self._is_mixed
        # With no curriculum, several sources are drawn by their weights alone.
        self.bandit.settings = curriculum or CurriculumSettings(mode="uniform")

    def take[Task](self, step: int, group: int, prepare: Callable[[int], Task | None]) -> tuple[Task | None, int]:
        """The next row that `prepare` can use, and how many it could not. A bucket with none gives way to another."""
        tried: list[str] = []
        while (pool := self._draw_pool(step, group, tried)) is not None:
            # Two epochs' worth covers every row, wherever in an epoch this begins.
            drawn, turns = self._drawn[pool], 0 if pool in self.unusable else 2 * len(self._rows[pool])
            for skipped in range(turns):
                if task := prepare(self._next_row(pool)):
                    return task, skipped
            # It leaves no trace but its score, so a resumed run, which finds out anew, goes the same way.
            self._drawn[pool] = drawn
            self.unusable.add(pool)
            tried.append(pool)
            if self._steered:
                self.bandit.pass_over(pool)
        return None, 0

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
