"""Lets a long pass over a file or over rows be watched and stopped."""

import io
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from engine.core.control import Control
from engine.core.events import Progress

SECONDS_BETWEEN_REPORTS = 1.0


class Meter:
    """A pass that is soon over reports nothing."""

    def __init__(self, control: Control, activity: str) -> None:
        self._control, self._activity, self._reported_at = control, activity, time.monotonic()

    def update(self, done: int, total: int) -> None:
        if (now := time.monotonic()) - self._reported_at >= SECONDS_BETWEEN_REPORTS:
            self._reported_at = now
            self._control.emit(Progress(self._activity, done, total))
        self._control.poll()


def watched[Item](items: Iterable[Item], control: Control, activity: str, total: int = 0) -> Iterator[Item]:
    meter = Meter(control, activity)
    for done, item in enumerate(items):
        meter.update(done, total)
        yield item


class WatchedFile(io.FileIO):
    def __init__(self, path: Path, control: Control) -> None:
        super().__init__(path)
        self._meter, self._size = Meter(control, "reading the rows (MB)"), os.fstat(self.fileno()).st_size

    def readinto(self, buffer: Any) -> int | None:
        self._meter.update(self.tell() // 10**6, self._size // 10**6)
        return super().readinto(buffer)
