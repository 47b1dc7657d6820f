"""Gives each call its own `random` and `numpy.random`, so that calls which run at once repeat themselves."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

# By the kind of generator.
_GENERATORS: ContextVar[Callable[[type], Any] | None] = ContextVar("generators", default=None)


def seed_this_call(seed: int) -> None:
    """A generator is made when it is first used, since that takes longer than most calls do."""
    _GENERATORS.set(cache(lambda kind: kind(seed if kind is random.Random else seed % 2**32)))


def install() -> None:
    """Before the user's file is imported, since it may take a function by name."""
    import numpy as np  # A process with only rewards starts without it.

    for module, kind in ((random, random.Random), (np.random, np.random.RandomState)):
        for name in module.__all__:
            if hasattr(kind, name):
                setattr(module, name, _of_the_call(kind, name, getattr(module, name)))
    make = np.random.default_rng

    def default_rng(seed: Any = None) -> np.random.Generator:
        return make(random.getrandbits(64) if seed is None and _GENERATORS.get() else seed)

    np.random.default_rng = default_rng


def _of_the_call(kind: type, name: str, shared: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(shared)
    def draw(*args: Any, **options: Any) -> Any:
        own = _GENERATORS.get()
        return (getattr(own(kind), name) if own else shared)(*args, **options)

    return draw
