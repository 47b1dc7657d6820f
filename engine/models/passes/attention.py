"""Tiller's way into a network's attention. A pass hands the model a mask, or positions, that only this can read.

A model that does anything else with them raises an error, which the probe takes as a refusal.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from engine.host.patching import Function, wrapped


class CustomMask(ABC):
    @abstractmethod
    def attend(self, usual: Function, queries: mx.array, keys: Any, values: Any, **named: Any) -> mx.array:
        """In place of MLX's attention, which is `usual`."""


@dataclass(frozen=True)
class TokenPositions:
    """Stands for a cache's offset, where each token of one row has a position of its own."""

    of_tokens_N: mx.array


def wrapped_attention(wrapper: Function) -> AbstractContextManager[None]:
    return wrapped(mx.fast, "scaled_dot_product_attention", wrapper)


@contextmanager
def custom_attention() -> Iterator[None]:
    """It changes no other pass. A checkpointed block needs it again when its gradient is taken."""
    with wrapped_attention(_attention), wrapped(mx.fast, "rope", _rope):
        yield


def _attention(usual: Function, *given: Any, mask: Any = None, **named: Any) -> Any:
    if isinstance(mask, CustomMask):
        return mask.attend(usual, *given, **named)
    return usual(*given, mask=mask, **named)


def _rope(usual: Function, x_1HND: mx.array, *given: Any, offset: Any, **named: Any) -> Any:
    if not isinstance(offset, TokenPositions):
        return usual(x_1HND, *given, offset=offset, **named)
    # MLX takes an offset for each row of a batch, so each token is made a row.
    return usual(x_1HND.swapaxes(0, 2), *given, offset=offset.of_tokens_N, **named).swapaxes(0, 2)
