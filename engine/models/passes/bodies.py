"""The part of an mlx-lm model beneath its output head, and the hidden states that come out of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx import nn

from engine.core.errors import InputError

_BODY_NAMES = ("model", "backbone", "transformer")


def head_owner(network: nn.Module) -> nn.Module:
    """The module that holds the body and the output head."""
    inner = network.get("language_model")
    return inner if isinstance(inner, nn.Module) else network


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
    owner = head_owner(network)
    name = next((name for name in _BODY_NAMES if isinstance(owner.get(name), nn.Module)), None)
    if name is None:
        raise InputError(f"A scalar head needs hidden states, which {type(network).__module__} does not set apart.")
    body, outputs = owner[name], list[mx.array]()
    owner[name] = _Tap(body, outputs)
    try:
        yield outputs
    finally:
        owner[name] = body
