"""What a run needs of its machine: that it stays awake, has disk and memory to spare, and a GPU that works."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from engine.core.errors import NO_ROOM, TillerError
from engine.host.metal import Failure, failure_of

_SMALLER = "lower train.memory_budget_mb or train.micro_batch_tokens, which makes a step slower but not different"
_TOLD = {
    Failure.NO_MEMORY: ("Out of memory", f"Close other programs, or {_SMALLER}."),
    Failure.NO_COMPILER: (
        "Metal cannot reach its compiler, as happens once the login that started Tiller has ended",
        "Quit Tiller if it is open, and resume from a new terminal. Stay logged in to the Mac while a run trains.",
    ),
    Failure.SHUT_OUT: (
        "macOS takes no more GPU work from this process, after earlier errors",
        "Quit Tiller if it is open, and resume.",
    ),
    Failure.WATCHDOG: ("macOS's GPU watchdog ended a long pass", f"Let the display sleep, or {_SMALLER}."),
    Failure.ABORTED: ("Metal aborted a pass", "Close other programs that use the GPU, and resume."),
}


class Wakefulness:
    """Keeps a Mac from sleeping."""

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


def shortage(error: BaseException, folder: Path) -> TillerError | None:
    """Tells a full disk and a failure of the device from other errors, and says what to change."""
    for cause in _causes(error):
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            path = Path(cause.filename or folder)
            full = f"The disk is full ({cause.strerror}), so {path} could not be written. Free some space"
            moving = f", or stop the run and move {folder} to another disk. Raise train.checkpoint_every to save less"
            return TillerError(f"{full}{moving}." if path.is_relative_to(folder) else f"{full}.")
        if failure := failure_of(cause):
            what, advice = _TOLD[failure]
            return TillerError(f"{what} ({' '.join(str(cause).split()) or 'MemoryError':.200}). {advice}")
    return None


def device_failure(error: BaseException) -> Failure | None:
    return next(filter(None, map(failure_of, _causes(error))), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
