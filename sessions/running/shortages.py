"""Tells a full disk and a lack of memory from other failures, and says what to change."""

import re
from collections.abc import Iterator
from pathlib import Path

from engine.core.errors import NO_ROOM, TillerError

# As MLX's CPU, Metal and CUDA back ends put it.
_NO_MEMORY = re.compile(r"malloc|bad_alloc|out ?of ?memory|insufficient memory", re.IGNORECASE)


def shortage(error: BaseException, folder: Path) -> TillerError | None:
    for cause in _causes(error):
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
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
