"""Starts the processes that host sandboxes, and outlives whatever the code does to them."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, LifoQueue

from engine.core.control import Control
from engine.core.errors import RewardError
from engine.sandbox.limits import CLOCK_MARGIN, too_slow
from engine.workers.child import Message
from engine.workers.worker import Worker, WorkerError, WorkerLost, WorkerTimeout

_SECONDS_TO_START = 300.0


class SandboxError(RewardError):
    """The sandbox is at fault, and not the code in it."""


class Hosts:
    """Calls may come from several threads. Each takes an idle process, or starts one."""

    def __init__(self) -> None:
        self._idle = LifoQueue[Worker]()

    def check(self, control: Control) -> None:
        with self._started(control):
            pass

    def call(self, request: Message, control: Control) -> Message:
        """The child's answer, or why the code `stopped`. A process may be lost by chance, so that is tried again."""
        seconds = request["seconds"]
        for _ in range(2):
            with self._started(control) as worker:
                try:
                    return worker.call(request, CLOCK_MARGIN * max(seconds, 1), control)
                except WorkerLost as error:
                    if isinstance(error, WorkerTimeout) or str(error).endswith(f" {-signal.SIGPROF}"):
                        return {"stopped": too_slow(seconds)}
                except WorkerError as error:
                    raise SandboxError(f"the sandbox failed: {error}") from error
        return {"stopped": "it crashed its interpreter"}

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close(0)

    @contextmanager
    def _started(self, control: Control) -> Iterator[Worker]:
        try:
            worker = self._idle.get_nowait()
        except Empty:
            worker = Worker("engine.sandbox.child")
        try:
            if not worker.alive:
                worker.call({"do": "start"}, _SECONDS_TO_START, control)
        except WorkerError as error:
            raise SandboxError(
                f"the sandbox cannot start ({error}), and model-written code is never run without it. "
                "Reinstall pyeryx, and check that Tiller's home is on a disk with room, from which programs may run"
            ) from error
        try:
            yield worker
        finally:
            self._idle.put(worker)
