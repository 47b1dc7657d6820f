"""Takes the app from one run of a sweep to the next, past any that fail."""

from pathlib import Path

from sessions.store.session import RunState, Session
from sessions.store.sweep import Sweep
from tui.followed_run import FollowedRun
from tui.widgets.language import say


class Sweeping:
    def __init__(self) -> None:
        self._failed: set[Path] = set()
        self._seen: tuple[FollowedRun, int] | None = None

    def start_again(self, sweep: Sweep) -> None:
        self._failed = {folder for folder in self._failed if folder.parent != sweep.folder}

    def has_just_ended(self, run: FollowedRun) -> bool:
        """True once, when it has finished or failed."""
        has_failed = run.error is not None and not run.is_training
        if not (has_failed or run.status.state is RunState.FINISHED) or self._seen == (run, run.steps_done):
            return False
        self._seen = run, run.steps_done
        self._failed = self._failed - {run.session.folder} | ({run.session.folder} if has_failed else set())
        return True

    def next_of(self, sweep: Sweep) -> Session | None:
        waiting = [session for session in sweep.unfinished if session.folder not in self._failed]
        return min(waiting, key=lambda session: not session.is_locked(), default=None)

    def report(self, sweep: Sweep) -> str:
        if failed := [session.folder.name for session in sweep.sessions if session.folder in self._failed]:
            return say("The sweep is over, but these failed: {names}. Press p to see why.", names=", ".join(failed))
        return say("Every run of the sweep is finished. Press v to compare them.")
