"""Keeps the screen light on a slow link, and quick to answer keys."""

import gc
import os
import select
import time
from collections.abc import Callable
from contextlib import ExitStack

from textual.app import App
from textual.message_pump import MessagePump
from textual.widget import Widget
from textual.widgets import Input, TextArea

SECONDS_BETWEEN_FRAMES = 0.1
# Of one core, while a run trains and no key is being pressed. Drawing also takes Python's lock from the trainer.
_SHARE_WHILE_TRAINING, _LONGEST_WAIT, _SECONDS_OF_ATTENTION = 0.015, 1.0, 3.0
_TERMINAL = 2  # Textual draws on stderr.
# Of the younger generation's collections, where Python's own figure is 10. Only unbroken typing reaches it.
_MOST_PUT_OFF, _LEAST_WORTH_IT = 500, 10
_QUIET_SECONDS, _SECONDS_BETWEEN = 3.0, 30.0


class Pacing:
    """Nothing is drawn while the terminal takes no more, so frames do not queue up and the app's loop never blocks."""

    def __init__(self, app: App[None]) -> None:
        self._app, self._held = app, ExitStack()
        self.is_holding = False

    def look(self) -> None:
        is_behind = not self._app.is_headless and os.isatty(_TERMINAL) and not select.select([], [_TERMINAL], [], 0)[1]
        if is_behind and not self.is_holding:
            self._held.enter_context(self._app.batch_update())
        elif self.is_holding and not is_behind:
            self._held.close()
            self._app.screen.refresh(layout=True)
        self.is_holding = is_behind


class FrameBudget:
    """Frames come less often where they cost more, so that watching a run does not slow it."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, work: Callable[[], float] = time.thread_time
    ) -> None:
        self._clock, self._work = clock, work
        self._drawn_at, self._worked, self._attended_until = clock(), work(), 0.0

    def user_acted(self) -> None:
        self._attended_until = self._clock() + _SECONDS_OF_ATTENTION

    def allows_a_frame(self, is_training: bool) -> bool:
        now, wait = self._clock(), min(_LONGEST_WAIT, (self._work() - self._worked) / _SHARE_WHILE_TRAINING)
        if is_training and now >= self._attended_until and now < self._drawn_at + wait:
            return False
        self._drawn_at, self._worked = now, self._work()
        return True


def repeat(owner: MessagePump, seconds: float, work: Callable[[], None]) -> None:
    """Textual's timers go on firing while it takes the screens apart."""
    owner.set_interval(seconds, lambda: work() if owner.app.is_running else None)


def steady_cursor(focused: Widget | None) -> None:
    """A blinking one is drawn twice a second for as long as it is left."""
    if isinstance(focused, Input | TextArea):
        focused.cursor_blink = False


def put_off_full_collections() -> None:
    gc.set_threshold(*gc.get_threshold()[:2], _MOST_PUT_OFF)


class IdleCollector:
    """Keeps full garbage collections, a fifth of a second each with a model loaded, away from key presses."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._due = clock, clock() + _SECONDS_BETWEEN

    def key_pressed(self) -> None:
        self._due = max(self._due, self._clock() + _QUIET_SECONDS)

    def look(self) -> None:
        if self._clock() >= self._due and gc.get_count()[2] >= _LEAST_WORTH_IT:
            gc.collect()
            self._due = self._clock() + _SECONDS_BETWEEN
