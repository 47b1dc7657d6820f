"""A batch of completions in the middle of being written. Axis letters: B completions, V vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.models.shared_prompt import Cache
from engine.tokens.prompt import Prompt

# For each prompt that the sampler has read, a way to get its prefix without reading it again.
Prefixes = dict[Prompt, Callable[[], Any]]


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
        logits_BV: mx.array = self.network(inputs_BT, cache=self.cache)[:, -1]
        return logits_BV
