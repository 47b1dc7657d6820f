"""Lays the frozen matrices that read one input, such as a block's q, k and v, end to end in one array.

Each layer keeps its names and values, as a view of its own rows, so no second copy is held.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import accumulate

import mlx.core as mx
from mlx import nn

from engine.host.patching import Function, wrapped
from engine.models.weights.precision import cloned

LINEAR_TYPES = (nn.Linear, nn.QuantizedLinear)
# Metal's kernels for packed weights are slower where the outputs are no multiple of this.
_ALIGNMENT = 32


@dataclass(frozen=True, eq=False)
class Stack:
    """`whole` is one layer with the outputs of all its parts, whose weights are `views`."""

    whole: nn.Module
    views: list[mx.array]


def place_in_stack(linear: nn.Module) -> tuple[Stack, int] | None:
    """None too if it has been given another weight since."""
    stack: Stack | None = getattr(linear, "stack", None)
    if stack is None:
        return None
    return next(((stack, place) for place, view in enumerate(stack.views) if view is linear.weight), None)


def stack_projections(network: nn.Module, run: Callable[[], object]) -> None:
    """`run` calls the network, to show which layers read the same array. Its result is never computed."""
    for layers in _sharing_an_input(network, run):
        whole, ends = cloned(layers[0]), list(accumulate(len(layer.weight) for layer in layers))
        for name in list(whole):
            whole[name] = mx.concatenate([layer[name] for layer in layers])
            for layer, view in zip(layers, mx.split(whole[name], ends[:-1]), strict=True):
                layer[name] = view
        mx.eval(layers)  # One at a time, which frees the matrices that it replaces.
        stack = Stack(whole, [layer.weight for layer in layers])
        for layer in layers:
            layer.stack = stack
    mx.clear_cache()


def _sharing_an_input(network: nn.Module, run: Callable[[], object]) -> list[list[nn.Module]]:
    """Only siblings, since a checkpointed block takes the gradient of no weights but its own."""
    calls: list[tuple[nn.Module, mx.array]] = []

    def note(usual: Function, layer: nn.Module, x: mx.array) -> object:
        calls.append((layer, x))
        return usual(layer, x)

    with wrapped(nn.Linear, "__call__", note), wrapped(nn.QuantizedLinear, "__call__", note):
        run()
    parents = {id(layer): name.removesuffix(".linear").rpartition(".")[0] for name, layer in network.named_modules()}
    times, groups = Counter(id(layer) for layer, _ in calls), defaultdict(list)
    for layer, x in calls:
        if id(layer) in parents and times[id(layer)] == 1 and _can_be_stacked(layer):
            groups[id(x), parents[id(layer)], _storage(layer)].append(layer)
    return [layers for layers in groups.values() if len(layers) > 1]


def _can_be_stacked(layer: nn.Module) -> bool:
    return type(layer) in LINEAR_TYPES and not layer.trainable_parameters() and not len(layer.weight) % _ALIGNMENT


def _storage(layer: nn.Module) -> Hashable:
    packing = tuple(getattr(layer, name, None) for name in ("bits", "group_size", "mode"))
    return packing, frozenset((name, array.dtype, array.shape[1:]) for name, array in layer.items())
