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


class Relay(Control):
    """Passes everything on to another control. A subclass overrides what it keeps back or adds."""

    def __init__(self, control: Control) -> None:
        self._control, self.ranks = control, control.ranks

    def emit(self, event: Event) -> None:
        self._control.emit(event)

    def poll(self) -> None:
        self._control.poll()


class Unshown(Relay):
    """Keeps the groups and phases of a trial prompt off the screen."""

    is_shown = False

    def emit(self, event: Event) -> None:
        if not isinstance(event, Progress | GroupsUpdated):
            super().emit(event)


class HeldOutKeeper(Relay):
    """Takes the `groups` of an evaluation, and passes every other event on."""

    def __init__(self, control: Control) -> None:
        super().__init__(control)
        self.groups: list[Group] = []

    def emit(self, event: Event) -> None:
        if isinstance(event, HeldOutScored):
            self.groups = event.groups
        else:
            super().emit(event)
