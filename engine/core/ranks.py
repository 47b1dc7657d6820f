"""Data-parallel training. This base is the one process of an ordinary run, and imports no MLX."""

from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

from engine.core.records import Group

if TYPE_CHECKING:
    import mlx.core as mx

_NOTHING = object()


class Ranks:
    """Every rank must make the same calls, in the same order."""

    rank, size = 0, 1

    def exchange(self, value: Any) -> list[Any]:
        """Each rank's value, which JSON must be able to hold."""
        return [value]

    def sum_arrays(self, arrays: dict[str, "mx.array"]) -> dict[str, "mx.array"]:
        return arrays

    def sum(self, value: float) -> float:
        return float(sum(self.exchange(value)))

    def own[Item](self, items: list[Item]) -> list[Item]:
        return items[self.rank :: self.size]

    def gather(self, own: list[Any]) -> list[Any]:
        """The whole list, from each rank's `own` part of it."""
        dealt = zip_longest(*self.exchange(own), fillvalue=_NOTHING)
        return [item for item in chain.from_iterable(dealt) if item is not _NOTHING]

    def gather_groups(self, own: list[Group]) -> list[Group]:
        return own if self.size == 1 else list(map(Group.from_json, self.gather([each.to_json() for each in own])))
