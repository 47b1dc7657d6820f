"""Runs the linear layers that share an input as one product, and the first halves of their adapters as another.

An adapter's second half, its scale and its sum with the layer's output are then one operation. It is never merged into
the weights, where half precision would lose it. Axis letters: N tokens, I inputs, R the adapters' ranks together.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from operator import is_not
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn

from engine.host.patching import Function, wrapped
from engine.models.weights.precision import cloned
from engine.models.weights.stacks import LINEAR_TYPES, Stack, place_in_stack

# Roughly what a tried adapter adds, as a share of its input's size.
_TRIED_SHARE = 0.1


class _Adapters(NamedTuple):
    """`seconds` has each adapter's second half, and `ends` where each but the last ends in `firsts_IR`."""

    firsts_IR: mx.array
    seconds: list[mx.array]
    ends: list[int]


class _Group:
    """Layers of which the first to be called works out what all of them give.

    A GPU can wait for this Python at every token, so whatever can be is worked out once.
    """

    def __init__(self, whole: nn.Module, layers: list[nn.Module], is_decoding: bool) -> None:
        self._whole, self.layers, self._is_decoding = whole, layers, is_decoding
        self._adapted = [(place, layer) for place, layer in enumerate(layers) if _is_adapted(layer)]
        # Each adapter then has a mask of its own, and so another input.
        self.drops_inputs = any(not isinstance(layer.dropout, nn.Identity) for _, layer in self._adapted)
        self._widths = [len(_base(layer).weight) for layer in layers]
        self._ends = list(accumulate(self._widths))[:-1]
        self._kept: _Adapters | None = None
        self._sources: list[mx.array] = []
        self._waiting: dict[int, tuple[mx.array, mx.array]] = {}

    def output(self, place: int, x: mx.array) -> mx.array:
        read, output = self._waiting.pop(place, (None, x))
        if read is not x:
            self._waiting = {number: (x, each) for number, each in enumerate(self._outputs(x))}
            _, output = self._waiting.pop(place)
        return output.reshape((*x.shape[:-1], self._widths[place]))

    def _outputs(self, x: mx.array) -> list[mx.array]:
        x_NI = x.reshape((-1, x.shape[-1]))
        outputs = _divided(self._whole(x_NI), self._ends)
        if self._adapted:
            firsts_IR, seconds, ends = self._adapters(x.dtype)
            for (place, layer), own, second in zip(
                self._adapted, _divided(x_NI @ firsts_IR, ends), seconds, strict=True
            ):
                summed = mx.addmm(outputs[place], own, second, layer.scale)
                outputs[place] = summed if self._is_decoding else summed.astype(outputs[place].dtype)
        return outputs

    def _adapters(self, dtype: mx.Dtype) -> _Adapters:
        """In the input's type, which spares three casts of every layer's every token. They serve a pass's prompt and
        its completions. float16 is too narrow for their gradients, so only decoding takes that.
        """
        if self._kept and self._is_decoding:
            return self._kept
        firsts, seconds = ([layer[name] for _, layer in self._adapted] for name in ("lora_a", "lora_b"))
        sources = firsts + seconds
        if not self._kept or any(map(is_not, sources, self._sources)):
            dtype = mx.float32 if dtype == mx.float16 and not self._is_decoding else dtype
            firsts_IR, ends = mx.concatenate(firsts, axis=1), list(accumulate(map(len, seconds)))[:-1]
            self._kept = _Adapters(firsts_IR.astype(dtype), [each.astype(dtype) for each in seconds], ends)
            self._sources = sources
        return self._kept


class FusedProjections:
    """One that `is_decoding` reads the adapters once, so it serves only while they stay as they are."""

    def __init__(self, network: nn.Module, is_decoding: bool = False) -> None:
        groups = [group for group in _groups_of(network, is_decoding) if is_decoding or not group.drops_inputs]
        self._places = {id(layer): (group, place) for group in groups for place, layer in enumerate(group.layers)}
        self._types = {type(layer) for group in groups for layer in group.layers}

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind in self._types:
                stack.enter_context(wrapped(kind, "__call__", self._call))
            yield

    def _call(self, usual: Function, layer: nn.Module, x: mx.array) -> Any:
        group, place = self._places.get(id(layer), (None, 0))
        return group.output(place, x) if group else usual(layer, x)


@contextmanager
def without_adapters(network: nn.Module) -> Iterator[None]:
    """For while they add nothing, as in the reference of a run that began with new ones."""
    with ExitStack() as stack:
        for kind in set(map(type, filter(_is_adapted, network.modules()))):
            stack.enter_context(wrapped(kind, "__call__", lambda _, layer, x: layer.linear(x)))
        yield


def with_active_adapters(network: nn.Module) -> nn.Module:
    """A copy to try them on. A new adapter adds nothing, which would hide any fault in how it is applied."""
    network = cloned(network)
    for layer in filter(_is_adapted, network.modules()):
        rank, outputs = layer.lora_b.shape
        row = _TRIED_SHARE / (layer.scale * math.sqrt(rank)) * mx.cos(mx.arange(outputs))
        layer.lora_b = mx.broadcast_to(row.astype(layer.lora_b.dtype), (rank, outputs))
    return network


def _groups_of(network: nn.Module, is_decoding: bool) -> Iterator[_Group]:
    modules = network.modules()
    adapted = {id(module.linear): module for module in modules if _is_adapted(module)}
    stacked: dict[Stack, dict[int, nn.Module]] = defaultdict(dict)
    for linear in (module for module in modules if type(module) in LINEAR_TYPES):
        if found := place_in_stack(linear):
            stacked[found[0]][found[1]] = adapted.get(id(linear), linear)
        elif id(linear) in adapted:
            yield _Group(linear, [adapted[id(linear)]], is_decoding)
    for stack, layers in stacked.items():
        if len(layers) == len(stack.views):
            yield _Group(stack.whole, [layers[place] for place in sorted(layers)], is_decoding)


def _is_adapted(layer: nn.Module) -> bool:
    """By the plain LoRA of mlx-lm or of mlx-vlm. DoRA and the adapters of experts keep their own arithmetic."""
    return type(layer).__name__ == "LoRALinear"


def _base(layer: nn.Module) -> nn.Module:
    return layer.linear if _is_adapted(layer) else layer


def _divided(array: mx.array, ends: list[int]) -> list[mx.array]:
    return list(mx.split(array, ends, 1)) if ends else [array]
