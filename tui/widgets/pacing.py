"""Keeps the screen light on a slow link."""

import os
import select
from collections.abc import Callable
from contextlib import ExitStack

from textual.app import App
from textual.message_pump import MessagePump
from textual.widget import Widget
from textual.widgets import Input, TextArea

SECONDS_BETWEEN_FRAMES = 0.1
_TERMINAL = 2  # Textual draws on stderr.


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


def repeat(owner: MessagePump, seconds: float, work: Callable[[], None]) -> None:
    """Textual's timers go on firing while it takes the screens apart."""
    owner.set_interval(seconds, lambda: work() if owner.app.is_running else None)


def steady_cursor(focused: Widget | None) -> None:
    """A blinking one is drawn twice a second for as long as it is left."""
    if isinstance(focused, Input | TextArea):
        focused.cursor_blink = False
