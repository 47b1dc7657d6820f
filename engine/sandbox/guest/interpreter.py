"""Makes the sandbox's interpreter repeat itself, and run ordinary programs as a plain Python would."""

import builtins
import functools
import importlib
import io
import os
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Overslept(BaseException):
    pass


def prepare(source: str, seconds: float) -> None:
    """Only as far as the source needs, since each import has to be compiled."""
    slept = 0.0

    def sleep(duration: float) -> None:
        """Waiting runs no instructions, so it would escape their limit."""
        nonlocal slept
        if (slept := slept + duration) > seconds:
            raise Overslept(f"it would wait for more than {seconds:g} s")

    time.sleep = sleep  # type: ignore[assignment]
    del select.select
    os.chdir("/data")  # It is in memory, and ends with the interpreter.
    # WebAssembly has no threads, and contest programs start one only for its deeper stack.
    vars(threading)["stack_size"] = lambda size=0: 0
    vars(threading)["Thread"] = type("Thread", (_RunAtOnce, threading.Thread), {})
    if "random" in source:
        importlib.import_module("random").seed(0)
    if "cache" in source:  # The C version overflows WebAssembly's stack at a depth of about 300.
        sys.modules["_functools"] = None  # type: ignore[assignment]
        importlib.reload(functools)


class _RunAtOnce:
    def start(self: Any) -> None:
        self.run()

    def join(self, timeout: float | None = None) -> None:
        pass


def redirect(typed: str = "") -> io.BytesIO:
    """Gives the code its standard input, and returns where its output goes."""
    printed = _Unclosable()
    sys.stdin = io.TextIOWrapper(io.BytesIO(typed.encode(errors="replace")), "utf-8")
    sys.stdout = io.TextIOWrapper(printed, "utf-8", "replace", write_through=True)
    sys.stderr = io.StringIO()
    builtins.open = _open
    return printed


class _Unclosable(io.BytesIO):
    def close(self) -> None:
        pass


def _open(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
    if file in (0, "/dev/stdin"):
        return sys.stdin.buffer if "b" in mode else sys.stdin
    return io.open(file, mode, *args, **options)  # noqa: UP020


def new_module(name: str) -> dict[str, Any]:
    """Its globals. Dataclasses look their module up by name."""
    sys.modules[name] = module = type(sys)(name)
    return vars(module)


@contextmanager
def as_main() -> Iterator[dict[str, Any]]:
    """The globals of a program. eryx needs its own `__main__` back."""
    own = sys.modules["__main__"]
    try:
        yield new_module("__main__")
    finally:
        sys.modules["__main__"] = own
