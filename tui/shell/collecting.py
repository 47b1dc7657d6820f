"""Keeps Python's full garbage collections, a fifth of a second each with a model loaded, away from key presses."""

import gc
import time
from collections.abc import Callable

# Of the younger generation's collections, where Python's own figure is 10. Only unbroken typing reaches it.
_MOST_PUT_OFF, _LEAST_WORTH_IT = 500, 10
_QUIET_SECONDS, _SECONDS_BETWEEN = 3.0, 30.0


def put_off_full_collections() -> None:
    gc.set_threshold(*gc.get_threshold()[:2], _MOST_PUT_OFF)


class IdleCollector:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._due = clock, clock() + _SECONDS_BETWEEN

    def key_pressed(self) -> None:
        self._due = max(self._due, self._clock() + _QUIET_SECONDS)

    def look(self) -> None:
        if self._clock() >= self._due and gc.get_count()[2] >= _LEAST_WORTH_IT:
            gc.collect()
            self._due = self._clock() + _SECONDS_BETWEEN
