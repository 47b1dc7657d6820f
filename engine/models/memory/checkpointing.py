"""Gradient checkpointing: a block keeps only its inputs, and runs again for the backward pass.

mlx-lm's own does not reach into a cache, and here the gradient passes through the prompt's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.models.passes.array_trees import copied, floats_in, is_cache, with_floats


@contextmanager
def checkpointed(network: nn.Module) -> Iterator[None]:
    blocks = list(_blocks(network))
    identities = set(map(id, blocks))
    calls: dict[Any, Callable[..., Any]] = {type(block): type(block).__call__ for block in blocks}

    def wrapped(call: Callable[..., Any]) -> Callable[..., Any]:
        def calling(block: nn.Module, *given: Any, **named: Any) -> Any:
            if id(block) not in identities:
                return call(block, *given, **named)
            return _recomputed(call, block, list(given), named)

        return calling

    for kind, call in calls.items():
        kind.__call__ = wrapped(call)
    try:
        yield
    finally:
        for kind, call in calls.items():
            kind.__call__ = call


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Those of the outermost lists of modules, in the language model and in a vision tower."""
    for child in module.values():
        if isinstance(child, nn.Module):
            yield from _blocks(child)
        elif isinstance(child, list):
            yield from (each for each in child if isinstance(each, nn.Module) and callable(each))


def _recomputed(call: Callable[..., Any], block: nn.Module, given: list[Any], named: dict[str, Any]) -> Any:
    inputs = copied((given, named))
    outcomes: list[Any] | None = []

    def run(weights: dict[str, Any], floats: list[mx.array]) -> list[mx.array]:
        own_given, own_named = with_floats(inputs, floats)
        usual = block.trainable_parameters()
        block.update(weights)
        try:
            outcome = call(block, *own_given, **own_named), _caches(own_given, own_named)
        finally:
            block.update(usual)
        if outcomes is not None:
            outcomes.append(outcome)
        return floats_in(outcome)

    floats = mx.checkpoint(run)(block.trainable_parameters(), floats_in(inputs))
    assert outcomes
    output, written = with_floats(outcomes.pop(), floats)
    outcomes = None  # Whatever the backward pass left there would never be freed.
    for cache, after in zip(_caches(given, named), written, strict=True):
        vars(cache).update(vars(after))
    return output


def _caches(given: list[Any], named: dict[str, Any]) -> list[Any]:
    return [each for each in (*given, *(named[key] for key in sorted(named))) if is_cache(each)]
