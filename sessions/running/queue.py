"""The order in which the sessions of a sweep, or of several runs, take their turns."""

import os

from engine.core.control import Control
from engine.core.errors import InputError, TillerError
from engine.core.events import Notice
from sessions.store.home import all_sessions
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, Sweep, sessions_of


class RunQueue:
    """It trains nothing itself: ask for the `next` session, train that, and `record` how it ended."""

    def __init__(self, *runs: Run) -> None:
        self._places = [_Place(session, isinstance(run, Sweep)) for run in runs for session in sessions_of(run)]
        self._is_one_run = len(runs) == 1
        if live := self._live():  # The process that leads this sweep has already gone past those that failed.
            for place in self._places[: self._places.index(live)]:
                status = place.session.status()
                if status.reason and status.state in (RunState.FAILED, RunState.PAUSED):
                    place.error = TillerError(status.reason)

    def __len__(self) -> int:
        return len(self._places)

    @property
    def failures(self) -> dict[str, TillerError]:
        return {place.session.name: place.error for place in self._places if place.error}

    @property
    def sessions(self) -> list[Session]:
        """Less any that were removed."""
        return [place.session for place in self._places if place.find(Control())]

    def next(self, control: Control | None = None) -> Session | None:
        """The first that has neither finished nor failed. In a sweep, one that is live comes before the others."""
        waiting = (place for place in self._places if place.is_waiting(control or Control()))
        place = self._live() or next(waiting, None)
        return place.session if place else None

    def record(self, session: Session, error: TillerError | None) -> None:
        for place in self._places:
            if place.session.folder == session.folder or place.holds(session):  # Its folder may be gone, or renamed.
                place.error = error

    def number_of(self, session: Session) -> int:
        return 1 + [place.session for place in self._places].index(session)

    def run_of(self, session: Session) -> Run:
        """What to name in a command that goes on with it."""
        return (self._places[self.number_of(session) - 1].is_of_sweep and Sweep.around(session)) or session

    def _live(self) -> "_Place | None":
        locked = (place for place in self._places if self._is_one_run and place.session.is_locked())
        return next((place for place in locked if place.is_waiting(Control())), None)


class _Place:
    """A session in a queue, which may be renamed or removed before its turn."""

    def __init__(self, session: Session, is_of_sweep: bool) -> None:
        self.session, self.is_of_sweep = session, is_of_sweep
        self.error: TillerError | None = None
        self._on_disk, self._created = session.folder.stat(), next(session.journal.rows(), None)

    def is_waiting(self, control: Control) -> bool:
        return not self.error and self.find(control) and self.session.status().state is not RunState.FINISHED

    def find(self, control: Control) -> bool:
        if self.holds(self.session):
            return True
        if moved := next(filter(self.holds, all_sessions()), None):
            control.emit(Notice(f"{self.session.name} is now {moved.name}."))
            self.session = moved
        else:
            control.emit(Notice(f"{self.session.name} is gone, so it is passed over."))
        return moved is not None

    def holds(self, session: Session) -> bool:
        """A folder keeps its number on the disk when it is renamed, but a new one may be given a removed one's."""
        try:
            is_same_folder = os.path.samestat(session.folder.stat(), self._on_disk)
            return is_same_folder and next(session.journal.rows(), None) == self._created
        except (OSError, InputError):
            return False
