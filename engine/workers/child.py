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
from typing import Any

Message = dict[str, Any]
_SECONDS_FOR_THREADS = 0.3


class Parent:
    def __init__(self) -> None:
        replies, requests = int(sys.argv.pop()), int(sys.argv.pop())
        for descriptor in (requests, replies):
            os.set_inheritable(descriptor, False)
        self._reader, self._writer = os.fdopen(requests), os.fdopen(replies, "wb")
        self._lock = threading.Lock()
        atexit.register(_flush_files)  # First, so that it runs after the user's own.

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

    def _write(self, message: Message) -> None:
        # Half of a surrogate pair is replaced, since it can be neither tokenised nor stored.
        line = json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"
        with self._lock:
            self._writer.write(line)
            self._writer.flush()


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
