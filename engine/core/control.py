"""How work in progress is watched, paused and abandoned."""

from engine.core.events import Event
from engine.core.ranks import Ranks


class Interrupted(BaseException):
    """Raised by `Control.poll` to abandon the work in hand. No `except Exception` can swallow it."""


class Control:
    """How work in progress is watched and steered. This base watches nothing and never interferes."""

    # Those that share the work.
    ranks: Ranks = Ranks()

    def emit(self, event: Event) -> None:
        """Report progress. It never blocks."""

    def poll(self) -> None:
        """Mark a point where the work may wait or be abandoned."""
