"""Forms of attention, SwiGLU and a cache whose backward passes take fewer operations and less memory.

Axis letters: B rows, H heads, K key heads, T queries, M the queries of all a key head's heads, S keys, D a head's size.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.host.internals import CACHE_MODULES, SWIGLU_MODULES, advance_cache
from engine.host.patching import Function, unwrapped, wrapped
from engine.models.passes.attention import UNSEEN, wrapped_attention

_CACHES = ("KVCache", "BatchKVCache")


def lean_patches(network: nn.Module) -> Iterator[AbstractContextManager[None]]:
    """Results change only by rounding."""
    yield wrapped_attention(_where_unfused)
    for module in swiglu_callers(network):
        yield wrapped(module, "swiglu", lambda _, gate, x: _swiglu(gate, x)[0])
    for module in _imported(CACHE_MODULES):
        yield from (wrapped(getattr(module, name), "update_and_fetch", _append) for name in _CACHES)


def swiglu_callers(network: nn.Module) -> list[Any]:
    """The source files of its layers that import a library's `swiglu`. Some have another function of that name."""
    swiglus = [unwrapped(module, "swiglu") for module in _imported(SWIGLU_MODULES)]
    modules = _imported({type(layer).__module__ for layer in network.modules()})
    return [module for module in modules if hasattr(module, "swiglu") and unwrapped(module, "swiglu") in swiglus]


def _imported(names: Iterable[str]) -> list[Any]:
    return [sys.modules[name] for name in names if name in sys.modules]


def _where_unfused(usual: Function, *given: Any, **named: Any) -> Any:
    """MLX has no fused gradient for a mask that is an array."""
    return lean_attention(usual, *given, **named) if isinstance(named.get("mask"), mx.array) else usual(*given, **named)


def lean_attention(usual: Function, q: Any, k: Any, v: Any, scale: float, mask: Any = None, **named: Any) -> Any:
    """The heads that share a key head count as more queries of it, so no key is copied and no gradient summed."""
    is_added = isinstance(mask, mx.array) and mask.dtype != mx.bool_
    if q.dtype != mx.float32 or is_added or any(each is not None for each in named.values()):
        return usual(q, k, v, scale=scale, mask=mask, **named)
    (rows, heads, length, size), (_, key_heads, width, _) = q.shape, k.shape
    if isinstance(mask, str):
        mask = mx.arange(width - length, width)[:, None] >= mx.arange(width)

    def forward(q_BKMD: mx.array, k_BKSD: mx.array, v_BKSD: mx.array) -> tuple[mx.array, mx.array]:
        scores_BKMS = q_BKMD @ k_BKSD.swapaxes(2, 3)
        if mask is not None:
            scores_BHTS = scores_BKMS.reshape(rows, heads, length, width) + mx.where(mask, 0.0, UNSEEN)
            scores_BKMS = scores_BHTS.reshape(scores_BKMS.shape)
        weights_BKMS = mx.softmax(scores_BKMS, axis=-1)
        return weights_BKMS @ v_BKSD, weights_BKMS

    attend: Any = mx.custom_function(forward)
    attend.vjp(_attention_gradient)
    return attend((q * scale).reshape(rows, key_heads, -1, size), k, v)[0].reshape(rows, heads, length, -1)


def _attention_gradient(inputs: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, ...]:
    """The softmax's gradient needs a sum over the keys, which equals a shorter one over the output."""
    (q_BKMD, k_BKSD, v_BKSD), (mixed_BKMD, weights_BKMS), of_mixed = inputs, outputs, cotangents[0]
    mean_BKM1 = (of_mixed * mixed_BKMD).sum(axis=-1, keepdims=True)
    of_scores = weights_BKMS * (of_mixed @ v_BKSD.swapaxes(2, 3) - mean_BKM1)
    return of_scores @ k_BKSD, of_scores.swapaxes(2, 3) @ q_BKMD, weights_BKMS.swapaxes(2, 3) @ of_mixed


def _swiglu_and_slopes(gate: mx.array, x: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """These are a layer's widest arrays. With its slopes in hand, the backward pass keeps three of them, not five."""
    opening = mx.sigmoid(gate)
    silu = gate * opening
    output = silu * x
    return output, opening * x + (1 - opening) * output, silu


_swiglu: Any = mx.custom_function(_swiglu_and_slopes)
_swiglu.vjp(lambda _, cotangents, outputs: (cotangents[0] * outputs[1], cotangents[0] * outputs[2]))


def _append(usual: Function, cache: Any, keys: mx.array, values: mx.array) -> Any:
    """The libraries write into reserved zeros, which copies the whole cache several times, and again backwards."""
    if type(cache).__name__ not in _CACHES:  # A subclass may keep other counts.
        return usual(cache, keys, values)
    added = keys.shape[2]
    if cache.keys is not None:
        pairs = (cache.keys, keys), (cache.values, values)
        keys, values = (mx.concatenate([old[:, :, : cache.size()], new], axis=2) for old, new in pairs)
    cache.keys, cache.values = keys, values
    advance_cache(cache, added)
    return keys, values
