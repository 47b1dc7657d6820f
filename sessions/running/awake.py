"""Keeps a Mac from sleeping while a run trains."""

import contextlib
import os
import shutil
import subprocess


class Wakefulness:
    def __init__(self) -> None:
        self._keeper: subprocess.Popen[bytes] | None = None

    def keep(self, awake: bool) -> None:
        if self._keeper and not awake:
            self._keeper.kill()
            self._keeper.wait()
            self._keeper = None
        elif awake and not self._keeper and (program := shutil.which("caffeinate")):
            # The display may sleep. `-w` ends it with this process, and a session of its own spares it a hang-up.
            command, nothing = [program, "-is", "-w", str(os.getpid())], subprocess.DEVNULL
            with contextlib.suppress(OSError):
                self._keeper = subprocess.Popen(
                    command, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True
                )
