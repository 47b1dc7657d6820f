"""The sequences of one forward or backward pass. Axis letters: B sequences, T tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from engine.tokens.packing import Packing
from engine.tokens.sequences import TokenSequence

# Some recurrent layers switch to a kernel with no gradient when they are given a single token.
LEAST_WIDTH = 2


@dataclass
class MicroBatch:
    """Groups of equal size, each of which runs its shared tokens once.

    The pieces of a divided group follow one another, and each is given the group's one `prefix`: the model's cache
    after the prompt. Whole groups may be given the step's common prefix there instead. `fixed` holds the arrays that
    stay the same over a step's iterations. One that `is_packed` runs as its `packing`, on any model that can.
    """

    groups: list[list[TokenSequence]]
    is_piece: bool = False
    prefix: Any = None
    fixed: dict[str, mx.array] = field(default_factory=dict)
    is_packed: bool = False

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for group in self.groups for sequence in group]

    @property
    def shared_tokens(self) -> list[list[int]]:
        return [group[0].prompt.token_ids[: group[0].shared_length] for group in self.groups]

    @property
    def targets(self) -> list[list[int]]:
        return [sequence.targets for sequence in self.sequences]

    @property
    def scored_targets(self) -> list[bool]:
        """For each target of each sequence in turn, whether it is trained on or is the model's in the reply."""
        return [
            weight > 0 or (place >= len(each.prompt) and bool(each.written[place - len(each.prompt)]))
            for each in self.sequences
            for place, weight in enumerate(each.weights[each.shared_length :], each.shared_length)
        ]

    @property
    def shared_length(self) -> int:
        return max(group[0].shared_length for group in self.groups)

    @property
    def width(self) -> int:
        return max(map(len, self.targets))

    @property
    def packing(self) -> Packing:
        return Packing.of(self.shared_tokens, self.targets)

    @property
    def tokens(self) -> int:
        """With any padding. A piece's prompt has a pass of its own."""
        if self.is_packed:
            return len(self.packing.tokens)
        return (0 if self.is_piece else len(self.groups) * self.shared_length) + len(self.sequences) * self.width

    def weights_BT(self) -> mx.array:
        return per_token(each.weights[each.shared_length :] for each in self.sequences)


def per_token(rows: Iterable[Iterable[float]]) -> mx.array:
    """One value for each target, padded with 0 to the shape of the log-probabilities."""
    lists = [list(map(float, row)) for row in rows]
    width = max(LEAST_WIDTH, *map(len, lists))
    return mx.array([row + [0.0] * (width - len(row)) for row in lists])
