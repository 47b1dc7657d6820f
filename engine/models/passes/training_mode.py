"""The state that a network must be in for its gradient to be taken, with gradient checkpointing if that is wanted."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.host.internals import GATED_DELTA_RULES
from engine.host.patching import Function, wrapped
from engine.models.passes.array_trees import copied, floats_in, is_cache, with_floats
from engine.models.passes.attention import custom_attention
from engine.models.passes.gated_delta import gated_delta
from engine.models.passes.lean_gradients import lean_patches


@contextmanager
def training_mode(network: nn.Module, with_checkpoints: bool = False, is_lean: bool = False) -> Iterator[None]:
    """Outside it, recurrent layers use Metal kernels that have no gradient."""
    rules = [(sys.modules[module], name) for module, name in GATED_DELTA_RULES.items() if module in sys.modules]
    lean = lean_patches(network) if is_lean else ()
    patches = [*lean, custom_attention(takes_gradient=True), *(wrapped(*rule, gated_delta) for rule in rules)]
    checkpoints = _checkpointing(network) if with_checkpoints else []
    with ExitStack() as stack:
        for patch in (*patches, *checkpoints):
            stack.enter_context(patch)
        network.train()
        stack.callback(network.eval)
        yield


def stopping_before(block: nn.Module) -> AbstractContextManager[None]:
    """The first that trains. A divided group's cache would otherwise draw a gradient through all the blocks beneath."""

    def calling(call: Function, own: nn.Module, *given: Any, **named: Any) -> Any:
        if own is block:
            given = tuple(mx.stop_gradient(each) if isinstance(each, mx.array) else each for each in given)
        return call(own, *given, **named)

    return wrapped(type(block), "__call__", calling)


def _checkpointing(network: nn.Module) -> list[AbstractContextManager[None]]:
    """A block keeps only its inputs, and runs again for the backward pass.

    mlx-lm's own checkpointing does not reach into a cache, and here the gradient passes through the prompt's.
    """
    kinds = {id(block): type(block) for block in _blocks(network)}

    def calling(kind: type, call: Function, block: nn.Module, *given: Any, **named: Any) -> Any:
        if kinds.get(id(block)) is not kind:
            return call(block, *given, **named)
        return _recomputed(call, block, list(given), named)

    return [wrapped(kind, "__call__", partial(calling, kind)) for kind in set(kinds.values())]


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
