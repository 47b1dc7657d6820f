"""Lays the sequences of a pass in one row, with no padding, and with whatever they begin with in common only once."""

from dataclasses import dataclass
from itertools import groupby
from typing import Self

from engine.core.prefixes import common_length


@dataclass(frozen=True)
class Packing:
    """The row is a tree, written depth first. A token is seen by those from itself up to its `end`, and by no other."""

    tokens: list[int]
    # Each token's, in its own sequence.
    positions: list[int]
    ends: list[int]
    # For each sequence, the places whose outputs predict its targets.
    predicting: list[range]

    @classmethod
    def of(cls, prompts: list[list[int]], targets: list[list[int]]) -> Self:
        """With an equal number of consecutive `targets` for each prompt.

        A prompt's last token is not shared. Each output then has one reader, and a gradient is added up in one order.
        """
        packing, copies = cls([], [], [], [range(0)] * len(targets)), len(targets) // len(prompts)
        # The places of the tokens that the next one will see.
        path: list[int] = []

        def close_after(kept: int) -> None:
            for place in path[kept:]:
                packing.ends[place] = len(packing.tokens)
            del path[kept:]

        def add(tokens: list[int]) -> range:
            places = range(len(packing.tokens), len(packing.tokens) + len(tokens))
            packing.tokens.extend(tokens)
            packing.positions.extend(range(len(path), len(path) + len(tokens)))
            packing.ends.extend(places)
            path.extend(places)
            return places

        before: list[int] = []
        for number in sorted(range(len(prompts)), key=lambda number: prompts[number][:-1]):
            *shared, last = prompts[number]
            close_after(common_length(before, shared))
            add(shared[len(path) :])
            for row in range(number * copies, (number + 1) * copies):
                packing.predicting[row] = add([last, *targets[row]][:-1])
                close_after(len(shared))
            before = shared
        close_after(0)
        return packing

    def seen_before(self, place: int) -> list[range]:
        """The earlier places that it sees, in runs. No later token sees any other that is before it."""
        runs: list[range] = []
        for is_seen, group in groupby(range(place), lambda earlier: self.ends[earlier] > place):
            if is_seen:
                places = list(group)
                runs.append(range(places[0], places[-1] + 1))
        return runs
