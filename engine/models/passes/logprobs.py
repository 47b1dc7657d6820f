"""Log-probabilities, and other values that need a token's whole row of logits, worked out a few tokens at a time.

Axis letters: B sequences, T tokens, N tokens without padding, D hidden size, V vocabulary. No pass holds N × V.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.host.device import summable
from engine.models.passes.shared_prompt import padded

# From some tokens' hidden states, and which of the N they are. Only the first value has a gradient.
PerToken = Callable[[mx.array, slice], list[mx.array]]
# A chunk's gradient is taken before the loss scale is known, and an unlikely token's is too small for float16.
_FLOAT16_GRADIENT_SCALE = 128


def token_logprobs(logits_BTV: mx.array, targets_BT: mx.array, temperature: float) -> mx.array:
    tempered_BTV = logits_BTV if temperature == 1 else logits_BTV.astype(mx.float32) / temperature
    return -mx.fast.cross_entropy(summable(tempered_BTV), targets_BT)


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

    scale = _FLOAT16_GRADIENT_SCALE if hidden_ND.dtype == mx.float16 else 1

    def differentiated(hidden: mx.array, rows: slice) -> list[mx.array]:
        scaled = mx.value_and_grad(lambda each: (scale * (results := compute(each, rows))[0].sum(), results))
        (_, values), gradient = scaled(hidden)
        return [gradient.astype(mx.float32) / scale, *values]

    # A token's value depends on its own state alone, so its gradient can be had while its logits are at hand.
    still_ND = mx.stop_gradient(hidden_ND)
    gradient_ND, first_N, *others = map(mx.stop_gradient, _one_by_one(differentiated, still_ND, chunks))
    return [first_N + ((hidden_ND - still_ND).astype(mx.float32) * gradient_ND).sum(axis=-1), *others]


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
        gradients: list[mx.array] = []
        for rows in chunks:
            hidden = after(whole_ND[rows], [shares_N, *gradients[-1:], *summed.values()])
            of_weights, gradient = mx.grad(weighted, argnums=(0, 1))(weights, hidden, shares_N[rows], rows)
            summed = {name: each + summed[name] if summed else each for name, each in of_weights.items()}
            gradients.append(gradient)
        return summed, mx.concatenate(gradients), mx.zeros_like(first_N)

    linked: Any = mx.custom_function(lambda weights, hidden, first: first)
    linked.vjp(backward)
    return [linked(layer.trainable_parameters(), hidden_ND, results[0]), *results[1:]]


def after(array: mx.array, earlier: list[mx.array]) -> mx.array:
    """Left to itself, MLX would begin every chunk before it finished one."""
    waiting: mx.array = mx.depends(array, earlier) if earlier else array
    return waiting
