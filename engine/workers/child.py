"""The child's side of a worker. Messages are JSON lines on two pipes, so nothing that is printed gets among them."""

import atexit
import gc
import io
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from engine.core.control import Control, Interrupted
from engine.core.errors import explain
from engine.core.events import Event, Notice, Printed, Progress
from engine.host import secrets

Message = dict[str, Any]
# Those that cross to the parent.
EVENTS: dict[str, type[Event]] = {kind.__name__: kind for kind in (Notice, Printed, Progress)}
_SECONDS_FOR_THREADS = 0.3


class Parent(Control):
    """As a control, it hands events to the parent's, and interrupts once the parent has asked the child to end."""

    is_shown = False

    def __init__(self) -> None:
        replies, requests = int(sys.argv.pop()), int(sys.argv.pop())
        for descriptor in (requests, replies):
            os.set_inheritable(descriptor, False)
        self._reader, self._writer = io.BufferedReader(io.FileIO(requests)), os.fdopen(replies, "wb")
        self._lock = threading.RLock()
        atexit.register(_flush_files)  # First, so that it runs after the user's own.
        # At once, since the child may print a secret and then die.
        secrets.watch_variables(lambda variable, value: self._write({"secret": [variable, value]}))

    def serve(
        self, handle: Callable[[Message], Message | None], describe: Callable[[BaseException, Message], str]
    ) -> None:
        """Until an empty line comes. `handle` returns the answer, or None for a request that nobody waits on."""
        while line := self._reader.readline().strip():
            request = json.loads(line)
            try:
                if (answer := handle(request)) is not None:
                    self._write({"answer": answer})
            except BaseException as error:
                self._write({"error": describe(error, request)})
        timer = threading.Timer(_SECONDS_FOR_THREADS, _exit_despite_threads)
        timer.daemon = True
        timer.start()

    def send(self, part: Message) -> None:
        """From any thread."""
        self._write({"part": part})

    def emit(self, event: Event) -> None:
        if (kind := type(event).__name__) in EVENTS:
            self._write({"event": kind, "fields": vars(event)})

    def poll(self) -> None:
        os.set_blocking(self._reader.fileno(), False)
        waiting = self._reader.peek()
        os.set_blocking(self._reader.fileno(), True)
        if waiting.startswith(b"\n"):
            raise Interrupted

    def _write(self, message: Message) -> None:
        # Half of a surrogate pair is replaced, since it can be neither tokenised nor stored.
        line = json.dumps(message, ensure_ascii=False, default=os.fspath).encode(errors="replace") + b"\n"
        with self._lock:
            self._writer.write(line)
            self._writer.flush()


def main() -> None:
    """Serves requests that name a `function`, which is called with their `arguments` and a `control`."""
    parent = Parent()

    def handle(request: Message) -> Message:
        return {"result": resolve_name(request["function"])(**request["arguments"], control=parent)}

    parent.serve(handle, lambda error, _: explain(error))


def _exit_despite_threads() -> None:
    """Python would wait for a thread that the user's code has left, and clean nothing up until it ended."""
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        atexit._run_exitfuncs()
        os._exit(0)


def _flush_files() -> None:
    """Python does not promise this for a file that a thread or a cycle still holds."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                each.flush()
