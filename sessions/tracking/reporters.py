"""Keeps a process for each of a run's trackers. One that fails, hangs or prints cannot reach the run or its screen."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from engine.core.control import Control
from engine.core.events import Notice
from engine.host.secrets import without_secrets
from sessions.store.session import Session

SECONDS_TO_FINISH = 60.0
FOLDER = "trackers"


class Reporters:
    """Each reads the session's logs for itself, and ends once its input is closed and it has sent everything."""

    def __init__(self, session: Session, control: Control) -> None:
        self._session, self._control = session, control
        self._children: dict[str, subprocess.Popen[bytes] | None] = {}

    def look(self) -> None:
        """Follow `train.report_to`, and tell of any that has failed."""
        wanted: list[str] = [*(self._session.settings.train.report_to or ())]
        for name in wanted:
            if name not in self._children:
                self._children[name] = self._start(name)
        for name, child in list(self._children.items()):
            if name not in wanted:
                self._finish(name, time.monotonic() + SECONDS_TO_FINISH)
                del self._children[name]
            elif child and child.poll() is not None:
                self._finish(name, 0)

    def close(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_FINISH
        for child in self._children.values():
            if child and child.stdin:
                child.stdin.close()
        for name in self._children:
            self._finish(name, deadline)

    def _log(self, name: str) -> Path:
        return self._session.folder / FOLDER / f"{name}.log"

    def _start(self, name: str) -> subprocess.Popen[bytes] | None:
        command = [sys.executable, "-P", "-m", "sessions.tracking.reporter", str(self._session.folder), name]
        try:
            self._log(name).parent.mkdir(exist_ok=True)
            with self._log(name).open("wb") as log:
                return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            self._tell(name, str(error))
            return None

    def _finish(self, name: str, deadline: float) -> None:
        if not ((child := self._children[name]) and child.stdin):
            return
        self._children[name] = None
        child.stdin.close()
        try:
            status = child.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
            status = None
        said = ""
        with suppress(OSError):  # Its library may have printed its key.
            said = without_secrets(self._log(name).read_text("utf-8", "replace"))
            self._log(name).write_text(said, "utf-8")
        if status is None:
            self._tell(name, f"it had not finished after {SECONDS_TO_FINISH:g} s")
        elif status:
            self._tell(name, said.strip().rpartition("\n")[2] or f"its process ended with status {status}")

    def _tell(self, name: str, cause: str) -> None:
        cause = without_secrets(cause).rstrip(".")
        self._control.emit(
            Notice(f"Reporting to {name} has stopped: {cause}. The run goes on, and its next resume sends the rest.")
        )
