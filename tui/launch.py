"""Runs the app, and sees that the run is saved, or goes on, however the app ends."""

import contextlib
import os
import threading
from collections.abc import Iterator

from engine.core.errors import TillerError
from sessions.link.attaching import Attachment, live_session
from sessions.link.messages import Left, Stop
from sessions.running.background import on_termination, relaunch
from sessions.running.runner import Runner
from sessions.store.home import command_on, live_sessions
from sessions.store.session import CUT_OFF, RunState, Session
from sessions.store.sweep import Run, Sweep, sessions_of
from tui.app import TillerApp
from tui.followed_run import FollowedRun
from tui.widgets.pacing import put_off_full_collections

# Textual never finishes closing a terminal that has gone away, or that takes no more output.
_SECONDS_TO_CLOSE_THE_SCREEN = 2.0


def launch(session: Run | None, train: bool, is_new: bool, language: str | None = None) -> str:
    """What to tell the user once the screen is gone."""
    put_off_full_collections()
    app = TillerApp(session, train, is_new, language)
    _Lifeline(app).run()
    if app.return_code:
        raise TillerError("The app failed. The run was saved, and `tiller resume` continues it.")
    run = app.followed
    if run is None or not run.has_run:
        return _still_live([])
    if run.load_error:
        raise run.load_error
    if app.is_detaching and not run.session.is_locked():
        relaunch(run.opened)
    return f"{_farewell(run, run.opened)}\n{_still_live(sessions_of(run.opened))}".strip()


def _still_live(told_of: list[Session]) -> str:
    others = [each for each in live_sessions() if each.folder not in [told.folder for told in told_of]]
    return "\n".join(
        f"{each.name} is {each.status().state}, and still holds its model. Free it with: {command_on(each, 'stop')}"
        for each in others
    )


def _farewell(run: FollowedRun, opened: Run) -> str:
    session, status = run.session, run.session.status()
    if live := live_session(opened):
        place = "goes on" if live.status().state is RunState.TRAINING else f"is {live.status().state}"
        return (
            f"{opened.name} {place} in the background, and holds its model. "
            f"Come back to it with: {command_on(opened, 'resume')}\nStop it with: {command_on(opened, 'stop')}"
        )
    if isinstance(opened, Sweep):
        if opened.unfinished:
            statuses = {each.name: each.status() for each in opened.unfinished}
            failed = "".join(
                f"{name} failed: {each.reason}\n"
                for name, each in statuses.items()
                if each.reason and each.state in (RunState.FAILED, RunState.PAUSED)
            )
            return f"{failed}{opened.name} is saved. Go on with: {command_on(opened, 'resume')}"
        return f"{opened.name} is finished. See it with: {command_on(opened, 'compare')}"
    name, step = session.name, max(session.checkpoints.steps(), default=0)
    if status.state is RunState.FINISHED:
        return f"{name} is finished at step {step}. Take it away with: {command_on(session, 'export', '--to', 'DIR')}"
    why = f"{status.reason}\n" if step < session.steps_done else ""
    return f"{why}{name} is saved at step {step}. Go on with: {command_on(session, 'resume')}"


class _Lifeline:
    """What follows a signal or a hang-up. None of it waits on the app's own loop, which may be stuck on output."""

    def __init__(self, app: TillerApp) -> None:
        self._app, self._has_ended = app, threading.Event()
        self._alone: Runner | None = None

    def run(self) -> None:
        try:
            with on_termination(self._save_and_exit, self._go_on_alone), _errors_on_the_terminal():
                self._app.run()
                while not (os.isatty(0) and os.isatty(1)):  # The app may be the first to miss its terminal, and fail.
                    self._has_ended.wait(1)
        finally:
            self._app.runs.return_to_own()
            if self._app.followed:
                self._app.followed.close()
            self._has_ended.set()

    def _save_and_exit(self, signal_name: str) -> None:
        if self._alone:
            self._alone.send(Stop(f"stopped by {signal_name}"))
            return
        self._app.runs.return_to_own()
        if (run := self._app.followed) and run.is_attached:
            run.close()  # The signal is for this process, and the run is in another.
        self._app.leave(f"stopped by {signal_name}")
        threading.Thread(target=self._exit_if_the_screen_hangs, daemon=True).start()

    def _exit_if_the_screen_hangs(self) -> None:
        if self._app.followed:
            self._app.followed.close()
        if not self._has_ended.wait(_SECONDS_TO_CLOSE_THE_SCREEN):
            os._exit(1)

    def _go_on_alone(self) -> None:
        """The process ends here, once the run needs it no longer."""
        self._app.runs.return_to_own()
        app, run = self._app, self._app.followed
        driver = run.hand_over() if run else None
        app.leave(CUT_OFF)
        if isinstance(driver, Attachment):
            driver.send(Left(was_cut_off=True))
        elif driver:
            self._alone = driver
            driver.go_on_alone()
            driver.wait()
        with contextlib.suppress(TillerError, OSError):  # There is nobody to tell.
            if run and run.has_run and not isinstance(driver, Attachment):
                has_ended = run.session.status().state is RunState.FINISHED or bool(driver and driver.error)
                if app.is_detaching or (isinstance(run.opened, Sweep) and has_ended):
                    relaunch(run.opened)
        os._exit(0)


@contextlib.contextmanager
def _errors_on_the_terminal() -> Iterator[None]:
    """Textual draws on standard error, which the user may have sent to a file."""
    redirected = os.dup(2)
    os.dup2(1, 2)
    try:
        yield
    finally:
        os.dup2(redirected, 2)
        os.close(redirected)
