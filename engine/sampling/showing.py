"""Tells the screen how sampling goes, and lets it cut in."""

import time
from collections.abc import Callable

from engine.core.control import Control
from engine.core.events import GroupsUpdated, Progress
from engine.core.records import Group

# Turning tokens into text for the screen after every token would slow a fast device.
_SECONDS_BETWEEN_UPDATES = 0.1


class Showing:
    def __init__(
        self, control: Control, groups: Callable[[], list[Group]], longest: Callable[[], int], limit: int
    ) -> None:
        self._control, self._groups, self._longest, self._limit = control, groups, longest, limit
        self._next_update, self._phase = time.monotonic() + _SECONDS_BETWEEN_UPDATES, ""

    def between_prompts(self) -> None:
        self._phase = "prompt"
        self._control.emit(Progress("prompt"))
        self._control.poll()

    def between_tokens(self, phase: str = "sampling") -> None:
        is_due = self._control.is_shown and time.monotonic() >= self._next_update
        if is_due or phase != self._phase:
            self._control.emit(Progress(phase, self._longest(), self._limit))
        if is_due:
            self._control.emit(GroupsUpdated(self._groups()))
            self._next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        self._phase = phase
        self._control.poll()
