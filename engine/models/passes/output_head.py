"""A model's last layer, set apart so that it can be applied to a few tokens at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.host.device import float32_tolerance
from engine.models.text.sharing_check import MODEL_ERRORS, TOLERANCE
from engine.models.weights.precision import computing_in_float32

# Gemma caps its logits with `c · tanh(x / c)`, which leaves any x as it is once c is this large.
_CAP, _NO_CAP = "final_logit_softcapping", 2.0**20


@dataclass(frozen=True)
class OutputHead:
    """With no `path`, none was found: the model gives its logits whole, and this hands them on."""

    network: nn.Module
    path: tuple[str, ...] = ()

    @property
    def layer(self) -> nn.Module:
        found: Any = self.network if self.path else nn.Identity()
        for name in self.path:
            found = found[int(name) if isinstance(found, list) else name]
        layer: nn.Module = found
        return layer

    def __call__(self, hidden: mx.array) -> mx.array:
        project: Any = getattr(self.layer, "as_linear", self.layer)
        logits: mx.array = project(hidden)
        for cap in list(self._caps().values())[:1]:
            logits = mx.tanh(logits / cap) * cap
        return logits

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """The model then gives, in place of its logits, what this takes."""
        layer, caps = self.layer, self._caps()
        kind = type(layer)
        layer.__class__ = _passing_through(kind)
        for depth in caps:
            setattr(self._owner(depth), _CAP, _NO_CAP)
        try:
            yield
        finally:
            layer.__class__ = kind
            for depth, cap in caps.items():
                setattr(self._owner(depth), _CAP, cap)

    def _owner(self, depth: int) -> nn.Module:
        return OutputHead(self.network, self.path[:depth]).layer if depth else self.network

    def _caps(self) -> dict[int, float]:
        return {depth: cap for depth in range(len(self.path)) if (cap := getattr(self._owner(depth), _CAP, None))}


def find_output_head(network: nn.Module, logits_of_a_sample: Callable[[nn.Module], mx.array]) -> OutputHead:
    """Each layer of the vocabulary's size is tried. One is trusted only if it gives the model's own logits."""
    widened, tolerance = computing_in_float32(network), float32_tolerance(TOLERANCE)
    expected = logits_of_a_sample(widened)
    for name, module in widened.named_modules():
        if isinstance(weight := module.get("weight"), mx.array) and weight.shape[:1] == expected.shape[-1:]:
            head = OutputHead(widened, tuple(name.split(".")))
            try:
                with head.bypassed():
                    hidden = logits_of_a_sample(widened)
                if hidden.shape != expected.shape and mx.abs(head(hidden) - expected).max() <= tolerance:
                    return OutputHead(network, head.path)
            except MODEL_ERRORS:
                continue
    return OutputHead(network)


@cache
def _passing_through(kind: type) -> type:
    """A tied embedding still has to embed."""
    return type(kind.__name__, (kind,), {"as_linear" if hasattr(kind, "as_linear") else "__call__": lambda _, x: x})
