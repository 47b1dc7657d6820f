"""What a run needs of its machine: that it stays awake, and has disk and memory to spare."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from engine.core.errors import NO_ROOM, TillerError

# As MLX's CPU, Metal and CUDA back ends put it.
_NO_MEMORY = re.compile(r"malloc|bad_alloc|out ?of ?memory|insufficient memory", re.IGNORECASE)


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
    """Tells a full disk and a lack of memory from other failures, and says what to change."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            path = Path(cause.filename or folder)
            full = f"The disk is full ({cause.strerror}), so {path} could not be written. Free some space"
            moving = f", or stop the run and move {folder} to another disk. Raise train.checkpoint_every to save less"
            return TillerError(f"{full}{moving}." if path.is_relative_to(folder) else f"{full}.")
        if isinstance(cause, MemoryError) or (isinstance(cause, RuntimeError) and _NO_MEMORY.search(str(cause))):
            return TillerError(
                f"Out of memory ({str(cause) or 'MemoryError':.200}). Close other programs, or lower "
                "train.memory_budget_mb or train.micro_batch_tokens, which makes a step slower but not different."
            )
        cause = cause.__cause__
    return None
