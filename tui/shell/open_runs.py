"""The runs that the app has open: the one on screen, and one that is hidden while it trains in this process.

The app's process holds one model at most, so only one of them may train in it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from engine.core.errors import InputError
from engine.settings import Settings
from sessions.editing.chains import awaited_by, in_their_chains, waiting_for
from sessions.editing.housekeeping import named_folder
from sessions.editing.starting import create_run, create_sft_first, discard_unstarted_run
from sessions.link.messages import Resume, Stop
from sessions.running.queue import RunQueue
from sessions.store.home import unused_folder
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, Sweep, sessions_of
from sessions.store.writer import is_unstarted
from tui.followed_run import FollowedRun
from tui.widgets.language import say

BUSY = "{name} is training here, so this one is only shown. Pause that first, or queue this with Q."


@dataclass(frozen=True)
class NewRun:
    """Without a `chosen_name`, it is numbered after the preset or file that `name` gives."""

    name: str
    settings: Settings
    chosen_name: str = ""
    source: Path | None = None
    sft_first: bool = False

    def create(self) -> Run:
        """The run to begin with."""
        folder = named_folder(self.chosen_name) if self.chosen_name else unused_folder(self.name)
        if self.sft_first:
            return create_sft_first(self.settings, folder, self.source)[0]
        return create_run(self.settings, folder, self.source)


class OpenRuns:
    def __init__(self, announce: Callable[[str], None], on_open: Callable[[FollowedRun | None], None]) -> None:
        self._announce, self._on_open = announce, on_open
        self._queues: dict[Path, RunQueue] = {}
        self._last_ended: tuple[FollowedRun, int] | None = None
        self.followed: FollowedRun | None = None
        self.hidden: FollowedRun | None = None
        self._made_here: Run | None = None
        self._chained: Run | None = None
        self._next: tuple[Run | NewRun, bool] | None = None

    @property
    def has_runner(self) -> bool:
        return any(run and run.has_runner for run in (self.followed, self.hidden))

    @property
    def is_busy_elsewhere(self) -> bool:
        return bool(self.hidden and self.hidden.is_training)

    def choose(self, entry: Run | NewRun, train: bool) -> None:
        """A run that trains in this process goes on out of sight. One that waits for another begins with that."""
        if train and not isinstance(entry, NewRun) and awaited_by(entry):
            entry = in_their_chains([entry])[0]
        run = self.followed
        if run and not isinstance(entry, NewRun) and run.holds(entry):
            run.attaches |= train
            self._on_open(run)
            self._resume(train)
            return
        if isinstance(entry, Sweep):  # Those of its runs that failed are tried again.
            self._queues.pop(entry.folder, None)
        if run and run.is_training and run.has_runner and not run.is_attached and not run.wants_pause:
            self.hidden, self.followed = run, None
        self.leave_for(entry, train)

    def leave_for(self, entry: Run | NewRun, train: bool) -> None:
        if self.followed and self.followed.is_attached:
            self.followed.close()
        elif self.followed:
            self.followed.send(Stop("left for another session"))
        self._next = entry, train

    def open_next(self) -> None:
        """Once the run on screen has been saved."""
        if self._next and not (self.followed and self.followed.has_runner):
            (entry, train), self._next = self._next, None
            self.open(entry, train)

    def open(self, entry: Run | NewRun, train: bool) -> None:
        # The process that has a sweep or a chain starts its next run itself.
        is_led_elsewhere = bool(
            self.followed and self.followed.was_attached and entry in (self.followed.opened, self._chained)
        )
        try:
            if isinstance(entry, NewRun):
                entry = self._made_here = entry.create()
            if self.hidden and self.hidden.holds(entry):
                self.followed, self.hidden = self.hidden, None
            else:
                self.followed = self._follow(entry, attaches=train)
        except (InputError, OSError) as error:
            self._announce(str(error))
            self.followed, self.hidden = (self.followed, self.hidden) if self.followed else (self.hidden, None)
            return
        self._on_open(self.followed)
        self._resume(train and not is_led_elsewhere)

    def go_on_with_sweeps(self, is_editing: bool) -> None:
        """Not from under a screen that is about the session."""
        run = self.followed
        is_free = not (self._next or is_editing)
        if run and isinstance(run.opened, Sweep) and is_free and self._has_just_ended(run):
            if self._queue(run.opened).next():
                self.leave_for(run.opened, train=run.has_run)
            else:
                self._report(run.opened)
        elif run and run.has_run and is_free and not run.error and self._has_just_ended(run):
            self._chained = next(iter(waiting_for(run.session)), None)
            if self._chained:
                self.leave_for(self._chained, train=True)
        if self.hidden:
            self._look_after(self.hidden)

    def never_started(self) -> Run | None:
        """What is on screen, if its settings kept it from loading and there is no other run of it to try."""
        run = self.followed
        if not (run and isinstance(run.load_error, InputError)):
            return None
        if isinstance(run.opened, Sweep):
            is_hopeless = not self._queue(run.opened).next() and all(map(is_unstarted, sessions_of(run.opened)))
            return run.opened if is_hopeless else None
        return run.opened

    def discard_if_made_here(self, run: Run) -> bool:
        return run is self._made_here and discard_unstarted_run(run)

    def drop_what_is_gone(self) -> None:
        if self.followed:
            self.followed.close()
        self.followed = None

    def return_to_own(self) -> None:
        """The app is about to end, which has to see to its own run. Safe from any thread."""
        if hidden := self.hidden:
            looked_at, self.followed, self.hidden = self.followed, hidden, None
            if looked_at:
                looked_at.close()

    def let_go_of(self, entry: Run) -> Callable[[Run | None], None]:
        """Saves and closes it, if it is open. What is returned opens it again, where it is by then."""
        runs = (self.followed, self.hidden)
        run = next((each for each in runs if each and each.session.folder.is_relative_to(entry.folder)), None)
        if run is None or run.is_attached:
            return lambda _: None
        was_training, was_shown = run.is_training and run.has_runner, run is self.followed
        run.close()
        self.followed, self.hidden = (None if each is run else each for each in runs)

        def reopen(moved: Run | None) -> None:
            again = self._follow(_moved(run.opened, entry, moved), attaches=False) if moved else None
            if was_shown:
                self.followed = again
                self._on_open(None)
            elif was_training:
                self.hidden = again
            if again and was_training:
                again.send(Resume())

        return reopen

    def _queue(self, sweep: Sweep) -> RunQueue:
        if sweep.folder not in self._queues:
            self._queues[sweep.folder] = RunQueue(sweep)
        return self._queues[sweep.folder]

    def _has_just_ended(self, run: FollowedRun) -> bool:
        """True once, when it has finished or failed."""
        error = None if run.is_training else run.error
        if not (error or run.status.state is RunState.FINISHED) or self._last_ended == (run, run.steps_done):
            return False
        self._last_ended = run, run.steps_done
        if isinstance(run.opened, Sweep):
            self._queue(run.opened).record(run.session, error)
        return True

    def _report(self, sweep: Sweep) -> None:
        if failed := ", ".join(Path(name).name for name in self._queue(sweep).failures):
            self._announce(say("The sweep is over, but these failed: {names}. Press p to see why.", names=failed))
        else:
            self._announce(say("Every run of the sweep is finished. Press v to compare them."))

    def _follow(self, entry: Run, attaches: bool) -> FollowedRun:
        session = (self._queue(entry).next() or entry.current) if isinstance(entry, Sweep) else entry
        run = FollowedRun(session, attaches, entry)
        run.may_load = lambda: self._makes_room(run)
        return run

    def _makes_room(self, run: FollowedRun) -> bool:
        if (hidden := self.hidden) is None or hidden is run:
            return True
        if hidden.is_training:
            self._announce(say(BUSY, name=hidden.session.name))
            return False
        hidden.close()
        self.hidden = None
        return True

    def _resume(self, is_wanted: bool) -> None:
        run = self.followed
        if run and is_wanted and not run.is_training and run.status.state is not RunState.FINISHED:
            run.send(Resume())

    def _look_after(self, hidden: FollowedRun) -> None:
        try:
            hidden.refresh()
        except (InputError, OSError) as error:  # Its folder was removed or damaged.
            self._announce(str(error))
            hidden.close()
            self.hidden = None
            return
        is_in_sweep = isinstance(hidden.opened, Sweep)
        if (is_in_sweep or not hidden.error) and self._has_just_ended(hidden):
            hidden.close()
            self.hidden = None
            if not isinstance(hidden.opened, Sweep):
                self._announce(say("{name} is finished.", name=hidden.session.name))
                if later := next(iter(waiting_for(hidden.session)), None):
                    self.hidden = self._follow(later, attaches=False)
                    self.hidden.send(Resume())
            elif self._queue(hidden.opened).next():
                self.hidden = self._follow(hidden.opened, attaches=False)
                self.hidden.send(Resume())
            else:
                self._report(hidden.opened)
        elif not hidden.has_runner:
            self.hidden = None


def _moved(opened: Run, old: Run, new: Run) -> Run:
    if not opened.folder.is_relative_to(old.folder):
        return opened
    folder = new.folder / opened.folder.relative_to(old.folder)
    return Sweep(folder) if isinstance(opened, Sweep) else Session(folder)
