"""A batch of completions in the middle of being written. Axis letters: B completions, V vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import mlx.core as mx

from engine.models.passes.shared_prompt import Cache, Forward, continued
from engine.tokens.prompt import Prompt

# For each prompt that the sampler has read, a way to get its prefix without reading it again.
Prefixes = dict[Prompt, Callable[[], Any]]


class RowCache(NamedTuple):
    """What a model holds of one row that has left its batch, and may join another."""

    cache: Cache
    position: mx.array | None = None


@dataclass(eq=False)
class Decoder:
    """`logits_BV` are those of each row's next token, and `positions` are as `continued` takes them."""

    forward: Forward
    cache: Cache
    logits_BV: mx.array
    positions: mx.array | None = None
    can_drop_rows: bool = True
    prefixes: Prefixes = field(default_factory=dict)

    @classmethod
    def after(cls, forward: Forward, cache: Cache, unread_BT: mx.array, positions: mx.array | None = None) -> Self:
        """One that has read what the cache does not yet hold of each row."""
        logits_BV = continued(forward, unread_BT, cache, positions)[:, -1]
        return cls(forward, cache, logits_BV, None if positions is None else positions + unread_BT.shape[1])

    def __len__(self) -> int:
        return len(self.logits_BV)

    def read(self, tokens_B: mx.array) -> mx.array:
        """The logits of the tokens that follow these."""
        self.logits_BV = continued(self.forward, tokens_B[:, None], self.cache, self.positions)[:, -1]
        self.positions = None if self.positions is None else self.positions + 1
        return self.logits_BV

    def read_alone(self, tokens: list[int]) -> None:
        """For a decoder of one row. Any model can read a token at a time."""
        for token in tokens:
            self.read(mx.array([token]))
            mx.async_eval([layer.state for layer in self.cache])

    def keep(self, rows: mx.array) -> None:
        """Until the next `read`, the logits are still those of all the rows."""
        for layer in self.cache:
            layer.filter(rows)
        self.positions = None if self.positions is None else self.positions[..., rows]

    def extract(self, row: int) -> RowCache:
        position = None if self.positions is None else self.positions[..., row : row + 1]
        return RowCache([layer.extract(row) for layer in self.cache], position)
