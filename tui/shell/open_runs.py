"""The runs that the app has open: the one on screen, and its own if that trains meanwhile.

The app's process holds one model at most, so only one of them may train in it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from engine.core.errors import InputError
from engine.settings import Settings
from sessions.editing.housekeeping import named_folder
from sessions.editing.starting import create_run, discard_unstarted_run
from sessions.link.messages import Resume, Stop
from sessions.store.home import unused_folder
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, Sweep, sessions_of
from sessions.store.writer import is_unstarted
from tui.followed_run import FollowedRun
from tui.shell.sweeping import Sweeping
from tui.widgets.language import say


@dataclass(frozen=True)
class NewRun:
    """Without a `chosen_name`, it is numbered after the preset or file that `name` gives."""

    name: str
    settings: Settings
    chosen_name: str = ""

    def create(self) -> Run:
        return create_run(
            self.settings, named_folder(self.chosen_name) if self.chosen_name else unused_folder(self.name)
        )


class OpenRuns:
    def __init__(self, announce: Callable[[str], None], on_open: Callable[[FollowedRun | None], None]) -> None:
        self._announce, self._on_open, self._sweeping = announce, on_open, Sweeping()
        self.followed: FollowedRun | None = None
        self.parked: FollowedRun | None = None
        self._made_here: Run | None = None
        self._next: tuple[Run | NewRun, bool] | None = None

    @property
    def has_runner(self) -> bool:
        return any(run and run.has_runner for run in (self.followed, self.parked))

    @property
    def is_busy_elsewhere(self) -> bool:
        return bool(self.parked and self.parked.is_training)

    def choose(self, entry: Run | NewRun, train: bool) -> None:
        """A run that trains in this process goes on out of sight."""
        run = self.followed
        if run and not isinstance(entry, NewRun) and run.holds(entry):
            run.attaches |= train
            self._on_open(run)
            self._resume(train)
            return
        if isinstance(entry, Sweep):
            self._sweeping.start_again(entry)
        if run and run.is_training and run.has_runner and not run.is_attached and not run.wants_pause:
            self.parked, self.followed = run, None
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
        # The process that has a sweep starts its next run itself.
        is_led_elsewhere = bool(self.followed and self.followed.was_attached and entry is self.followed.opened)
        try:
            if isinstance(entry, NewRun):
                entry = self._made_here = entry.create()
            if self.parked and self.parked.holds(entry):
                self.followed, self.parked = self.parked, None
            else:
                self.followed = self._follow(entry, attaches=train)
        except (InputError, OSError) as error:
            self._announce(str(error))
            self.followed, self.parked = (self.followed, self.parked) if self.followed else (self.parked, None)
            return
        self._on_open(self.followed)
        self._resume(train and not is_led_elsewhere)

    def go_on_with_sweeps(self, is_editing: bool) -> None:
        """Not from under a screen that is about the session."""
        run = self.followed
        if (
            run
            and isinstance(run.opened, Sweep)
            and not (self._next or is_editing)
            and self._sweeping.has_just_ended(run)
        ):
            if self._sweeping.next_of(run.opened):
                self.leave_for(run.opened, train=run.has_run)
            else:
                self._announce(self._sweeping.report(run.opened))
        if self.parked:
            self._look_after(self.parked)

    def never_started(self) -> Run | None:
        """What is on screen, if its settings kept it from loading and there is no other run of it to try."""
        run = self.followed
        if not (run and isinstance(run.load_error, InputError)):
            return None
        if isinstance(run.opened, Sweep):
            is_hopeless = not self._sweeping.next_of(run.opened) and all(map(is_unstarted, sessions_of(run.opened)))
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
        if parked := self.parked:
            looked_at, self.followed, self.parked = self.followed, parked, None
            if looked_at:
                looked_at.close()

    def let_go_of(self, entry: Run) -> Callable[[Run | None], None]:
        """Saves and closes it, if it is open. What is returned opens it again, where it is by then."""
        runs = (self.followed, self.parked)
        run = next((each for each in runs if each and each.session.folder.is_relative_to(entry.folder)), None)
        if run is None or run.is_attached:
            return lambda _: None
        was_training, was_shown = run.is_training and run.has_runner, run is self.followed
        run.close()
        self.followed, self.parked = (None if each is run else each for each in runs)

        def reopen(moved: Run | None) -> None:
            again = self._follow(_moved(run.opened, entry, moved), attaches=False) if moved else None
            if was_shown:
                self.followed = again
                self._on_open(None)
            elif was_training:
                self.parked = again
            if again and was_training:
                again.send(Resume())

        return reopen

    def _follow(self, entry: Run, attaches: bool) -> FollowedRun:
        session = (self._sweeping.next_of(entry) or entry.current) if isinstance(entry, Sweep) else entry
        run = FollowedRun(session, attaches, entry)
        run.may_load = lambda: self._makes_room(run)
        return run

    def _makes_room(self, run: FollowedRun) -> bool:
        if (parked := self.parked) is None or parked is run:
            return True
        if parked.is_training:
            self._announce(
                say(
                    "{name} is training here, so this one is only shown. Pause that first, or queue this with Q.",
                    name=parked.session.name,
                )
            )
            return False
        parked.close()
        self.parked = None
        return True

    def _resume(self, is_wanted: bool) -> None:
        run = self.followed
        if run and is_wanted and not run.is_training and run.status.state is not RunState.FINISHED:
            run.send(Resume())

    def _look_after(self, parked: FollowedRun) -> None:
        try:
            parked.refresh()
        except (InputError, OSError) as error:  # Its folder was removed or damaged.
            self._announce(str(error))
            parked.close()
            self.parked = None
            return
        is_in_sweep = isinstance(parked.opened, Sweep)
        if (is_in_sweep or not parked.error) and self._sweeping.has_just_ended(parked):
            parked.close()
            self.parked = None
            if not isinstance(parked.opened, Sweep):
                self._announce(say("{name} is finished.", name=parked.session.name))
            elif self._sweeping.next_of(parked.opened):
                self.parked = self._follow(parked.opened, attaches=False)
                self.parked.send(Resume())
            else:
                self._announce(self._sweeping.report(parked.opened))
        elif not parked.has_runner:
            self.parked = None


def _moved(opened: Run, old: Run, new: Run) -> Run:
    if not opened.folder.is_relative_to(old.folder):
        return opened
    folder = new.folder / opened.folder.relative_to(old.folder)
    return Sweep(folder) if isinstance(opened, Sweep) else Session(folder)
