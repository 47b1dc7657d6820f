"""Lets a run outlast its terminal: it saves on a signal, notices a hang-up, and goes on in another process."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from engine.core.errors import TillerError
from sessions.store.session import RunState
from sessions.store.sweep import Run, sessions_of

LOG_NAME = "headless.log"
_SECONDS_TO_START = 30.0
_SECONDS_BETWEEN_LOOKS = 0.25


def relaunch(run: Run, *queued: Run) -> None:
    """Returns once that process is training, so that a hang-up or a second `resume` cannot come between."""
    folders = [each.folder for each in (run, *queued)]
    command = [sys.executable, "-P", "-m", "tiller", "resume", *map(str, folders), "--headless"]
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


@contextmanager
def on_termination(save: Callable[[str], None], hang_up: Callable[[], None] | None = None) -> Iterator[None]:
    """Call `save` with the signal's name. A second Ctrl-C ends the process at once.

    With `hang_up`, that is called instead, once and on another thread, when the terminal goes away.
    """
    is_gone, is_over = threading.Event(), threading.Event()
    terminals = [descriptor for descriptor in (0, 1, 2) if os.isatty(descriptor)]

    def handle(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
        if number == signal.SIGHUP and hang_up:
            # One follows a hang-up, and Textual would take it as a cue to set the terminal up again.
            signal.signal(signal.SIGCONT, lambda *_: None)
            is_gone.set()
        else:
            save(signal.Signals(number).name)

    def watch(hang_up: Callable[[], None]) -> None:
        # A terminal that is not this process's controlling one closes with no signal.
        while not is_gone.is_set() and all(map(os.isatty, terminals)):
            if is_over.is_set():
                return
            is_over.wait(_SECONDS_BETWEEN_LOOKS)
        _replace(terminals)
        hang_up()

    # A hang-up that `nohup` has set to be ignored stays ignored.
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handle) for number in numbers}
    watcher = threading.Thread(target=watch, args=(hang_up,), daemon=True)
    if hang_up:
        watcher.start()
    try:
        yield
    finally:
        is_over.set()
        if hang_up:
            watcher.join()
        for number, handler in previous.items():
            signal.signal(number, handler)


def _replace(terminals: list[int]) -> None:
    """Input becomes a pipe that never has anything: at the end of a file, a reader would spin."""
    for descriptor in terminals:
        os.dup2(os.open(os.devnull, os.O_WRONLY) if descriptor else os.pipe()[0], descriptor)
