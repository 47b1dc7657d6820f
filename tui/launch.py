"""Runs the app, and sees that the run is saved however the app ends."""

import os
import threading

from engine.errors import TillerError
from sessions.session import RunState
from sessions.signals import on_termination
from sessions.sweep import Run, Sweep
from tui.app import TillerApp

# Textual never finishes closing a terminal that has gone away.
_SECONDS_TO_CLOSE_THE_SCREEN = 2.0


def launch(session: Run | None, train: bool, is_new: bool, language: str | None = None) -> str:
    """What to tell the user once the screen is gone."""
    app = TillerApp(session, train, is_new, language)
    ended = threading.Event()

    def exit_if_the_screen_hangs() -> None:
        if app.followed:
            app.followed.close()
        if not ended.wait(_SECONDS_TO_CLOSE_THE_SCREEN):
            os._exit(1)

    def leave(signal_name: str) -> None:
        app.leave(f"stopped by {signal_name}")
        threading.Thread(target=exit_if_the_screen_hangs, daemon=True).start()

    with on_termination(leave):
        try:
            app.run()
        finally:
            if app.followed:
                app.followed.close()
            ended.set()
    if app.return_code:
        raise TillerError("The app failed. The run was saved, and `tiller resume` continues it.")
    run = app.followed
    if run is None or not run.has_run:
        return ""
    if run.load_error:
        raise run.load_error
    if isinstance(sweep := app.opened, Sweep):
        if sweep.unfinished:
            return f"{sweep.name} is saved. Go on with: tiller resume {sweep.name}"
        return f"{sweep.name} is finished. See it with: tiller compare {sweep.name}"
    name, step = run.session.name, run.session.steps_done
    if run.session.status().state is RunState.FINISHED:
        return f"{name} is finished at step {step}. Take it away with: tiller export {name} --to DIR"
    return f"{name} is saved at step {step}. Go on with: tiller resume {name}"
