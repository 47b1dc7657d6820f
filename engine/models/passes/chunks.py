"""Values that need a token's whole row of logits, worked out a few tokens at a time.

Axis letters: N tokens, D hidden size, V vocabulary. Neither pass ever holds N × V.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

# From some tokens' hidden states, and which of the N they are. Only the first value has a gradient.
PerToken = Callable[[mx.array, slice], list[mx.array]]
# A slope is taken before the loss and its scale are known, and an unlikely token's part of it is too small for float16.
_FLOAT16_SLOPE_SCALE = 128


def in_chunks(
    compute: PerToken, hidden_ND: mx.array, size: int, layer: nn.Module, with_gradient: bool
) -> list[mx.array]:
    """`layer` holds whatever weights `compute` uses."""
    chunks = [slice(start, start + size) for start in range(0, len(hidden_ND), size)]
    if len(chunks) == 1:
        return compute(hidden_ND, chunks[0])
    if not with_gradient:
        return _one_by_one(compute, hidden_ND, chunks)
    if layer.trainable_parameters():
        return _recomputed(compute, hidden_ND, chunks, layer)

    scale = _FLOAT16_SLOPE_SCALE if hidden_ND.dtype == mx.float16 else 1

    def with_slope(hidden: mx.array, rows: slice) -> list[mx.array]:
        scaled = mx.value_and_grad(lambda each: (scale * (results := compute(each, rows))[0].sum(), results))
        (_, values), slope = scaled(hidden)
        return [slope.astype(mx.float32) / scale, *values]

    # A token's value depends on its own state alone, so its slope can be had while its logits are at hand.
    still_ND = mx.stop_gradient(hidden_ND)
    slope_ND, first_N, *others = map(mx.stop_gradient, _one_by_one(with_slope, still_ND, chunks))
    return [first_N + ((hidden_ND - still_ND).astype(mx.float32) * slope_ND).sum(axis=-1), *others]


def _one_by_one(compute: PerToken, hidden_ND: mx.array, chunks: list[slice]) -> list[mx.array]:
    results: list[list[mx.array]] = []
    for rows in chunks:
        results.append(compute(after(hidden_ND[rows], results[-1] if results else []), rows))
    return [mx.concatenate(list(parts)) for parts in zip(*results, strict=True)]


def _recomputed(compute: PerToken, hidden_ND: mx.array, chunks: list[slice], layer: nn.Module) -> list[mx.array]:
    """The layer's gradient needs each token's share of the loss, so the logits are made again once that is known."""
    results = [mx.stop_gradient(each) for each in _one_by_one(compute, mx.stop_gradient(hidden_ND), chunks)]

    def weighted(weights: dict[str, Any], hidden: mx.array, shares: mx.array, rows: slice) -> mx.array:
        usual = layer.trainable_parameters()
        layer.update(weights)
        try:
            return (compute(hidden, rows)[0] * shares).sum()
        finally:
            layer.update(usual)

    def backward(primals: Any, shares_N: mx.array, _: mx.array) -> tuple[Any, ...]:
        weights, whole_ND, first_N = primals
        summed: dict[str, mx.array] = {}
        slopes: list[mx.array] = []
        for rows in chunks:
            hidden = after(whole_ND[rows], [shares_N, *slopes[-1:], *summed.values()])
            of_weights, slope = mx.grad(weighted, argnums=(0, 1))(weights, hidden, shares_N[rows], rows)
            summed = {name: each + summed[name] if summed else each for name, each in of_weights.items()}
            slopes.append(slope)
        return summed, mx.concatenate(slopes), mx.zeros_like(first_N)

    linked: Any = mx.custom_function(lambda weights, hidden, first: first)
    linked.vjp(backward)
    return [linked(layer.trainable_parameters(), hidden_ND, results[0]), *results[1:]]


def after(array: mx.array, earlier: list[mx.array]) -> mx.array:
    """Left to itself, MLX would begin every chunk before it finished one."""
    waiting: mx.array = mx.depends(array, earlier) if earlier else array
    return waiting
