"""The one place where a library's function is replaced. Each thread sees its own wrappers, and no other's."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

Function = Callable[..., Any]
_Place = tuple[object, str]

_lock, _users, _originals = threading.Lock(), Counter[_Place](), dict[_Place, Function]()
_wrappers: ContextVar[dict[_Place, Function]] = ContextVar("wrappers")


def unwrapped(owner: object, name: str) -> Any:
    """The library's own, even while another thread has it wrapped."""
    with _lock:
        return _originals.get((owner, name), getattr(owner, name))


@contextmanager
def wrapped(owner: object, name: str, wrapper: Function) -> Iterator[None]:
    """This thread's calls of `owner.name` go to `wrapper`, with the function that they would have reached in front.

    The library gets its function back when the last thread is done with it.
    """
    place, own = (owner, name), _wrappers.get({})
    with _lock:
        if not _users[place]:
            _originals[place] = original = getattr(owner, name)
            setattr(owner, name, lambda *given, **named: _wrappers.get({}).get(place, original)(*given, **named))
        _users[place] += 1
    token = _wrappers.set(own | {place: partial(wrapper, own.get(place, _originals[place]))})
    try:
        yield
    finally:
        _wrappers.reset(token)
        with _lock:
            _users[place] -= 1
            if not _users[place]:
                setattr(owner, name, _originals.pop(place))
