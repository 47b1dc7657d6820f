"""Tells a full disk and a lack of memory from other failures, and says what to change."""

import errno
import re
from collections.abc import Iterator
from pathlib import Path

from engine.core.errors import TillerError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# As MLX's CPU, Metal and CUDA back ends put it.
_NO_MEMORY = re.compile(r"malloc|bad_alloc|out ?of ?memory|insufficient memory", re.IGNORECASE)


def shortage(error: BaseException, folder: Path) -> TillerError | None:
    for cause in _causes(error):
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            return TillerError(
                f"The disk is full ({cause.strerror}). Free some space, or stop the run and move {folder} to another "
                "disk. A higher train.checkpoint_every makes fewer checkpoints."
            )
        if isinstance(cause, MemoryError) or (isinstance(cause, RuntimeError) and _NO_MEMORY.search(str(cause))):
            return TillerError(
                f"Out of memory ({str(cause) or 'MemoryError':.200}). Close other programs, or lower "
                "train.memory_budget_mb or train.micro_batch_tokens, which makes a step slower but not different."
            )
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
