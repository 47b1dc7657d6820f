"""Pauses or stops a run that is in another process."""

import time

from engine.core.errors import InputError
from sessions.link.attaching import SECONDS_TO_START_LISTENING, attach
from sessions.link.messages import Pause, Resume, Stop
from sessions.store.session import RunState, Session
from sessions.store.sweep import Run, sessions_of

_SECONDS_BETWEEN_LOOKS = 0.05


def live_session(run: Run) -> Session | None:
    return next((session for session in sessions_of(run) if session.is_locked()), None)


def steer(run: Run, command: Pause | Resume | Stop) -> Session:
    """The session that obeyed. A pause or a stop returns once the run is saved."""
    if not (session := live_session(run)):
        raise InputError(f"{run.name} is not running. `tiller list` shows what is.")
    if not (attachment := attach(session, SECONDS_TO_START_LISTENING)):
        raise InputError(f"{session.name} is in a process that takes no commands from you. Is it another user's?")
    try:
        attachment.send(command)
        if isinstance(command, Stop):
            attachment.wait()
        while isinstance(command, Pause) and session.status().state is RunState.TRAINING and not attachment.wait(0):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    finally:
        attachment.let_go()
    return session
