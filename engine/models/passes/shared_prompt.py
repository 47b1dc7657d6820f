"""Runs each prompt once and hands its cache to all of its completions, with or without gradient.

The beginning that a step's prompts have in common, such as a system prompt, is read once for all of them.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import make_prompt_cache

from engine.core.prefixes import common_length
from engine.models.passes.array_trees import copied, floats_in
from engine.models.passes.attention import custom_attention
from engine.models.passes.shared_cache import SharedCache

Cache = list[Any]
# A language model's logits, from its inputs and its `cache`.
Forward = Callable[..., mx.array]
# A common prefix is a whole number of these, so that questions which happen to begin alike seldom change it from
# step to step.
_STRIDE = 16
_LEAST_TOKENS = 32
# After it a prompt keeps its last token, and two more, since a cache takes one alone for decoding.
_LEAST_REST = 3


@dataclass(frozen=True)
class CommonPrefix:
    """A cache of one row, after the first `length` tokens of every prompt."""

    length: int
    cache: Cache


def padded(rows: list[list[int]], least_width: int = 0) -> mx.array:
    """Padded on the right, where a causal model cannot see it."""
    width = max(least_width, *map(len, rows))
    return mx.array([row + [0] * (width - len(row)) for row in rows], dtype=mx.int32)


def one_row(cache: Cache, row: int) -> Cache:
    cache = copied(cache)
    for layer in cache:
        layer.filter(mx.array([row]))
    return cache


def spread(cache: Cache, copies: int, room: int, shared_cache: bool = False) -> Cache:
    """A cache of `copies` rows for each of this one's, which reserves space for `room` more tokens at a time."""

    def repeat(part: Any) -> Any:
        # Unlike indexing, whose gradient a GPU adds up in no fixed order, this is reproducible.
        return mx.repeat(part, copies, axis=0) if isinstance(part, mx.array) else part

    layers = []
    for layer in copied(cache):
        if shared_cache and (shared := SharedCache.after(layer, copies)):
            layer = shared
        else:
            layer.state = tree_map(repeat, layer.state)
        layer.step = room
        layers.append(layer)
    return layers


def prefill(network: nn.Module, prompts: list[list[int]], common: CommonPrefix | None = None) -> Cache:
    """A batch cache that holds all but each prompt's last token.

    That token is the first input of every completion, so the prompt's own logits are never asked for, and
    lazy evaluation never computes them.
    """
    # mlx-lm would reserve 256 tokens at a time, and the backward pass would carry all of it.
    if common:
        cache, start = spread(common.cache, len(prompts), room=1), common.length
    else:
        cache, start = merged([make_prompt_cache(network) for _ in prompts], room=1), 0
    read_into(cache, [prompt[start:-1] for prompt in prompts], network)
    return cache


def merged(caches: list[Cache], room: int) -> Cache:
    """A batch cache with a row for each, which reserves space for `room` more tokens at a time."""
    cache = [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
    for layer in cache:
        layer.step = room
    return cache


def read_into(cache: Cache, rows: list[list[int]], network: nn.Module) -> None:
    """Adds to each row of a batch cache its own number of tokens."""
    if max(lengths := list(map(len, rows))):
        # mlx-lm's caches take a single token for decoding, where padding is not allowed.
        inputs = padded(rows, least_width=2)
        for layer in cache:
            layer.prepare(lengths=lengths, right_padding=[inputs.shape[1] - length for length in lengths])
        continued(network, inputs, cache)
        for layer in cache:
            layer.finalize()


def continued(forward: Forward, inputs_BT: mx.array, cache: Cache, positions: mx.array | None = None) -> mx.array:
    """(B, T, V). Some vision models must be told each row's next position: (B,), or (axes, B) if it has several."""
    named = {} if positions is None else {"position_ids": positions[..., None] + mx.arange(inputs_BT.shape[1])}
    with custom_attention():
        return forward(inputs_BT, cache=cache, **named)


def common_tokens(prompts: list[list[int]]) -> list[int]:
    """It follows from the prompts alone, which keeps a resumed run exact. It is empty if it would save little."""
    if len(prompts) < 2:
        return []
    length = min(common_length(min(prompts), max(prompts)), min(map(len, prompts)) - _LEAST_REST) // _STRIDE * _STRIDE
    return prompts[0][:length] if length >= _LEAST_TOKENS else []


def read_common_prefix(network: nn.Module, tokens: list[int]) -> CommonPrefix:
    """Not yet evaluated."""
    return CommonPrefix(len(tokens), prefill(network, [[*tokens, 0]]))


@dataclass
class _Reading:
    tokens: list[int]
    weights: list["weakref.ref[mx.array]"]
    prefix: CommonPrefix


class KeptPrefixes:
    """The reference's last one, and the policy's, which holds only while its weights are the same arrays."""

    def __init__(self, network: nn.Module) -> None:
        self._network, self._kept = network, dict[bool, _Reading]()

    def of(self, tokens: list[int], is_reference: bool) -> CommonPrefix:
        weights = [] if is_reference else list(dict(tree_flatten(self._network.trainable_parameters())).values())
        kept = self._kept.get(is_reference)
        if kept and kept.tokens == tokens and all(old() is new for old, new in zip(kept.weights, weights, strict=True)):
            return kept.prefix
        prefix = read_common_prefix(self._network, tokens)
        mx.eval(floats_in(prefix))  # First, so that none is kept on which the device has failed.
        self._kept[is_reference] = _Reading(tokens, list(map(weakref.ref, weights)), prefix)
        return prefix
