"""Work that is too slow for the screen's thread. A screen looks at how far it has come."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from textual.dom import DOMNode

from engine.core.control import Control, Interrupted
from engine.core.errors import explain
from engine.core.events import Event, Notice, Progress
from engine.workers.worker import call_in_worker

SECONDS_BETWEEN_LOOKS = 0.1


class Job[Item](Control):
    """A thread worker, which Textual cancels when its `owner` goes or the app quits. It ends at its next `poll`."""

    def __init__(self, owner: DOMNode, work: Callable[[Control], Iterable[Item]], wanted: int | None = None) -> None:
        """It waits once it has `wanted` items. With none wanted, it goes to the end and keeps only the last."""
        self.items: deque[Item] = deque(maxlen=None if wanted else 1)
        self.count, self.error, self.is_done = 0, "", False
        self.notices: list[str] = []
        self.progress = Progress("")
        self._wanted, self._wake = wanted, threading.Event()
        self._worker = owner.run_worker(lambda: self._run(work), thread=True)
        self._wake.set()

    @property
    def result(self) -> Item | None:
        return self.items[-1] if self.items else None

    def cancel(self) -> None:
        self._worker.cancel()

    def want(self, count: int) -> None:
        self._wanted = count
        self._wake.set()

    def emit(self, event: Event) -> None:
        if isinstance(event, Notice):
            self.notices.append(event.text)
        elif isinstance(event, Progress) and event.activity:
            self.progress = event

    def poll(self) -> None:
        while not self._worker.is_cancelled:
            if self._wanted is None or len(self.items) < self._wanted:
                return
            self._wake.wait(SECONDS_BETWEEN_LOOKS)
            self._wake.clear()
        raise Interrupted

    def _run(self, work: Callable[[Control], Iterable[Item]]) -> None:
        self._wake.wait()  # The thread may begin before `_worker` is set.
        try:
            with suppress(Interrupted):
                for item in work(self):
                    self.items.append(item)
                    self.count += 1
                    self.poll()
        except Exception as error:
            self.error = explain(error)
        self.is_done = True


def job_in_worker[Item](owner: DOMNode, function: Callable[..., Item], **arguments: Any) -> Job[Item]:
    """The function is called in a process of its own, which keeps MLX and a second model out of the screen's."""
    name = f"{function.__module__}:{function.__name__}"
    return Job(owner, lambda control: [call_in_worker(name, arguments, control)])
