"""How work in progress is watched, paused and abandoned."""

from engine.core.events import Event, GroupsUpdated, HeldOutScored, Progress
from engine.core.ranks import Ranks
from engine.core.records import Group


class Interrupted(BaseException):
    """Raised by `Control.poll` to abandon the work in hand. No `except Exception` can swallow it."""


class Control:
    """How work in progress is watched and steered. This base watches nothing and never interferes."""

    # Those that share the work.
    ranks: Ranks = Ranks()
    # Whether groups are worth making ready for the screen.
    is_shown = True

    def emit(self, event: Event) -> None:
        """Report progress. It never blocks."""

    def poll(self) -> None:
        """Mark a point where the work may wait or be abandoned."""


class Unshown(Control):
    """Keeps the groups and phases of a trial prompt off the screen."""

    is_shown = False

    def __init__(self, control: Control) -> None:
        self._control, self.ranks = control, control.ranks

    def emit(self, event: Event) -> None:
        if not isinstance(event, Progress | GroupsUpdated):
            self._control.emit(event)

    def poll(self) -> None:
        self._control.poll()


class HeldOutKeeper(Control):
    """Takes the `groups` of an evaluation, and passes every other event on."""

    def __init__(self, control: Control) -> None:
        self._control, self.ranks = control, control.ranks
        self.groups: list[Group] = []

    def emit(self, event: Event) -> None:
        if isinstance(event, HeldOutScored):
            self.groups = event.groups
        else:
            self._control.emit(event)

    def poll(self) -> None:
        self._control.poll()
