"""A model's last layer, set apart so that it can take a few tokens at a time, and the hidden states beneath it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.core.errors import InputError
from engine.models.weights.names import language_side

# Gemma caps its logits with `c · tanh(x / c)`, which leaves any x as it is once c is this large.
_CAP, _NO_CAP = "final_logit_softcapping", 2.0**20
_BODY_NAMES = ("model", "backbone", "transformer")


@dataclass(frozen=True)
class OutputHead:
    """With no `path`, none was found: the model gives its logits whole, and this hands them on."""

    network: nn.Module
    path: tuple[str, ...] = ()

    @property
    def layer(self) -> nn.Module:
        return self._along_path()[-1] if self.path else nn.Identity()

    def __call__(self, hidden: mx.array) -> mx.array:
        project: Any = getattr(self.layer, "as_linear", self.layer)
        logits: mx.array = project(hidden)
        for _, cap in self._caps()[:1]:
            logits = mx.tanh(logits / cap) * cap
        return logits

    @contextmanager
    def bypassed(self) -> Iterator[None]:
        """The model then gives, in place of its logits, what this takes."""
        layer = self.layer
        with ExitStack() as stack:
            stack.callback(setattr, layer, "__class__", type(layer))
            layer.__class__ = _passing_through(type(layer))
            for owner, cap in self._caps():
                stack.callback(setattr, owner, _CAP, cap)
                setattr(owner, _CAP, _NO_CAP)
            yield

    def _along_path(self) -> list[nn.Module]:
        found: list[Any] = [self.network]
        for name in self.path:
            found.append(found[-1][int(name) if isinstance(found[-1], list) else name])
        return found

    def _caps(self) -> list[tuple[nn.Module, float]]:
        return [(owner, cap) for owner in self._along_path()[:-1] if (cap := getattr(owner, _CAP, None))]


@cache
def _passing_through(kind: type) -> type:
    """A tied embedding still has to embed."""
    return type(kind.__name__, (kind,), {"as_linear" if hasattr(kind, "as_linear") else "__call__": lambda _, x: x})


class _Tap:
    def __init__(self, body: nn.Module, outputs: list[mx.array]) -> None:
        self._body, self._outputs = body, outputs

    def __call__(self, *given: Any, **named: Any) -> Any:
        self._outputs.append(self._body(*given, **named))
        return self._outputs[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._body, name)

    def __getitem__(self, name: str) -> Any:
        return self._body[name]


@contextmanager
def hidden_states(network: nn.Module) -> Iterator[list[mx.array]]:
    """Collects those of each call. Logits that nothing reads are never computed, so this costs no second pass."""
    owner = language_side(network)
    name = next((name for name in _BODY_NAMES if isinstance(owner.get(name), nn.Module)), None)
    if name is None:
        raise InputError(f"A scalar head needs hidden states, which {type(network).__module__} does not set apart.")
    body, outputs = owner[name], list[mx.array]()
    owner[name] = _Tap(body, outputs)
    try:
        yield outputs
    finally:
        owner[name] = body
