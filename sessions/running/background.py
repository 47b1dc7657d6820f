"""Carries a saved run on in a process that has no terminal."""

import subprocess
import sys
import time

from engine.core.errors import TillerError
from sessions.store.session import RunState
from sessions.store.sweep import Run, sessions_of

LOG_NAME = "headless.log"
_SECONDS_TO_START = 30.0


def relaunch(run: Run, *queued: Run) -> None:
    """Returns once that process is training, so that a hang-up or a second `resume` cannot come between."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "tiller",
        "resume",
        *(str(each.folder) for each in (run, *queued)),
        "--headless",
    ]
    sessions = [session for each in (run, *queued) for session in sessions_of(each)]
    log_path = run.folder / LOG_NAME
    with log_path.open("wb") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    deadline = time.monotonic() + _SECONDS_TO_START
    while process.poll() is None and time.monotonic() < deadline:
        if any(session.address_path.exists() and session.status().state is RunState.TRAINING for session in sessions):
            return
        time.sleep(0.05)
    if process.returncode:
        raise TillerError(f"{run.name} is saved, but could not go on: {log_path.read_text(errors='replace').strip()}")
