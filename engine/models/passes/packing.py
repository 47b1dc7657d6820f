"""Runs a network on packed sequences. Axis letters: N the row's tokens, H heads, Q queries, K keys, B sequences.

Only rotary positions and attention know where a token stands, so the cache has an offset and a mask for those.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from engine.models.passes.attention import CustomMask, TokenPositions, custom_attention
from engine.models.passes.shared_prompt import padded
from engine.tokens.micro_batch import LEAST_WIDTH
from engine.tokens.packing import Packing


class _Spans(CustomMask):
    """Attention goes a span of queries at a time, over the keys that the span can see, and never over N × N."""

    def __init__(self, packing: Packing, span_tokens: int, window: int | None) -> None:
        length, ends, positions = len(packing.tokens), np.array(packing.ends), np.array(packing.positions)
        spans = [range(start, min(start + span_tokens, length)) for start in range(0, length, span_tokens)]
        seen = [[*packing.seen_before(span.start), span] for span in spans]
        edges = sorted({edge for runs in seen for run in runs for edge in (run.start, run.stop)})
        pieces = [range(*pair) for pair in pairwise(edges)]
        self._query_cuts, self._key_cuts = [span.start for span in spans[1:]], edges[1:-1]
        self._pieces: list[list[int]] = []
        self._masks: list[mx.array | str] = []
        for span, runs in zip(spans, seen, strict=True):
            earliest = positions[span].min() - window + 1 if window else 0
            own = [number for number, piece in enumerate(pieces) if any(piece.start in run for run in runs)]
            self._pieces.append([number for number in own if positions[pieces[number]].max() >= earliest])
            keys_K = np.concatenate([pieces[number] for number in self._pieces[-1]])
            queries_Q1 = np.array(span)[:, None]
            causal_QK = keys_K <= queries_Q1
            sees_QK = causal_QK & (queries_Q1 < ends[keys_K])
            if window:
                sees_QK &= positions[queries_Q1] - positions[keys_K] < window
            self._masks.append("causal" if (sees_QK == causal_QK).all() else mx.array(sees_QK))

    def attend(self, usual: Any, queries: mx.array, keys: mx.array, values: mx.array, **named: Any) -> mx.array:
        # Unlike indexing, whose gradient a GPU adds up in no fixed order, cutting and joining is reproducible.
        pieces, outputs = [_cut(each, self._key_cuts) for each in (keys, values)], []
        for span, numbers, mask in zip(_cut(queries, self._query_cuts), self._pieces, self._masks, strict=True):
            seen = (mx.concatenate([each[number] for number in numbers], axis=2) for each in pieces)
            outputs.append(usual(span, *seen, mask=mask, **named))
        return mx.concatenate(outputs, axis=2)


class _PackedCache:
    """It keeps nothing, so every layer can have the same one."""

    def __init__(self, packing: Packing, span_tokens: int) -> None:
        self.offset = TokenPositions(mx.array(packing.positions, mx.int32))
        self._spans = partial(_Spans, packing, span_tokens)

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> _Spans:
        return self._spans(window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return keys, values


def has_only_attention(network: nn.Module) -> bool:
    """A recurrent layer's state would run on from one sequence into the next."""
    return all(type(layer) in (KVCache, RotatingKVCache) for layer in make_prompt_cache(network))


def packed_outputs(network: nn.Module, packing: Packing, span_tokens: int) -> mx.array:
    """(1, N, V), or hidden states while the output head is bypassed."""
    cache = [_PackedCache(packing, span_tokens)] * len(make_prompt_cache(network))
    with custom_attention():
        outputs_1NV: mx.array = network(mx.array([packing.tokens]), cache=cache)
    return outputs_1NV


def of_targets(array_1ND: mx.array, packing: Packing) -> mx.array:
    """(B, T, D). Padding holds no meaning."""
    return array_1ND.squeeze(0)[padded(list(map(list, packing.predicting)), LEAST_WIDTH)]


def _cut(array_1HND: mx.array, cuts: list[int]) -> list[mx.array]:
    return list(mx.split(array_1HND, cuts, axis=2)) if cuts else [array_1HND]
