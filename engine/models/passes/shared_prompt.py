"""Runs each prompt once and hands its cache to all of its completions, with or without gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

from engine.models.passes.array_trees import copied
from engine.models.passes.shared_cache import OneCopyCache, one_copy_attention

Cache = list[Any]


@dataclass(frozen=True)
class Stem:
    """A cache of one row, after the first `length` tokens of every prompt."""

    length: int
    cache: Cache


def padded(rows: list[list[int]], least_width: int = 0) -> mx.array:
    """Padded on the right, where a causal model cannot see it."""
    width = max(least_width, *map(len, rows))
    return mx.array([row + [0] * (width - len(row)) for row in rows], dtype=mx.int32)


def unpadded(array_BTD: mx.array, rows: list[list[int]]) -> mx.array:
    """(N, D), with the rows' tokens one after another."""
    width = array_BTD.shape[1]
    places_N = mx.array([row * width + column for row, tokens in enumerate(rows) for column in range(len(tokens))])
    return array_BTD.flatten(0, 1)[places_N]


def repadded(array_N: mx.array, rows: list[list[int]], least_width: int = 0) -> mx.array:
    """(B, T), with 0 where a row has ended."""
    places = count(1)
    places_BT = padded([[next(places) for _ in tokens] for tokens in rows], least_width)
    return mx.pad(array_N, (1, 0))[places_BT]


def one_row(cache: Cache, row: int) -> Cache:
    cache = copied(cache)
    for layer in cache:
        layer.filter(mx.array([row]))
    return cache


def spread(cache: Cache, copies: int, room: int, one_copy: bool = False) -> Cache:
    """A cache of `copies` rows for each of this one's, which reserves space for `room` more tokens at a time."""
    cache = copied(cache)
    shared = [OneCopyCache.after(layer, copies) if one_copy else None for layer in cache]
    repeat_rows([layer for layer, own in zip(cache, shared, strict=True) if own is None], copies)
    cache = [layer if own is None else own for layer, own in zip(cache, shared, strict=True)]
    for layer in cache:
        layer.step = room
    return cache


def prefill(network: nn.Module, prompts: list[list[int]], stem: Stem | None = None) -> Cache:
    """A batch cache that holds all but each prompt's last token.

    That token is the first input of every completion, so the prompt's own logits are never asked for, and
    lazy evaluation never computes them.
    """
    # mlx-lm would reserve 256 tokens at a time, and the backward pass would carry all of it.
    cache = (
        spread(stem.cache, len(prompts), room=1)
        if stem
        else merged([make_prompt_cache(network) for _ in prompts], room=1)
    )
    read_into(cache, [prompt[stem.length if stem else 0 : -1] for prompt in prompts], partial(network, cache=cache))
    return cache


def merged(caches: list[Cache], room: int) -> Cache:
    """A batch cache with a row for each, which reserves space for `room` more tokens at a time."""
    cache = [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
    for layer in cache:
        layer.step = room
    return cache


def read_into(cache: Cache, rows: list[list[int]], run: Callable[[mx.array], object]) -> None:
    """Adds to each row of a batch cache its own number of tokens. `run` is the network's pass through that cache."""
    if max(lengths := list(map(len, rows))):
        # mlx-lm's caches take a single token for decoding, where padding is not allowed.
        inputs = padded(rows, least_width=2)
        for layer in cache:
            layer.prepare(lengths=lengths, right_padding=[inputs.shape[1] - length for length in lengths])
        with one_copy_attention():
            run(inputs)
        for layer in cache:
            layer.finalize()


def repeat_rows(cache: Cache, copies: int) -> None:
    def repeat(part: Any) -> Any:
        # Unlike indexing, whose gradient a GPU adds up in no fixed order, this is reproducible.
        return mx.repeat(part, copies, axis=0) if isinstance(part, mx.array) else part

    for layer in cache:
        layer.state = tree_map(repeat, layer.state)
