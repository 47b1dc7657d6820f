"""A batch of completions in the middle of being written. Axis letters: B completions, V vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn

from engine.models.passes.shared_cache import one_copy_attention
from engine.models.passes.shared_prompt import Cache, Stem, merged, read_into
from engine.tokens.prompt import Prompt

# For each prompt that the sampler has read, a way to get its prefix without reading it again.
Prefixes = dict[Prompt, Callable[[], Any]]


class Sharing(NamedTuple):
    """What the rows of a pass or of a decoding batch have only once."""

    stem: Stem | None = None
    # Of each prompt's keys and values.
    one_copy: bool = False


UNSHARED = Sharing()


class Parked(NamedTuple):
    """One row of a batch, set aside while its episode waits. Some vision models need its next `position` too."""

    cache: Cache
    position: mx.array | None = None
    position_axes: int = 0


class Decoder(ABC):
    def __init__(self, network: nn.Module, cache: Cache, rows: int, can_drop_rows: bool) -> None:
        self.network, self.cache, self.rows, self.can_drop_rows = network, cache, rows, can_drop_rows
        self.prefixes: Prefixes = {}

    @abstractmethod
    def first_logits(self) -> mx.array:
        """(B, V), for each completion's first token."""

    @abstractmethod
    def next_logits(self, tokens_B: mx.array) -> mx.array:
        """(B, V), once these tokens are written."""

    def keep(self, rows: mx.array) -> None:
        for layer in self.cache:
            layer.filter(rows)

    def park(self, row: int) -> Parked:
        return Parked([layer.extract(row) for layer in self.cache])


class TextDecoder(Decoder):
    """`unread_BT` is what the cache does not yet hold of each prompt."""

    def __init__(self, network: nn.Module, cache: Cache, unread_BT: mx.array, can_drop_rows: bool) -> None:
        super().__init__(network, cache, len(unread_BT), can_drop_rows)
        self._unread_BT = unread_BT

    def first_logits(self) -> mx.array:
        return self._last_logits(self._unread_BT)

    def next_logits(self, tokens_B: mx.array) -> mx.array:
        return self._last_logits(tokens_B[:, None])

    def _last_logits(self, inputs_BT: mx.array) -> mx.array:
        with one_copy_attention():
            logits_BV: mx.array = self.network(inputs_BT, cache=self.cache)[:, -1]
        return logits_BV


class ResumedAlone(Decoder):
    """A decoder of one row, which goes on after reading more. Any model can read a token at a time."""

    def __init__(self, earlier: Decoder, unread: list[int]) -> None:
        super().__init__(earlier.network, earlier.cache, 1, can_drop_rows=False)
        self.original: Decoder = earlier.original if isinstance(earlier, ResumedAlone) else earlier
        self._unread = unread

    def first_logits(self) -> mx.array:
        for token in self._unread[:-1]:
            self.next_logits(mx.array([token]))
            mx.async_eval([layer.state for layer in self.cache])
        return self.next_logits(mx.array(self._unread[-1:]))

    def next_logits(self, tokens_B: mx.array) -> mx.array:
        return self.original.next_logits(tokens_B)


def resumed(network: nn.Module, rows: list[Parked], unread: list[list[int]], room: int) -> Decoder:
    """One batch of parked rows, each of which reads its own tokens before it writes."""
    cache = merged([row.cache for row in rows], room)
    read_into(cache, [tokens[:-1] for tokens in unread], partial(network, cache=cache))
    return TextDecoder(network, cache, mx.array([tokens[-1:] for tokens in unread]), can_drop_rows=True)
