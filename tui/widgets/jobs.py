"""Work that is too slow for the screen's thread. A screen looks at how far it has come, and cancels it on closing."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from engine.core.control import Control, Interrupted
from engine.core.errors import explain

Item = TypeVar("Item")
SECONDS_BETWEEN_LOOKS = 0.1


class Job(Control, Generic[Item]):
    def __init__(self, work: Callable[[Control], Iterable[Item]], wanted: int | None = None) -> None:
        """It waits once it has `wanted` items. With none wanted, it goes to the end and keeps only the last."""
        self.items: deque[Item] = deque(maxlen=None if wanted else 1)
        self.error, self.is_done = "", False
        self._wanted, self._is_cancelled, self._wake = wanted, False, threading.Event()
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    @property
    def is_waiting(self) -> bool:
        return self._wanted is not None and len(self.items) >= self._wanted

    def want(self, count: int) -> None:
        self._wanted = count
        self._wake.set()

    def cancel(self) -> None:
        self._is_cancelled = True
        self._wake.set()

    def poll(self) -> None:
        while self.is_waiting and not self._is_cancelled:
            self._wake.wait()
            self._wake.clear()
        if self._is_cancelled:
            raise Interrupted

    def _run(self, work: Callable[[Control], Iterable[Item]]) -> None:
        try:
            for item in work(self):
                self.items.append(item)
                self.poll()
        except Interrupted:
            pass
        except Exception as error:
            self.error = explain(error)
        self.is_done = True
