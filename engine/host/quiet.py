"""Keeps what the model libraries print out of Tiller's output, where it would break `--json`.

Swapping `sys.stdout` would free the stream under another thread's `print`, which crashes Python. Their modules are
given a `print` of their own instead, once, and it is silent only for the thread that asks.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# transformers imports a model's own code under the last of these.
_LIBRARIES = ("mlx_lm", "mlx_vlm", "transformers_modules")
_is_silenced = ContextVar("is_silenced", default=False)


@contextmanager
def silenced() -> Iterator[None]:
    for name, module in sys.modules.copy().items():
        if module and name.startswith(_LIBRARIES):
            vars(module).setdefault("print", _print)
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def _print(*values: object, **options: Any) -> None:
    if not _is_silenced.get() or options.get("file") not in (None, sys.stdout):
        print(*values, **options)
